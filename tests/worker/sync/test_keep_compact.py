"""What a policy with keepCompact does over time. test_compact.py has what is rounded in each format."""

import json
import os
import shutil
import time
from itertools import pairwise

import pytest
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from milepost.format import manifest
from milepost.torch.lightning import CheckpointIO
from support.optimizers import (
    assert_same,
    changed,
    check_crcs,
    compact_tier,
    forms,
    mantissa_bits,
    save_steps,
    state_of,
)
from support.policies import place_of

LAST, EVEN = {"last": 1}, {"everySteps": 2}
NOT_EXACT = "step-2.pt is compact, not exact: it has the optimizer's moments rounded to 7 mantissa bits"


def steps_of(result):
    return [(action["action"], action["step"], action["tier"], action["exact"]) for action in result["actions"]]


def bits_in(state):
    return mantissa_bits(state["optimizer"]["state"][0]["exp_avg_sq"])


@pytest.fixture
def compacted(run):
    """Steps 2 and 4 are compact, and step 5 is whole."""
    run.policy(LAST, far=compact_tier("far", LAST, EVEN))
    save_steps(run, 1, 2, 3, 4, 5)
    run.sync()
    assert (forms(run, "far"), run.raw_steps()) == ([[5], [2, 4], []], [5])
    return run


def test_a_checkpoint_that_ages_is_rounded_as_plan_said(run, cli, store):
    run.policy(LAST, far=place_of(store) | {"keep": LAST, "keepCompact": EVEN})
    save_steps(run, 2)
    run.sync()
    [whole] = cli("list", store)
    save_steps(run, 3)
    expected = [("archive", 3, "far", True), ("compact", 2, "far", False), ("deleteRaw", 2, None, True)]
    assert "compact step-2.pt by rounding its optimizer state, for far" in run.attempt("plan").out
    assert steps_of(run("plan")) == steps_of(run.sync()) == [*expected, ("prune", 2, "far", True)]
    compact, latest = cli("list", store)
    assert (compact["resumable"], compact["exact"], compact["compactOf"]) == (True, False, whole["id"])
    assert (compact["compact"], latest["exact"], latest["compact"]) == ({"momentBits": 7, "masterBits": 23}, True, None)

    result = cli.attempt("restore", store, run.root / "out", "--step=2")
    assert result.code == 0 and NOT_EXACT in result.err and check_crcs(run.root / "out")
    after = torch.load(run.root / "out/step-2.pt")
    assert bits_in(after) == 7 and all("exp_avg" in name for name in changed(state_of(2), after))
    assert cli("restore", store, run.root / "out", "--step=2")["alreadyThere"]


def test_each_command_says_that_it_is_not_exact(compacted, cli):
    run, store = compacted, compacted.root / "far"
    assert "compact, not exact: moments rounded to 7 mantissa bits" in cli.attempt("list", store).out
    assert [c["exact"] for c in run("plan")["checkpoints"]] == [False, False, True]
    run("report", "--output", page := run.root / "report.html")
    assert page.read_text().count(">compact, not exact<") == 2
    for command in ("inspect", "verify", "pin", "unpin"):
        assert "step-2.pt (compact, not exact)" in cli.attempt(command, store, "--step=2").out
        assert '"exact": false' in json.dumps(cli(command, store, "--step=2"))
    assert "step-2.pt (compact, not exact)" in cli.attempt("delete", store, "--step=2").out
    assert "step-2.pt (compact, not exact)" in cli.attempt("deletions", store).out
    assert cli("deletions", store)[-1]["exact"] is False
    assert cli("cost", store)["inputs"]["keep"] == 1


