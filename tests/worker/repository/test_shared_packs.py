"""Archives with deltas, as a user sees them: their space, copies between tiers, damage, and the store's format."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.numpy import save_file

from milepost.archive import chunking
from milepost.archive.read.reader import Archive
from milepost.cli.options import open_catalog
from milepost.format import keys
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.plan import make_plan
from milepost.policy.loading import load_policy
from milepost.policy.resolver import resolve
from milepost.repository.space import Space
from milepost.torch import StorageWriter
from milepost_operator.watcher import loop
from support.files import flip_bit, save_weights, weights
from support.fine_tune import DELTAS, FROZEN_BYTES, FineTune
from support.nodes import CUSTOM, eventually, save, shard
from support.policies import place_of
from support.policy_server import PolicyServer
from support.runs import lose_volume

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(chunking, "PACK_BYTES", 450_000)  # a pack for each frozen file
    return FineTune(tmp_path, cli)


def taken(store):
    """The bytes that the store's packs and indexes really take."""
    opened = open_catalog(str(store)).store
    return sum(found.size for top in (keys.DATA, keys.SHARED) for found in opened.list(top))


def packs_of(store, step):
    [manifest] = (m for m in open_catalog(str(store)).scan().manifests() if m.checkpoint.step == step)
    return keys.shared_packs(manifest.runs)


def cut_short(path):
    os.truncate(path, 9)


def plan_of(run):
    scanner = InventoryScanner(resolve(load_policy(run.file), run.root, {}, {}))
    return make_plan(scanner.spec, scanner.scan(), time.time())


def replaced_at_step_3(store):
    [pack] = packs_of(store, 1) & packs_of(store, 2) - packs_of(store, 3)
    return pack


def test_every_command_says_what_a_deletion_really_frees(run, cli, tmp_path):
    run.policy(fast=None)
    run.train(1, 2, 3, 4)
    text = cli.attempt("list", store := run.root / "fast").out
    assert taken(store) < 1.5 * FROZEN_BYTES
    assert "SHARED" in text and "counting what is shared once" in text
    assert "with step-1, step-3, step-4. Deleting it would free" in cli.attempt("inspect", store, "--step=2").out
    assert cli("report", store, "--output", tmp_path / "page.html")["storedBytes"] == taken(store)
    assert "deleting it frees" in (tmp_path / "page.html").read_text()
    for step in (1, 4, 2, 3):
        [listed] = (archive for archive in cli("list", store) if archive["step"] == step)
        inspected, before = cli("inspect", store, "--step", step), taken(store)
        assert before == sum(summary["storedBytes"] for summary in cli("list", run.root))
        results = listed, inspected, cli("delete", store, "--step", step)
        logged = cli("deletions", store)[-1]
        assert {logged["bytes"], *(result["freedBytes"] for result in results)} == {before - taken(store)}
        assert {result["sharedBytes"] > FROZEN_BYTES / 2 for result in (*results, logged)} == {step != 3}
        assert len(inspected["sharedWith"]) == len(cli("list", store))
        run.check(store, *(archive["step"] for archive in cli("list", store)))
    assert taken(store) == 0


def test_the_status_counts_a_shared_pack_once(run, cli, monkeypatch):
    monkeypatch.setattr(loop, "VOLUMES", run.root)
    run.policy(fast=None)
    run.train(1, 2)
    cli("delete", run.root / "fast", "--step=1")
    [tier] = PolicyServer(yaml.safe_load(run.file.read_text())).scan().tiers
    assert tier.stored_bytes == taken(run.root / "fast") > FROZEN_BYTES / 2


def test_a_plan_says_what_its_prunes_free_in_turn(run):
    run.policy(fast=None)
    run.train(1, 2, 3)
    run.policy(fast={"last": 1})
    first, second = (action["freedBytes"] for action in run("plan")["actions"])
    assert first < FROZEN_BYTES / 10 and second > FROZEN_BYTES / 4
    assert run.attempt("plan").out.count(", which frees ") == 2
    before = taken(run.root / "fast")
    run.sync()
    assert first + second == before - taken(run.root / "fast")
    run.save(4)
    assert "prune step-3 from fast, which frees at most" in run.attempt("plan").out


