"""What a policy with keepWeights does over time. test_optimizer_state.py has what is taken out of each format."""

import json
import shutil
from itertools import pairwise

import pytest
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from milepost.errors import Conflict
from milepost.format import manifest
from milepost.repository.catalog import Catalog
from milepost.stores.directory import DirectoryStore
from support.optimizers import assert_same, held, save_steps, state_of, tier
from support.policies import place_of

LAST, EVEN = {"last": 1}, {"everySteps": 2}


def steps_of(result):
    return [(action["action"], action["step"], action["tier"], action["resumable"]) for action in result["actions"]]


@pytest.fixture
def stripped(run):
    """Steps 2 and 4 are weights only, and step 5 is whole."""
    run.policy(LAST, far=tier("far", LAST, EVEN))
    save_steps(run, 1, 2, 3, 4, 5)
    run.sync()
    assert (held(run, "far"), run.raw_steps()) == ([[5], [2, 4]], [5])
    return run


def test_a_checkpoint_that_ages_loses_its_optimizer_state_as_plan_said(run, cli, store):
    run.policy(LAST, far=place_of(store) | {"keep": LAST, "keepWeights": EVEN})
    save_steps(run, 2)
    run.sync()
    [whole] = cli("list", store)
    save_steps(run, 3)
    expected = [("archive", 3, "far", True), ("strip", 2, "far", False), ("deleteRaw", 2, None, True)]
    assert "strip step-2.pt of its optimizer state, for far" in run.attempt("plan").out
    assert steps_of(run("plan")) == steps_of(run.sync()) == [*expected, ("prune", 2, "far", True)]
    weights, latest = cli("list", store)
    assert (weights["resumable"], weights["weightsOf"], latest["resumable"]) == (False, whole["id"], True)
    assert weights["verified"] and "weights only" in cli.attempt("list", store).out

    result = cli.attempt("restore", store, run.root / "out", "--step=2")
    assert result.code == 0 and "step-2.pt is weights only" in result.err
    expected = {"model": state_of(2)["model"], "step": 2}
    assert_same(torch.load(run.root / "out/step-2.pt"), expected)
    assert_same(mt.load(store, "step-2.pt"), expected)
    assert cli("restore", store, run.root / "out", "--step=2")["alreadyThere"]


def test_a_tier_that_wants_only_the_weights_never_gets_the_rest(run):
    run.policy(LAST, near=LAST, far=tier("far", {"everySteps": 100}, EVEN), farther=tier("farther", LAST, EVEN))
    done = []
    for step in (2, 3):
        save_steps(run, step)
        done += steps_of(run.sync())
    assert [action for action in done if action[2] == "far"] == [("strip", 2, "far", False)]
    assert ("copy", 2, "farther", False) in done
    assert [held(run, name) for name in ("near", "far", "farther")] == [[[3], []], [[], [2]], [[3], [2]]]


def test_the_newest_that_any_tier_has_stays_whole(run):
    run.policy(LAST, far=tier("far", {"everySteps": 100}, EVEN))
    save_steps(run, 2, 4, 5)
    run.sync()
    assert held(run, "far") == [[4], [2]]
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 4


def test_resume_and_rollback_never_pick_weights(stripped, cli):
    run = stripped
    run.attempt("rollback", "--step=4").fails_with("only the weights of step-4.pt are left")
    run.policy(LAST, spec={"restore": {"rollback": {"id": "a", "step": 4}}}, far=tier("far", LAST, EVEN))
    assert "only its weights are left" in run("plan")["warnings"][0]
    run.attempt("resume").fails_with("only the weights")

    # Not even when they are all there is, and lie in the source. Nor does the job start from zero.
    run.policy(LAST, far=tier("far", LAST, EVEN))
    cli("delete", run.root / "far", "--step=5")
    (run.source / "step-5.pt").unlink()
    run.attempt("resume").fails_with("this is not a new run", "only its weights are left")
    cli("restore", run.root / "far", run.source, "--step=4")
    run.attempt("resume").fails_with("this is not a new run")
    cli.attempt("restore", run.root / "far", run.root / "out").fails_with("holds only weights", "step-4.pt")
    with pytest.raises(Conflict):
        mt.latest(run.root / "far")