def test_a_rollback_to_it_says_so_and_training_goes_on(compacted):
    run, far = compacted, compact_tier("far", LAST, EVEN)
    dry = run.attempt("rollback", "--step=2", "--dry-run", "--json")
    assert NOT_EXACT in dry.err and json.loads(dry.out)["exact"] is False
    run.policy(LAST, spec={"restore": {"rollback": {"id": "a", "step": 2}}}, far=far)
    assert NOT_EXACT in run("plan")["warnings"][0]
    for rolls_back in (True, False):
        result = run("resume")
        assert (result["step"], result["exact"], result["rolledBack"]) == (2, False, rolls_back)
        assert NOT_EXACT in result["warnings"] and bits_in(torch.load(run.source / "step-2.pt")) == 7
        assert run.sync()["actions"] == []
        shutil.rmtree(run.source)
    run("resume")
    torch.save(state_of(7), run.source / "step-3.pt")
    run.sync()
    assert (forms(run, "far"), run.raw_steps()) == ([[5, 3], [2, 4], []], [3])
    assert run("resume")["exact"] is True


def test_the_exact_one_is_used_while_any_place_has_it(run, cli):
    run.policy(LAST, near=compact_tier("near", LAST, EVEN), far=None)
    save_steps(run, 2, 3)
    run.sync()
    assert (forms(run, "near"), forms(run, "far")) == ([[3], [2], []], [[2, 3], [], []])
    assert run("restore", run.root / "out", "--step=2")["exact"]
    cli("restore", run.root / "near", run.source, "--step=2")
    assert (run("rollback", "--step=2")["exact"], bits_in(torch.load(run.source / "step-2.pt"))) == (True, 23)

    shutil.rmtree(run.source)
    run.damage("far", 2)
    result = run("resume")
    assert (result["step"], result["exact"]) == (2, False) and "falling back" in result["warnings"][0]
    assert run("rollback", "--step=2")["exact"] is False


def test_the_latest_and_the_protected_are_never_rounded_even_for_a_tier_that_lacks_them(run, cli):
    run.policy(None, near={"last": 9})
    save_steps(run, 1, 2, 3, 4)
    run.sync()
    run("pin", "--step=1")
    (run.source / "best.pt").symlink_to("step-2.pt")
    tiers = {"near": compact_tier("near", {"everySteps": 100}, {"last": 9}), "far": LAST}
    tiers = {"new": tiers["near"] | {"path": "new"}, **tiers}
    run.policy(LAST, **tiers)
    run.sync()
    assert forms(run, "near") == forms(run, "new") == [[1, 2, 4], [3], []]
    run("unpin", "--step=1")
    (run.source / "best.pt").unlink()
    run.policy(LAST, spec={"prune": False}, **tiers)
    assert "compact" not in json.dumps(run.sync()["actions"])
    run.policy(LAST, **tiers)
    run.sync()
    assert forms(run, "near") == forms(run, "new") == [[4], [1, 2, 3], []]


def test_a_pin_on_a_compact_one_keeps_the_exact_one_too(run, cli):
    run.policy(LAST, near=compact_tier("near", LAST, EVEN), far={"last": 2})
    save_steps(run, 2, 3)
    run.sync()
    assert NOT_EXACT in cli.attempt("pin", run.root / "near", "--step=2").err
    save_steps(run, 5)
    run.sync()
    assert 2 in forms(run, "far")[0]
    run("unpin", "--step=2")
    run.sync()
    assert forms(run, "far") == [[3, 5], [], []]


def test_each_tier_has_its_bits_and_nothing_is_rounded_twice(run, cli):
    coarse, fine = compact_tier("coarse", LAST, EVEN, momentBits=3), compact_tier("fine", LAST, EVEN)
    run.policy(LAST, coarse=coarse, fine=fine, same=fine | {"path": "same"})
    save_steps(run, 2, 3)
    assert sorted(a[::2] for a in steps_of(run.sync()) if not a[3]) == [
        ("compact", "coarse"),
        ("compact", "fine"),
        ("copy", "same"),
    ]
    assert bits_in(torch.load(run("restore", run.root / "out", "--step=2")["path"])) == 7

    run.policy(LAST, coarse=coarse, fine=fine | {"compact": {"momentBits": 2}}, new=coarse | {"path": "new"})
    save_steps(run, 4, 5)
    run.sync()
    listed = {name: cli("list", run.root / name)[:2] for name in ("coarse", "fine", "new")}
    bits = {name: [archive["compact"]["momentBits"] for archive in archives] for name, archives in listed.items()}
    assert bits == {"coarse": [3, 3], "fine": [7, 2], "new": [7, 3]}


