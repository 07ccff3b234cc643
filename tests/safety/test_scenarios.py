"""Ways in which checkpoints get lost, where no test of a single command already shows the right behaviour."""

import os
import re
import shutil

import pytest

from milepost.archive.shares import Share
from milepost.archive.write.block_source import FileCursor
from milepost.cli.options import open_catalog
from milepost.errors import Unavailable
from milepost.inventory.source import SourceScanner
from support.files import flip_bit, packs, save_weights, snapshot, transfer_in_python
from support.simulation import Simulation
from support.world import HOUR, World

AT_THE_INDEX = re.compile(r"replace .*/near/data/.*/index").match
AT_THE_COMMIT = re.compile(r"link .*/near/manifests/").match
AT_THE_DELETION = re.compile(r"unlink .*/near/manifests/").match


@pytest.fixture
def world(monkeypatch, tmp_path):
    """Every place keeps one save, and has step 1."""
    world = World(Simulation(monkeypatch), tmp_path, {"source": 1, "near": 1, "far": 1})
    world.save(1)
    world.do(world.sync())
    return world


def steps(world, tier):
    return sorted(save.step for save, copy in world.held(tier).items() if copy.is_whole and copy.is_verified)


def paused(world, work, until):
    process = world.start(work).run(until=until)
    assert not process.has_ended
    return process


def test_a_pointer_that_has_moved_before_its_data_landed_is_only_a_hint(world):
    half = world.save(2, finish=False)
    (world.source / "latest").write_text(half.name)
    assert world.do(world.sync()).done == []
    assert world.do(world.resume()).checkpoint.step == 1 and world.pointer() == "step-1"


@pytest.mark.parametrize("mtimes", [(1000, 1000), (2000, 1000)], ids=["equal", "skewed"])
def test_step_10000_follows_9900_whatever_their_times(run, mtimes):
    run.policy(fast={"last": 1})
    for step, mtime in zip((9900, 10000), mtimes, strict=True):
        save_weights(run.path(step), seed=step, mtime=mtime)
    run.sync()
    assert run.steps("fast")[-1] == run("resume")["step"] == 10000


def test_a_worker_that_sleeps_through_a_rollback_puts_the_next_save_on_the_new_timeline(world):
    world.save(2)
    worker = world.start(world.sync(), counts_reads=True)
    worker.run(until=lambda _: worker.is_in(SourceScanner.scan))
    world.do(world.rollback(1))
    new = world.save(3)
    worker.run()
    assert world.held("near")[new].manifest.checkpoint.timeline == 2


def test_of_two_that_publish_one_checkpoint_one_wins_and_both_succeed(world):
    world.save(2)
    slower = paused(world, world.sync(["compress"]), AT_THE_COMMIT)
    [won] = world.do(world.sync(["compress"])).done
    outcome = slower.run().result
    assert not outcome.errors and [done.manifest for done in outcome.done] == [won.manifest]
    assert steps(world, "near") == [1, 2] and world.garbage() == []


@pytest.mark.parametrize("until", [AT_THE_DELETION, re.compile(r"unlink .*/near/data/").match])
def test_of_two_that_delete_one_checkpoint_both_succeed(world, until):
    world.save(2)
    slower = paused(world, world.sync(), until)
    world.do(world.sync())
    assert not slower.run().result.errors
    assert steps(world, "near") == steps(world, "far") == [2] and world.garbage() == []


def test_a_save_that_is_rotated_away_while_it_is_read_is_reported_as_missed(run, monkeypatch):
    run.policy(fast=None)
    run.save(1, 2)
    transfer_in_python(monkeypatch)
    read = FileCursor.read

    def rotating(cursor, *arguments):
        if cursor.tree.root == run.path(1):
            assert run.steps("fast") == [2]
            run.path(1).unlink()
        return read(cursor, *arguments)

    monkeypatch.setattr(FileCursor, "read", rotating)
    assert any(warning.startswith("missed step-1.safetensors") for warning in run.sync()["warnings"])
    assert run.steps("fast") == [2] and len(packs(run.root / "fast")) == 1


@pytest.mark.parametrize("damage", [flip_bit, lambda pack: os.truncate(pack, 100)], ids=["flipped", "truncated"])
def test_a_damaged_shard_leads_to_the_next_tier_and_then_to_the_checkpoint_before(run, damage):
    run.policy(fast=None, slow=None)
    originals = {step: snapshot(run.save(step)) for step in (1, 2)}
    run.sync()
    for tier, expected in (("fast", (2, "slow")), ("slow", (1, "fast"))):
        shutil.rmtree(run.source)
        damage(packs(run.root / tier, run.id_of(tier, 2))[0])
        result = run("resume")
        assert (result["step"], result["tier"]) == expected and "is damaged" in result["warnings"][0]
        assert snapshot(run.path(result["step"])) == originals[result["step"]]


def upload_beside_a_sweep(world, until, hours, **sweeper):
    """The sweeper archives nothing. Returns the writer, and whether its pack was still there when it went on."""
    world.save(2)
    before = packs(world.root / "near")
    writer = paused(world, world.sync(["compress"]), until)
    [pack] = set(packs(world.root / "near")) - set(before)
    world.simulation.now += hours * HOUR
    world.do(world.sync(["tier"]), **sweeper)
    was_spared = pack.exists()
    return writer.run().result, was_spared