def test_a_damaged_latest_falls_back_past_the_weights(run):
    run.policy(LAST, far=tier("far", {"last": 1, "everySteps": 100}, {"last": 2}))
    save_steps(run, 100, 101, 102)
    run.sync()
    assert held(run, "far") == [[100, 102], [101]]
    run.damage("far", 102)
    shutil.rmtree(run.source)
    run.cli("restore", run.root / "far", run.source, "--step=101")
    assert run("resume")["step"] == 100 and run.raw_steps() == [100]


def test_what_is_protected_stays_whole_until_it_no_longer_is(run, cli):
    run.policy(LAST, far={"last": 5})
    save_steps(run, 1, 2, 3, 4)
    run.sync()
    for switch in ({"prune": False}, {"suspend": True}):
        run.policy(LAST, spec=switch, far=tier("far", LAST, {"last": 5}))
        assert run.sync()["actions"] == []
    run.policy(LAST, far=tier("far", LAST, {"last": 5}))
    cli("pin", run.root / "far", "--step=1")
    (run.source / "best.pt").symlink_to("step-2.pt")
    cli("restore", run.root / "far", run.source, "--step=2")
    catalog = Catalog(DirectoryStore(run.root / "far"))
    with catalog.reading(catalog.manifest(run.id_of("far", 3))):
        run.sync()
        assert held(run, "far") == [[1, 2, 3, 4], [3]]
        assert cli("restore", run.root / "far", run.root / "out", "--step=3")["resumable"]
    cli("unpin", run.root / "far", "--step=1")
    (run.source / "best.pt").unlink()
    run.sync()
    assert held(run, "far") == [[4], [1, 2, 3]]


def test_the_whole_one_stays_until_every_tier_that_wants_it_has_it(run):
    run.policy(LAST, near=LAST)
    save_steps(run, 2)
    run.sync()
    save_steps(run, 3)
    run.policy(LAST, near=tier("near", LAST, EVEN), far={"last": 2})
    run("sync", "--stage=compress")
    assert held(run, "near") == [[2, 3], [2]]
    done = steps_of(run.sync())
    assert done.index(("copy", 2, "far", True)) < done.index(("prune", 2, "near", True))
    assert (held(run, "near"), held(run, "far")) == ([[3], [2]], [[2, 3], []])


def test_weights_that_do_not_read_back_justify_nothing_and_are_made_again(run):
    run.policy(None, far=tier("far", LAST, EVEN))
    save_steps(run, 2)
    run.sync()
    (run.source / "step-2.pt").unlink()
    save_steps(run, 3)
    run("sync", "--stage=compress")
    [weights] = (archive["id"] for archive in run.cli("list", run.root / "far") if not archive["resumable"])
    next((run.root / "far/data" / weights).glob("*/0.pack")).write_bytes(b"rot")
    assert steps_of(run.sync()) == [("strip", 2, "far", False), ("prune", 2, "far", True)]
    run.cli("verify", run.root / "far")


def test_a_damaged_whole_copy_is_not_what_the_weights_come_from(run):
    run.policy(None, far=tier("far", LAST, EVEN))
    save_steps(run, 2)
    run.sync()
    run.damage("far", 2)
    save_steps(run, 3)
    run.sync()
    assert held(run, "far") == [[3], [2]]
    assert_same(mt.load(run.root / "far", "step-2.pt")["model"], state_of(2)["model"])


def test_rules_that_change_later(stripped, cli):
    run = stripped
    run.policy(LAST, far=EVEN | LAST)  # The weights are all that is left of what keep now selects.
    assert run.sync()["actions"] == []
    cli("annotate", run.root / "far", "--step=2", "--metric=loss=0.5")
    run.policy(LAST, far=tier("far", LAST, {"best": {"metric": "loss", "mode": "min", "wait": "0s"}}))
    run.sync()
    assert held(run, "far") == [[5], [2]]
    cli("pin", run.root / "far", "--step=2")
    run.policy(LAST, far=LAST)
    assert run.sync()["actions"] == []
    cli("unpin", run.root / "far", "--step=2")
    assert steps_of(run.sync()) == [("prune", 2, "far", False)]