@pytest.mark.long
def test_a_copy_brings_only_what_the_tier_lacks(run, store):
    run.policy({"last": 1}, fast={"last": 1}, durable={**place_of(store), "keep": {"last": 1, "everySteps": 2}})
    run.train(1, 2, 3, 4, 5)
    run.check(run.root / "fast", 5)
    run.check(store, 2, 4, 5)
    assert taken(store) == Space(open_catalog(store).scan().manifests()).total < 1.4 * FROZEN_BYTES
    [original], copy = open_catalog(str(run.root / "fast")).scan().manifests(), open_catalog(store).scan().copies
    assert original.parts[0].index_sha256 == copy[original.checkpoint.id].manifest.parts[0].index_sha256
    assert open_catalog(store).require().format == 2


@pytest.mark.long
def test_nodes_drain_saves_that_outlive_their_lenders(node_job, cli, tmp_path):
    node_job.policy(
        CUSTOM, tiers=[{"name": "fast", "path": "fast", "keep": {"last": 1}}, {"name": "far", "path": "far"}]
    )
    policy = yaml.safe_load(node_job.file.read_text())
    node_job.file.write_text(yaml.safe_dump(policy | {"spec": policy["spec"] | DELTAS}))
    pods = node_job.start()
    for step in (1, 2, 3):
        for rank, pod in enumerate(pods):
            frozen = save_weights(tmp_path / "frozen", 100_000, seed=rank)
            frozen.rename(shard(pod, step, rank).with_name(f"frozen-{rank}.safetensors"))
        save(pods, step)
        eventually(lambda step=step: step in node_job.steps())
        cli("sync", "-f", node_job.file)
    node_job.end(*pods)
    cli("sync", "-f", node_job.file)
    assert node_job.steps() == [3] and taken(node_job.root / "far") < 1_400_000
    for tier in ("fast", "far"):
        cli("verify", node_job.root / tier)
    assert cli("list", node_job.root / "fast")[0]["storedBytes"] < 200_000


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_ranks_part_keeps_its_packs_until_the_coordinator_commits(run, cli):
    store, state = run.root / "store", {"w": torch.from_numpy(weights(100_000))}

    class Overtaken(StorageWriter):
        def finish(self, metadata, results):
            cli("delete", store, "--step=1")
            super().finish(metadata, results)

    dcp.save(state, storage_writer=StorageWriter(store, "step-1", deltas=True), no_dist=True)
    dcp.save(state, storage_writer=Overtaken(store, "step-2", deltas=True), no_dist=True)
    [archive] = cli("list", store)
    assert archive["storedBytes"] < archive["freedBytes"] / 10
    run.policy(fast={"path": "store"}, durable=None)
    run.sync()
    for place in (store, run.root / "durable"):
        cli("verify", place)
        cli("delete", place, "--step=2")
        assert taken(place) == 0


@pytest.mark.long
def test_many_workers_copy_an_archive_with_deltas(run):
    run.policy(fast=None, durable=None)
    for step in (2, 3):
        run.save(step)
        for stage in ("compress", "tier"):
            results = [run("sync", "--stage", stage, "--share", f"{number}/3")["actions"] for number in (2, 0, 1)]
            assert [actions[0]["finished"] for actions in results] == [False, False, True]
        assert [action["action"] for action in run.sync()["actions"]] == ["verify"]
    run.check(store := run.root / "durable", 2, 3)
    assert taken(store) == taken(run.root / "fast")
    assert len([*store.glob("references/*.json")]) == 6


@pytest.mark.parametrize(
    "spoil", [flip_bit, *(pytest.param(way, marks=pytest.mark.long) for way in (Path.unlink, cut_short))]
)
def test_a_damaged_pack_marks_its_archives_and_one_copy_repairs_them_all(run, cli, spoil):
    run.policy({"last": 1}, fast={"last": 9}, durable={"last": 2})
    run.train(1, 2, 3)
    spoil(pack := (store := run.root / "fast") / replaced_at_step_3(store))
    cli.attempt("verify", store, "--step=2").fails_with("step-2 in", "is damaged", "step-1 needs the same pack")
    assert run.damaged(store) == [1, 2]
    assert pack.name in cli.attempt("verify", store, "--step=1").err
    [warning] = run("plan")["warnings"]
    assert warning.startswith("step-1 ") and warning.endswith("tries to repair it from the same packs in durable")
    [warning] = run.sync()["warnings"]
    assert pack.name in warning and "step-1, step-2" in warning and "it has been repaired" in warning
    assert run.damaged(store) == [] and all(archive["verified"] for archive in cli("list", store))
    run.check(store, 1, 2, 3)