def test_a_checkpoint_ages_through_all_three_forms(run):
    run.policy(LAST, far=compact_tier("far", LAST, {"last": 2}) | {"keepWeights": {"last": 3}})
    for step in (1, 2, 3, 4):
        save_steps(run, step)
        run.sync()
    assert forms(run, "far") == [[4], [3], [2]]
    assert_same(mt.load(run.root / "far", "step-2.pt"), {"model": state_of(2)["model"], "step": 2})
    run.policy(LAST, far=compact_tier("far", LAST, {"last": 3}))  # Each is the best that is left of its save.
    assert run.sync()["actions"] == []
    run.policy(LAST, far={"last": 3})
    assert run.sync()["actions"] == []


def test_a_compact_one_that_does_not_read_back_justifies_nothing_and_is_made_again(run):
    run.policy(None, far=compact_tier("far", LAST, EVEN))
    save_steps(run, 2)
    run.sync()
    (run.source / "step-2.pt").unlink()
    save_steps(run, 3)
    run("sync", "--stage=compress")
    [compact] = (archive["id"] for archive in run.cli("list", run.root / "far") if not archive["exact"])
    next((run.root / "far/data" / compact).glob("*/0.pack")).write_bytes(b"rot")
    assert steps_of(run.sync()) == [("compact", 2, "far", False), ("prune", 2, "far", True)]
    run.cli("verify", run.root / "far")


def test_restored_files_are_never_taken_for_exact_or_for_a_new_timeline(compacted):
    run = compacted
    run("rollback", "--step=2")
    torch.save(state_of(7), run.source / "step-3.pt")
    run.policy(None, far=LAST)
    run.sync()
    assert run.reasons(2, "far") == ["it has been restored into the source"]
    for name in ("step-3.pt", "step-2.pt"):  # as when the source is copied without its times
        time.sleep(0.01)
        os.utime(run.source / name)
    run.policy(None, far=None)
    run.sync()
    assert {c["exact"] for c in run("plan")["checkpoints"] if c["step"] == 2} == {False}
    assert (run("resume")["step"], max(a["timeline"] for a in run.cli("list", run.root / "far"))) == (3, 2)


def test_where_it_cannot_round_it_keeps_everything_and_says_so(run, cli):
    run.policy(LAST, far=compact_tier("far", LAST, EVEN) | {"keepWeights": {"last": 3}})
    torch.save(state_of(2, optimizer=torch.optim.ASGD), run.source / "step-2.pt")
    save_steps(run, 3)
    why = "no optimizer state that can be rounded was found in it"
    plan, done = run("plan"), run.sync()
    assert plan["warnings"] == done["warnings"] == [f"keepCompact keeps all of step-2.pt: {why}"]
    assert sorted(steps_of(plan)) == sorted(steps_of(done)) and run("sync")["actions"] == []
    assert [(a["exact"], a["keptWhole"]) for a in cli("list", run.root / "far")] == [(True, why), (True, None)]


