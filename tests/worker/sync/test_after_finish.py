"""The end of a run, from `milepost finish` to a later start. planner_cases.yaml has what afterFinish selects."""

import shutil

import pytest
import torch
import yaml

import milepost.torch as mt
from milepost.errors import Conflict
from milepost.units import format_time
from support.files import save_weights
from support.optimizers import assert_same, held, save_steps, state_of
from support.policies import place_of
from support.runs import lose_volume, pt, st
from support.simulation import Simulation
from support.world import World

LAST = {"last": 1}
TO_WEIGHTS, TO_THE_LAST = {"after": "0s", "keepWeights": LAST}, {"after": "0s", "keep": LAST}


def synced(run, after_finish, *steps):
    run.policy(LAST, far={"path": "far", "afterFinish": after_finish})
    save_steps(run, *steps)
    run.sync()


def test_a_finished_run_keeps_its_final_model_its_pin_and_the_latest_weights(run, cli, store):
    run.policy(LAST, far=place_of(store) | {"afterFinish": TO_WEIGHTS})
    save_steps(run, 1, 2, 3)
    (run.source / "final").mkdir()
    save_weights(run.source / "final/model.safetensors", 100)
    run.sync()
    run("pin", "--step=1")
    assert run.sync()["actions"] == []
    [ended] = run("finish")
    assert ended["thinsAt"].keys() == {"far"} and run("finish") == [ended]
    assert "afterFinish applies in far" in run.attempt("plan").out
    run.sync()
    listed = [(one["name"], bool(one["weightsOf"])) for one in cli("list", store)]
    assert listed == [("final", False), ("step-1.pt", False), ("step-3.pt", True)]
    assert_same(mt.load(store, "step-3.pt"), {"model": state_of(3)["model"], "step": 3})
    with pytest.raises(Conflict, match="the run ended with step-3"):
        mt.latest(store)


def test_nothing_goes_before_its_time(run):
    synced(run, {"keep": LAST}, 1, 2)
    assert "afterFinish will apply in far" in run.attempt("finish").out
    assert run.sync()["actions"] == []


def test_a_thinned_run_starts_neither_from_zero_nor_unasked_from_an_earlier_step(run):
    synced(run, TO_WEIGHTS, 1, 2, 3)
    run("pin", "--step=1"), run("finish"), run.sync()
    lose_volume(run)
    run.attempt("resume").fails_with("only the weights are left", "roll back to step 1")
    run.attempt("restore", run.root / "out").fails_with("holds only the weights")
    assert run.sync()["actions"] == []
    assert run("rollback", "--step=1")["step"] == run("resume")["step"] == 1
    save_steps(run, 2, 4)
    run.sync()
    assert held(run, "far") == [[1, 2, 4], [3]]


def test_a_run_of_which_only_weights_are_left_does_not_start(run):
    synced(run, TO_WEIGHTS, 1, 2)
    run("finish"), run.sync()
    lose_volume(run)
    run.attempt("resume").fails_with("not a new run", "only its weights are left", "restore --step 2")


def test_an_earlier_step_in_the_source_is_resumed_from_with_a_warning(run):
    run.policy(far={"path": "far", "afterFinish": TO_WEIGHTS})
    save_steps(run, 1, 2)
    run.sync(), run("finish"), run.sync()
    (run.source / "step-2.pt").unlink()
    resumed = run("resume")
    assert resumed["step"] == 1 and "the run ended with step-2.pt" in resumed["warnings"][0]


def test_a_start_from_the_source_makes_the_latest_whole_again(run):
    synced(run, TO_WEIGHTS, 1, 2)
    run("finish"), run.sync()
    assert run("sync", "--stage=flush")["actions"] == []
    assert held(run, "far") == [[], [2]] and run("resume")["step"] == 2
    run.sync()
    lose_volume(run)
    assert_same(torch.load(run("resume")["path"]), state_of(2))


@pytest.mark.parametrize("how", ["undo", "start", "save"])
def test_an_end_does_not_come_back_once_the_evidence_against_it_is_lost(run, how):
    synced(run, TO_THE_LAST, 1, 2)
    run("finish")
    if how == "save":
        save_steps(run, 3)
        run.sync()
        run("delete", "--step=3")
        (run.source / "step-3.pt").unlink()
    else:
        run("finish", "--undo") if how == "undo" else run("resume")
        shutil.rmtree(run.root / ".run.milepost/starts", ignore_errors=True)
    run.sync()
    assert held(run, "far") == [[1, 2], []]


def test_a_start_that_only_the_journal_shows_voids_the_end(run):
    """The first release withdraws no end, and neither does a start under `suspend`."""
    synced(run, TO_THE_LAST, 1, 2)
    run("finish")
    run.policy(LAST, far={"path": "far"}, spec={"suspend": True})
    run("resume")
    synced(run, TO_THE_LAST)
    assert held(run, "far") == [[1, 2], []]