def test_a_damaged_pack_is_repaired_from_the_source(run, cli):
    run.policy({"last": 1}, fast={"last": 9})
    run.train(1, 2)
    flip_bit((store := run.root / "fast") / min(packs_of(store, 1) & packs_of(store, 2)))
    assert cli.attempt("verify", store).code and run.damaged(store) == [1, 2]
    run.sync()
    assert run.damaged(store) == []
    run.check(store, 1, 2)


def test_without_a_policy_the_next_archive_repairs_lost_packs(run, cli):
    for step in (1, 2):
        cli("archive", run.save(step), store := run.root / "store", "--deltas")
    for pack in packs_of(store, 1) & packs_of(store, 2):
        (store / pack).unlink()
    assert cli.attempt("verify", store, "--step=2").code and run.damaged(store) == [1, 2]
    cli("archive", run.source / "step-1", store, "--deltas")
    assert run.damaged(store) == []
    run.check(store, 1, 2)


def test_a_manifest_with_too_many_packs_is_refused(run, cli):
    cli("archive", run.save(1), store := run.root / "store", "--deltas")
    [manifest] = (catalog := open_catalog(str(store))).scan().manifests()
    part = manifest.parts[0].replace(runs=[manifest.runs[0].replace(count=2**62)])
    catalog.store.put(keys.manifest(manifest.checkpoint.id), manifest.replace(parts=[part]).sealed())
    cli.attempt("verify", store).fails_with("more than 2,000,000 shared packs")


@pytest.mark.long
def test_a_pack_that_cannot_be_repaired_keeps_its_archives_from_being_pruned(run, cli):
    run.policy(fast=None)
    run.train(1, 2, 3)
    lose_volume(run)
    flip_bit((store := run.root / "fast") / replaced_at_step_3(store))
    assert cli.attempt("restore", store, run.root / "out", "--step=1").code
    run.source.mkdir()
    run.policy(fast={"last": 1})
    run("resume")
    assert sum("no other copy to repair it from" in warning for warning in run("sync")["warnings"]) == 2
    assert run.steps("fast") == [1, 2, 3] and run.damaged(store) == [1, 2]
    run.train(4)
    assert run.damaged(store) == [1, 2] and run.steps("fast") == [1, 2, 4]


@pytest.mark.long
def test_a_touched_pack_of_another_archive_is_checked_before_a_deletion(run):
    run.policy(fast=None)
    run.train(1, 2)
    run.cli("delete", store := run.root / "fast", "--step=1")
    shutil.rmtree(run.source / "step-1")
    time.sleep(0.02)
    flip_bit(store / next(pack for pack in packs_of(store, 2) if run.id_of("fast", 2) not in pack))
    run.policy({"last": 1}, spec={}, fast={"last": 9})
    run.save(3)
    assert any("step-2" in warning and "damaged" in warning for warning in run.sync()["warnings"])
    assert os.listdir(run.source) == ["step-3"]
    run.check(store, 2, 3)


@pytest.mark.long
def test_no_archive_that_needs_a_damaged_pack_justifies_a_deletion(run, cli):
    run.policy(fast=None, durable=None)
    run.train(1, 2)
    flip_bit((store := run.root / "durable") / min(packs_of(store, 1) & packs_of(store, 2)), keep_times=True)
    assert cli.attempt("verify", store, "--step=2").code
    run.policy({"last": 1}, fast={"last": 1}, durable=None)
    assert not any(action.deletes for action in plan_of(run).ready(["tier"]))
    assert {action["action"] for action in run.sync()["actions"]} == {"verify", "prune", "deleteRaw"}
    run.check(store, 1, 2)


@pytest.mark.long
def test_damage_in_the_origin_of_a_copy_is_found_and_not_copied(run, store):
    run.policy(fast=None)
    run.train(1, 2)
    shutil.rmtree(run.source / "step-1")
    flip_bit((fast := run.root / "fast") / min(packs_of(fast, 1) & packs_of(fast, 2)), keep_times=True)
    run.policy(fast=None, durable=place_of(store))
    assert any("it has been repaired" in warning for warning in run.sync()["warnings"])
    run.check(store, 1, 2)
    run.check(fast, 1, 2)