@pytest.mark.slow
@pytest.mark.parametrize("is_archived", [False, True])
def test_many_workers_share_it(run, is_archived):
    run.policy(LAST, far=compact_tier("far", LAST, EVEN))
    torch.save(state := state_of(2, width=1500), run.source / "step-2.pt")
    if is_archived:
        run.sync()
    save_steps(run, 3)
    [action] = (action for action in run("plan")["actions"] if action["action"] == "compact")
    for number in (2, 0, 1):
        run("sync", "--stage=compress", "--only", action["id"], "--share", f"{number}/3", "--threads=2")
    assert "compact" not in [done["action"] for done in run.sync()["actions"]]
    run.cli("restore", run.root / "far", run.root / "out", "--step=2")
    assert check_crcs(run.root / "out") and changed(state, torch.load(run.root / "out/step-2.pt"))


def test_a_reader_of_version_1_refuses_them(compacted, cli, monkeypatch):
    id_ = compacted.id_of("far", 2)
    stored = json.loads((compacted.root / f"far/manifests/{id_}.json").read_text().partition("\n")[0])
    assert stored["format"] == 2 and "compact" in stored["features"]
    monkeypatch.setattr(manifest, "KNOWN_FEATURES", manifest.KNOWN_FEATURES - {"compact"})
    cli.attempt("restore", compacted.root / "far", compacted.root / "out", "--id", id_).fails_with("feature compact")


def test_the_run_files_that_go_with_it_stay(run):
    run.policy(None, far=compact_tier("far", LAST, EVEN))
    for step in (2, 3):
        save_steps(run, step)
        torch.save({"step": step}, run.source / "scheduler.pt")
        run.sync()
    shutil.rmtree(run.source)
    assert run("rollback", "--step=2")["exact"] is False
    assert torch.load(run.source / "scheduler.pt") == {"step": 2}


def test_a_lightning_stub_leads_to_the_compact_archive(run):
    plugin = CheckpointIO(run.root / "far")
    for step in (2, 3):
        plugin.save_checkpoint(state_of(step), run.root / f"step-{step}.pt")
        plugin.teardown()
    run.policy(spec={"source": None}, far=compact_tier("far", LAST, EVEN))
    run.sync()
    with pytest.warns(UserWarning, match=NOT_EXACT):
        assert bits_in(plugin.load_checkpoint(run.root / "step-2.pt")) == 7


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_nodes_roll_back_to_one(node_job, cli, tmp_path):
    """The node with the shard lacks `.metadata`, so the archive has no names for its tensors."""
    job, tiers = node_job, [{"name": "fast", **compact_tier("fast", LAST, {"last": 2})}]
    job.policy(tiers=tiers)
    for before, step in pairwise([None, 100, 101]):
        pods = job.start(step=before)
        dcp.save(state_of(step), checkpoint_id=(saved := tmp_path / f"step-{step}"), no_dist=True)
        for pod, name in zip(pods, (".metadata", "__0_0.distcp"), strict=True):
            (pod.directory / saved.name).mkdir()
            (saved / name).rename(pod.directory / saved.name / name)
        job.end(*pods)
    assert cli("sync", "-f", job.file)["warnings"] == []
    job.policy(tiers=tiers, restore={"rollback": {"id": "a", "step": 100}})
    for pod in job.start(step=100):
        dcp.load(after := state_of(5), checkpoint_id=pod.directory / "step-100", no_dist=True)
        assert bits_in(after) == 7 and changed(state_of(100), after)


@pytest.mark.parametrize(
    ("tier", "phrase"),
    [
        ({"keepCompact": LAST}, "keepCompact does nothing in a tier that keeps every checkpoint whole"),
        ({"keep": LAST, "keepCompact": None}, "keepCompact has no rule"),
        ({"keep": LAST, "keepCompact": {"abandoned": "1d"}}, "keepCompact has no rule"),
        ({"compact": {"momentBits": 0}}, "compact.momentBits"),
        ({"compact": {"masterBits": 6}}, "compact.masterBits"),
        ({"compact": {"momentBits": 23}}, "rounds nothing"),
    ],
)
def test_bad_settings_are_refused(run, tier, phrase):
    run.policy(far={"path": "far"} | tier)
    run.attempt("plan").fails_with(phrase, code=2)