def test_weights_push_nothing_out_of_keep_and_are_abandoned_like_the_rest(run):
    keep = {"everySteps": 100, "last": 2}
    run.policy(LAST, far=tier("far", keep, {"last": 9}))
    save_steps(run, 100, 101, 102, 103)
    run.sync()
    run.cli("delete", run.root / "far", "--step=102")
    run.policy(LAST, far=tier("far", {"last": 2}, {"everySteps": 101}))
    run.sync()
    assert held(run, "far") == [[100, 103], [101]]
    assert [found["step"] for found in run("rollback", "--step=100")["abandoned"]] == [101, 103]
    torch.save(state_of(7), run.source / "step-102.pt")
    run.sync()
    assert held(run, "far")[1] == [101] and "abandoned" in run.reasons(101, "far")[0]
    run.policy(LAST, far=tier("far", {"last": 2, "abandoned": "0s"}, {"everySteps": 101}))
    run.sync()
    assert held(run, "far") == [[100, 102], []]


def test_where_it_cannot_tell_it_keeps_everything_and_says_so(run, cli):
    run.policy(LAST, far=tier("far", LAST, EVEN))
    torch.save(state_of(2, optimizer=torch.optim.ASGD), run.source / "step-2.pt")  # It holds averaged weights.
    original = (run.source / "step-2.pt").read_bytes()
    save_steps(run, 3)
    why = "optimizer.state.0.ax is no known optimizer state"
    plan, done = run("plan"), run.sync()
    assert plan["warnings"] == done["warnings"] == [f"keepWeights keeps all of step-2.pt: {why}"]
    assert sorted(steps_of(plan)) == sorted(steps_of(done)) and "strip" not in json.dumps(plan["actions"])
    assert [(a["resumable"], a["keptWhole"]) for a in cli("list", run.root / "far")] == [(True, why), (True, None)]
    assert run("sync")["actions"] == []
    cli("restore", run.root / "far", run.root / "out", "--step=2")
    assert (run.root / "out/step-2.pt").read_bytes() == original


@pytest.mark.parametrize("is_archived", [False, True])
def test_many_workers_share_it(run, is_archived):
    run.policy(LAST, far=tier("far", LAST, EVEN))
    torch.save(state := state_of(2, width=1500), run.source / "step-2.pt")
    if is_archived:
        run.sync()
    save_steps(run, 3)
    [strip] = (action for action in run("plan")["actions"] if action["action"] == "strip")
    assert strip["fromTier"] == ("far" if is_archived else None)
    shares = [
        run("sync", "--stage=compress", "--only", strip["id"], "--share", f"{n}/2", "--threads=2") for n in (1, 0)
    ]
    assert [[action["finished"] for action in result["actions"]] for result in shares] == [[False], [True]]
    run.sync()
    assert held(run, "far") == [[3], [2]]
    assert_same(mt.load(run.root / "far", "step-2.pt")["model"], state["model"])


def test_a_reader_that_does_not_know_the_feature_refuses_them(stripped, cli, monkeypatch):
    id_ = stripped.id_of("far", 2)
    monkeypatch.setattr(manifest, "KNOWN_FEATURES", manifest.KNOWN_FEATURES - {"weights-only"})
    cli.attempt("restore", stripped.root / "far", stripped.root / "out", "--id", id_).fails_with("weights-only")