@pytest.mark.long
def test_damage_in_a_block_that_no_archive_needs_stops_no_copy(run, store):
    run.policy({"last": 1}, fast={"last": 1})
    run.train(1)
    [manifest] = (catalog := open_catalog(str(fast := run.root / "fast"))).scan().manifests()
    archive = Archive(catalog.store, manifest)
    [(key, block)] = ((archive.key_of(p), b) for p in archive.packs() for b in p.blocks() if p.path_of(b) == "DONE")
    run.train(2)
    assert key in packs_of(fast, 2)
    flip_bit(fast / key, block.position)
    run.policy({"last": 1}, fast={"last": 1}, durable=place_of(store))
    assert run.sync()["warnings"] == []
    run.check(store, 2)


@pytest.mark.long
def test_a_fault_that_has_passed_is_withdrawn_by_verify(run, cli):
    run.policy(fast=None)
    run.train(1, 2)
    flip_bit(pack := (store := run.root / "fast") / min(packs_of(store, 1) & packs_of(store, 2)))
    assert cli.attempt("verify", store).code and run.damaged(store) == [1, 2]
    flip_bit(pack)
    cli("verify", store, "--step=1")
    assert run.damaged(store) == []


def test_only_an_archive_of_version_2_moves_a_store_up_and_nothing_moves_it_back(run, cli):
    run.policy(spec={}, fast=None, durable={"last": 1})
    run.train(1)
    stores = [open_catalog(str(run.root / tier)) for tier in ("fast", "durable")]
    run.policy(fast=None, durable={"last": 1})
    run.sync()
    assert [catalog.require().format for catalog in stores] == [1, 1]
    assert not any((run.root / "fast" / top).exists() for top in (keys.SHARED, keys.REFERENCES, keys.DAMAGED))
    run.train(2)
    run.policy(spec={}, fast={"path": "fast", "undo": "1h"}, durable={"last": 1})
    run.train(3)
    assert [catalog.require().format for catalog in stores] == [2, 2]
    (run.root / "fast" / keys.MARKER).write_text("damaged")
    cli("adopt", run.root / "fast")
    assert stores[0].require().format == 2


def test_series_that_share_a_store_each_borrow_from_their_own(run, cli):
    def share_stored(name, frozen, trained):
        tensors = {"frozen": weights(50_000, frozen), "trained": weights(10_000, trained)}
        save_file(tensors, path := run.root / f"{name}.safetensors")
        cli("archive", path, store := run.root / "store", "--deltas")
        [archive] = (archive for archive in cli("list", store) if archive["name"] == path.name)
        return archive["storedBytes"] / archive["originalBytes"]

    names = "actor-step-{}-rank0", "actor-step-{}-rank1", "critic-step-{}-rank0"
    assert all(share_stored(name.format(1), number, 10 + number) > 0.5 for number, name in enumerate(names))
    assert all(share_stored(name.format(2), number, 20 + number) < 0.2 for number, name in enumerate(names))
    # The same save under the name of another series, as last.ckpt is, still borrows everything.
    assert share_stored(names[0].format(3), 2, 22) < 0.02


@pytest.mark.parametrize("count", [100_000, 1000])
def test_weights_alone_keep_no_pack_of_the_optimizer_state_that_shared_their_file(tmp_path, cli, count):
    """Large tensors get packs of their own. Small ones lie among the state, and are stored again."""
    run, layers = FineTune(tmp_path, cli), range(200_000 // count)
    run.policy({"last": 1}, fast={"path": "fast", "keep": {"last": 1}, "keepWeights": {"last": 9}})
    for step in (1, 2):
        names = [f"{n}.{key}" for n in layers for key in ("model.w", "optimizer.exp_avg", "optimizer.exp_avg_sq")]
        tensors = {name: weights(count, 1000 * step + seed) for seed, name in enumerate(names)}
        (path := run.source / f"step-{step}").mkdir(parents=True)
        save_file(tensors, path / "state.safetensors")
        (path / "DONE").touch()
        run.sync()
    alone = cli("list", run.root / "fast")[0]
    assert not alone["resumable"] and alone["freedBytes"] < 900_000
    assert (alone["storedBytes"] < 50_000) == (count == 100_000)
