"""One policy for many runs."""

import os
import shutil

import pytest

from milepost.sync import executor
from milepost.workspace.directory import Workspace
from support.files import save_weights, snapshot


@pytest.fixture
def team(run):
    run.policy(keep={"last": 1}, source={"runs": "*"}, fast={"last": 2})
    for name, steps in {"a": (1, 2, 3), "b [lr=3e-4] ü": (10, 20)}.items():
        for step in steps:
            save_weights(run.source / name / f"step-{step}.safetensors", seed=step)
    for bystander in ("logs", "lost+found", ".cache"):
        (run.source / bystander).mkdir()
    (run.source / "logs/train.log").touch()
    return run


def test_each_run_has_its_own_history_and_retention(team):
    [warning] = team.sync()["warnings"]
    assert warning.startswith("run logs: ") and "train.log" in warning
    assert (team.steps("fast/a"), team.steps("fast/b [lr=3e-4] ü")) == ([2, 3], [10, 20])
    assert sorted(os.listdir(team.root / "fast")) == ["a", "b [lr=3e-4] ü"]
    assert os.listdir(team.source / "a") == ["step-3.safetensors"]
    assert {(c["run"][0], c["step"]) for c in team("plan")["checkpoints"]} == {("a", 2), ("a", 3), ("b", 10), ("b", 20)}


def test_a_broken_run_is_named_and_holds_up_no_other(team):
    team.cli("archive", team.source / "a/step-1.safetensors", team.root / "fast/a")
    (team.root / "fast/a/milepost-store.json").write_text("damaged")
    team.attempt("sync").fails_with("run a: ", "milepost adopt")
    assert team.steps("fast/b [lr=3e-4] ü") == [10, 20]
    assert team("sync", "--run=b [lr=3e-4] ü")["actions"] == []


def test_runs_take_turns(team, monkeypatch):
    monkeypatch.setattr(executor, "PLAN_LIFETIME_SECONDS", 0)
    order = [action["run"][0] for action in team.sync()["actions"]]
    assert order[:4] == ["a", "b", "a", "b"]


def test_runs_are_found_in_the_bucket_alone_and_resumed_by_name(team, bucket):
    team.policy(source={"runs": "*"}, durable={"s3": {"bucket": bucket, "prefix": "team/"}})
    original = snapshot(team.source / "a/step-3.safetensors")
    team.sync()
    shutil.rmtree(team.source)
    assert team.attempt("plan").code == 1
    team.source.mkdir()
    assert {checkpoint["run"][0] for checkpoint in team("plan")["checkpoints"]} == {"a", "b"}
    assert team("resume", "--run=a")["step"] == 3 and snapshot(team.source / "a/step-3.safetensors") == original
    assert team("restore", "--run=a", "--step=1", team.root / "out")["tier"] == "durable"
    assert team("resume", "--run=new")["step"] is None


def test_a_run_must_be_named_and_must_match(team):
    team.policy(source={"runs": "ft-*"}, fast=None)
    team.attempt("resume").fails_with("name one with --run", code=2)
    for wrong in ("a", "ft-1/..", ".."):
        team.attempt("resume", f"--run={wrong}").fails_with("does not match spec.source.runs", code=2)
    team.policy(fast=None)
    team.attempt("sync", "--run=a").fails_with("needs a policy with spec.source.runs", code=2)
    team.policy(source={"runs": "*/../x"}, fast=None)
    team.attempt("sync").fails_with("spec.source.runs", "such as *", code=2)


def test_checkpoints_may_lie_below_each_run_and_a_rollback_is_for_one(run):
    rollback = {"id": "spike", "step": 1}
    run.policy(source={"runs": "ft-*/checkpoints"}, spec={"restore": {"rollback": rollback}}, fast=None)
    run.attempt("plan").fails_with("spec.restore.rollback.run", code=2)
    run.policy(
        source={"runs": "ft-*/checkpoints"}, spec={"restore": {"rollback": rollback | {"run": "ft-a"}}}, fast=None
    )
    for name in ("ft-a", "ft-b"):
        for step in (1, 2):
            save_weights(run.source / name / f"checkpoints/step-{step}.safetensors", seed=step)
    run.sync()
    assert [run("resume", f"--run=ft-{name}")["step"] for name in "ab"] == [1, 2]


def test_a_run_that_is_being_resumed_or_cannot_be_written_holds_up_no_other(team):
    with Workspace(team.source / "a").locked():
        assert any("being resumed" in warning for warning in team("sync")["warnings"])
    save_weights(team.source / "b [lr=3e-4] ü/step-30.safetensors")
    (team.source / ".a.milepost/trash/old").mkdir(parents=True)
    (team.source / ".a.milepost/lock").unlink()
    (team.source / ".a.milepost/lock").mkdir()
    team.attempt("sync").fails_with("run a: ")
    assert team.steps("fast/b [lr=3e-4] ü") == [20, 30]


def test_a_link_to_a_directory_elsewhere_is_a_run_and_one_to_another_run_is_not(team):
    save_weights(team.root / "elsewhere/step-1.safetensors")
    (team.source / "linked").symlink_to(team.root / "elsewhere")
    (team.source / "newest").symlink_to("a")
    team.sync()
    assert sorted(os.listdir(team.root / "fast")) == ["a", "b [lr=3e-4] ü", "linked"]