def test_training_that_resumes_before_some_weights_abandons_them(run):
    run.policy(LAST, near=LAST, far=tier("far", {"everySteps": 100}, {"last": 3}))
    save_steps(run, 100, 101)
    run.sync()
    run.cli("delete", run.root / "near", "--step=101")
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 100
    torch.save(state_of(7), run.source / "step-101.pt")
    run.sync()
    assert [(a["step"], a["timeline"]) for a in run.cli("list", run.root / "far")] == [(100, 1), (101, 1), (101, 2)]
    assert_same(mt.load(run.root / "far", "step-101.pt")["model"], state_of(7)["model"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_a_save_from_node_local_volumes(node_job, cli, tmp_path):
    """The node with the shard lacks `.metadata`, so the archive has no names for its tensors."""
    job, tiers = node_job, [{"name": "fast", **tier("fast", {"everySteps": 100, "last": 1}, {"last": 2})}]
    job.policy(tiers=tiers)
    for before, step in pairwise([None, 100, 101, 102]):
        pods = job.start(step=before)
        dcp.save(state_of(step), checkpoint_id=(saved := tmp_path / f"step-{step}"), no_dist=True)
        for pod, name in zip(pods, (".metadata", "__0_0.distcp"), strict=True):
            (pod.directory / saved.name).mkdir()
            (saved / name).rename(pod.directory / saved.name / name)
        job.end(*pods)
    assert cli("sync", "-f", job.file)["warnings"] == []
    into = {"model": state_of(5)["model"]}
    dcp.load(into, checkpoint_id=cli("restore", job.store, tmp_path / "out", "--step=101")["path"], no_dist=True)
    assert_same(into["model"], state_of(101)["model"])
    cli("delete", job.store, "--step=102")
    assert job.steps() == [100, 101]
    job.start("a", "b", step=100)


def test_the_newest_that_any_tier_has_stays_whole_even_beside_its_weights(run):
    run.policy(LAST, far=tier("far", {"everySteps": 100}, EVEN))
    save_steps(run, 2)
    run.sync()
    save_steps(run, 3, 4)
    run("sync", "--stage=compress")
    assert held(run, "far") == [[2, 4], [2]]
    (run.source / "step-4.pt").unlink()
    run.damage("far", 4)
    run.attempt("sync").fails_with("step-4.pt", "is damaged")
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 2


def test_a_rollback_to_a_raw_save_whose_weights_are_archived_archives_it_whole(run):
    run.policy(None, far=tier("far", {"everySteps": 100}, EVEN))
    save_steps(run, 2, 4)
    run.sync()
    run("rollback", "--step=2")
    run.sync()
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 2


@pytest.mark.parametrize("keep", [None, EVEN | LAST])
def test_weights_move_to_a_tier_whose_keep_selects_their_save(stripped, keep):
    run = stripped
    run.policy(LAST, far=LAST, new=keep)
    run.sync()
    assert (held(run, "far"), held(run, "new")) == ([[5], []], [[5], [2, 4]])
    assert_same(mt.load(run.root / "new", "step-2.pt")["model"], state_of(2)["model"])


def test_weights_are_taken_from_the_source_before_older_archives_are_copied(run):
    """The trainer's own rotation may soon delete them."""
    run.policy(None, near={"everySteps": 100})
    save_steps(run, 100)
    run.sync()
    save_steps(run, 101, 102)
    run.policy(None, near={"everySteps": 100}, far=tier("far", {"everySteps": 100, "last": 1}, {"last": 2}))
    assert [action[:2] for action in steps_of(run.sync())] == [("archive", 102), ("strip", 101), ("copy", 100)]


def test_the_operator_is_told_the_size_of_the_weights(run, monkeypatch):
    monkeypatch.setenv("MILEPOST_RESULT_FILE", str(result := run.root / "result"))
    run.policy(None, far=tier("far", LAST, EVEN))
    save_steps(run, 2, 3)
    [weights] = (action for action in run("sync")["actions"] if action["action"] == "strip")
    assert json.loads(result.read_text())["moved"]["strip"][0] == weights["originalBytes"]


def test_cost_measures_whole_checkpoints_alone(stripped, cli):
    store = stripped.root / "far"
    whole, inputs = cli("list", store)[-1], cli("cost", store)["inputs"]
    assert (inputs["sizeBytes"], inputs["keep"]) == (whole["originalBytes"], 1)
    assert inputs["ratio"] == whole["originalBytes"] / whole["storedBytes"]
    cli("delete", store, "--step=5")
    cli.attempt("cost", store).fails_with("no complete checkpoint", "--size")


@pytest.mark.parametrize("command", ["inspect", "verify", "pin", "unpin", "delete"])
def test_each_command_says_when_it_has_picked_weights(stripped, cli, command):
    assert "step-2.pt (weights only)" in cli.attempt(command, stripped.root / "far", "--step=2").out