def test_a_worker_that_planned_before_the_end_was_withdrawn_deletes_nothing(monkeypatch, tmp_path, cli):
    world = World(Simulation(monkeypatch), tmp_path, {"source": 1, "near": 3, "far": 3}, after_finish={"keep": LAST})
    for step in (1, 2, 3):
        world.save(step)
    world.do(world.sync()), world.do(world.finish())
    worker = world.start(world.sync()).run(until=lambda operation: "/log/" in operation)
    (file := tmp_path / "policy.yaml").write_text(yaml.safe_dump(world.policy))
    cli("finish", "-f", file, "--undo")
    assert len(worker.run().result.done) == 2  # The deletion that was under way, and the copy that makes up for it.
    assert [len(world.held(tier)) for tier in ("near", "far")] == [3, 3]


@pytest.mark.parametrize(
    ("seconds_ago", "unfinished", "is_resumed", "kept"),
    [(0, [], False, [2]), (0, [""], False, [1, 2]), (3600, [], False, [1, 2]), (2, [], True, [1, 2])],
    ids=["completed", "another job waits", "saved since", "started since"],
)
def test_a_completed_job_ends_its_run(run, seconds_ago, unfinished, is_resumed, kept):
    synced(run, TO_THE_LAST, 1, 2)
    at = format_time((run.source / "step-2.pt").stat().st_mtime - seconds_ago)
    status = {"workloads": {"completed": {"": at}, "unfinished": unfinished}}
    run.file.write_text(yaml.safe_dump(yaml.safe_load(run.file.read_text()) | {"status": status}))
    if is_resumed:
        run("resume")
    run.sync()
    assert held(run, "far") == [kept, []]


def test_runs_of_a_sweep_end_one_by_one(run, cli):
    run.policy(source={"runs": "*"}, far={"path": "far", "afterFinish": TO_THE_LAST})
    for name in ("a", "b", "logs"):
        (run.source / name).mkdir()
        for step in (1, 2) if name != "logs" else ():
            save_weights(run.source / name / f"step-{step}.safetensors", 100, seed=step)
    run.attempt("finish", "--run=a").fails_with("run a: the run has no archive yet")
    run.sync()
    run.attempt("finish").fails_with("--run, or else give --all", code=2)
    run("finish", "--run=a"), run.sync()
    assert [(one["checkpoints"], bool(one["endedAt"])) for one in run("list")] == [(1, True), (2, False)]
    assert [one["run"] for one in run("finish", "--all")] == ["a", "b"]


@pytest.mark.parametrize(
    ("rules", "phrase"),
    [({}, "needs keep, keepCompact or keepWeights"), ({"keep": None, "keepWeights": LAST}, "keep has no rule")],
)
def test_rules_that_may_keep_less_than_was_meant_are_refused(run, rules, phrase):
    run.policy(far={"path": "far", "afterFinish": rules})
    run.attempt("plan").fails_with("afterFinish", phrase, code=2)


def test_a_new_run_in_the_old_directory_spares_the_final_model_as_long_as_abandoned_checkpoints(run, write):
    def train(name):
        shutil.rmtree(run.source)
        write({"config.json": {"run": name}})
        for step in (1, 2):
            write({f"step-{step}.pt": pt((name, step), optimizer=True)})
        write({"final/model.safetensors": st(name)}, pause=1)
        run.sync()

    run.policy(far={"path": "far", "keep": LAST, "afterFinish": TO_THE_LAST})
    train("old"), run("finish"), train("new"), run("finish"), run.sync()
    abandoned = {one["name"]: one["id"] for one in run("list", "--all") if one["abandoned"]}
    assert abandoned.keys() == {"step-2.pt", "final", "config.json"}
    run("restore", run.root / "out", f"--id={abandoned['final']}")
    assert (run.root / "out/final/model.safetensors").read_bytes() == st("old")
    run.policy(far={"path": "far", "keep": LAST | {"abandoned": "0s"}})
    write({"step-3.pt": pt(3, optimizer=True)})
    run.sync()
    assert not any(one["abandoned"] for one in run("list", "--all"))


def test_finishing_before_the_last_sync_says_what_the_tiers_lack(run):
    synced(run, TO_WEIGHTS, 1)
    save_steps(run, 2)
    assert "the tiers still lack step-2.pt" in run.attempt("finish").err
    run.sync()
    assert run.attempt("finish").err == ""


def test_a_sync_says_once_that_a_later_export_has_withdrawn_the_end(run):
    synced(run, TO_THE_LAST, 1, 2)
    run("finish")
    save_weights(run.source / "merged.safetensors", 100)
    [warning] = run("sync")["warnings"]
    assert "until it is finished again" in warning and run("sync")["warnings"] == []


def test_a_finished_run_whose_directory_was_removed_is_thinned_once_the_error_is_followed(run):
    synced(run, TO_THE_LAST, 1, 2)
    run("finish")
    shutil.rmtree(run.source)
    run.attempt("sync").fails_with("create it again empty")
    run.source.mkdir()
    run.sync()
    assert held(run, "far") == [[2], []]