@pytest.mark.parametrize("full", ["nowhere", "near"])
@pytest.mark.parametrize("skew", [0, 24 * HOUR], ids=["right clock", "clock ahead"])
def test_garbage_collection_spares_a_writer_that_is_only_paused(world, skew, full):
    outcome, was_spared = upload_beside_a_sweep(world, AT_THE_INDEX, hours=4, skew=skew, full=world.root / full)
    assert was_spared and not outcome.errors and steps(world, "near") == [1, 2]


def test_a_store_that_an_abandoned_upload_has_filled_is_cleared(run, small_disk):
    store = small_disk("fast", "256k")
    run.policy(fast=None)
    run.sync()
    (pack := store / f"data/{'a' * 16}/{'b' * 16}/0.pack").parent.mkdir(parents=True)
    with pytest.raises(OSError, match="No space"):
        pack.write_bytes(bytes(1 << 20))
    os.utime(pack, (pack.stat().st_mtime - 7 * HOUR,) * 2)
    run.sync()
    assert not pack.exists()


def test_a_worker_whose_clock_lags_commits_no_share_that_counts_as_garbage(world):
    world.save(2)
    world.do(world.sync(["compress"], Share(0, 2)))
    world.simulation.now += 7 * HOUR
    sweeper = paused(world, world.sync(["tier"]), re.compile(r"unlink .*/near/data/").match)
    world.do(world.sync(["compress"], Share(1, 2)), skew=-24 * HOUR)
    sweeper.run()
    assert all(copy.is_whole for copy in world.held("near").values())
    world.do(world.sync())
    assert steps(world, "near") == [2]


@pytest.mark.parametrize("until", [re.compile(r"create .*/near/tmp/").match, AT_THE_COMMIT], ids=["before", "in"])
def test_a_writer_that_comes_back_after_garbage_collection_leaves_nothing_that_counts(world, until):
    has_pack = lambda: len(packs(world.root / "near")) > 1  # noqa: E731
    outcome, was_spared = upload_beside_a_sweep(world, lambda operation: until(operation) and has_pack(), hours=7)
    assert not was_spared and isinstance(outcome.errors[0], Unavailable)
    assert len(list(world.root.glob("near/receipts/*.good.json"))) == 1
    world.do(world.sync())
    assert steps(world, "near") == steps(world, "far") == [2]


def test_nothing_depends_on_a_save_at_sigterm(world):
    """The node goes without warning, and its volume with it."""
    save = world.save(2)
    world.do(world.sync())
    world.lose_source()
    assert world.do(world.resume()).checkpoint.step == 2 and world.raws() == {save}


def test_the_lease_of_a_dead_reader_holds_pruning_up_only_until_it_expires(world):
    reader = world.start(world.restore("near", world.root / "out"))
    assert reader.run_or_die(until=re.compile(r"mkdir .*/staging/").match).is_dead
    world.save(2)
    world.do(world.sync())
    assert steps(world, "near") == [1, 2]
    world.simulation.now += 16 * 60
    world.do(world.sync())
    assert steps(world, "near") == [2]


def test_a_pin_that_comes_while_a_deletion_is_under_way_holds_even_if_that_is_killed(world):
    [(save, copy)] = world.held("near").items()
    deleter = paused(world, world.delete("near", copy.manifest), AT_THE_DELETION)
    world.do(world.pin("near", copy.manifest))
    deleter.run(operations=1).kill()
    assert world.held("near") == {}
    world.save(2)
    world.simulation.now += 7 * HOUR
    world.do(world.sync())
    assert save in world.held("near") and steps(world, "near") == [1, 2]


def test_the_empty_mount_points_of_tiers_lead_to_no_pruning_and_no_start_from_zero(world):
    for tier in world.stores:
        (world.root / tier).rename(world.root / f"{tier}-volume")
        (world.root / tier).mkdir()
    world.save(2)
    assert len(world.start(world.sync()).run().result.errors) == 2
    assert len(world.raws()) == 2 and os.listdir(world.root / "near") == os.listdir(world.root / "far") == []
    shutil.rmtree(world.source)
    assert isinstance(world.start(world.resume()).run().error, Unavailable)


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_a_policy_whose_tier_lies_in_anothers_is_refused_and_writes_nothing_there(request, run, kind):
    def tier(path):
        return {"s3": {"bucket": bucket, "prefix": path}} if bucket else {"path": path}

    bucket = request.getfixturevalue("bucket") if kind == "s3" else None
    run.policy(outer=tier("outer"))
    run.save(1)
    run.sync()
    run.policy(name="other", inner=tier("outer/inner"), beside=None)
    run.attempt("sync").fails_with("tier inner:", "is inside the store")
    assert open_catalog(f"s3://{bucket}/outer" if bucket else str(run.root / "outer")).store.list("inner") == []
    assert run.steps("beside") == [1]


def test_a_source_that_is_a_volumes_root_is_pruned_and_resumed(run, small_disk):
    small_disk("run", "2m")
    run.policy(keep={"last": 1}, fast=None)
    original = snapshot(run.save(1, 2))
    run.sync()
    assert run.raw_steps() == [2]
    run.path(2).unlink()
    assert run("resume")["tier"] == "fast" and snapshot(run.path(2)) == original
    assert sorted(os.listdir(run.source)) == [".milepost", "step-2.safetensors"]
