"""Trainer and DCP in detail, and names. tests/frameworks has what all layouts share, and the other frameworks."""

import json
import os
import shutil
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

from milepost.layouts import discover
from milepost.policy.source import Source
from support.files import snapshot
from support.saving import waiting
from support.states import normal
from support.train_with_trainer import same_weights, train

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


@pytest.fixture(scope="module")
def trainer_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer")
    return directory, train(directory, steps=20)[1]


@pytest.mark.slow
def test_trainer_resumes_bit_for_bit_after_a_kill_in_mid_save(run, trainer_run):
    shutil.copytree(trainer_run[0], run.source, dirs_exist_ok=True)
    (run.source / "checkpoint-20/trainer_state.json").unlink()
    run.policy(keep={"last": 1}, fast={"last": 1})
    assert run("plan")["layout"] == "huggingface"
    run.sync()
    shutil.rmtree(run.source / "checkpoint-15")
    assert run("resume")["name"] == "checkpoint-15" and os.listdir(run.source) == ["checkpoint-15"]
    started_from, weights = train(run.source, steps=20, resume=True)
    assert started_from == 15 and same_weights(weights, trainer_run[1])


@pytest.mark.slow
def test_trainers_metrics_and_its_own_best_are_kept_and_restored(cli, run):
    train(run.source, steps=20, stop_at=15, metric_for_best_model="eval_loss", greater_is_better=True)
    state = json.loads((run.source / "checkpoint-15/trainer_state.json").read_text())
    losses = {log["step"]: log["eval_loss"] for log in state["log_history"] if "eval_loss" in log}
    assert state["best_global_step"] == 5
    run.policy(keep={"last": 1}, fast={"last": 1, "best": {"metric": "eval_loss", "mode": "max"}})
    run.sync()
    assert {a["step"]: a["metrics"]["eval_loss"] for a in cli("list", run.root / "fast")} == {
        n: losses[n] for n in (5, 15)
    }
    assert run.reasons(5) == ["the trainer's best"]
    shutil.rmtree(run.source)
    run("resume")
    assert sorted(os.listdir(run.source)) == ["checkpoint-15", "checkpoint-5"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda c: os.truncate(c / "trainer_state.json", 40), "trainer_state.json has not been written"),
        (lambda c: (c / "optimizer.pt").unlink(), "optimizer.pt is missing"),
        (lambda c: (c / "model.safetensors").unlink(), "it has no weights"),
        (lambda c: os.truncate(c / "optimizer.pt", 5000), "optimizer.pt: it is cut short"),
        (lambda c: (c / "checkpoint-is-incomplete.txt").touch(), "checkpoint-is-incomplete.txt shows"),
        (lambda c: os.utime(c / "model.safetensors", (0, time.time() + 5)), "model.safetensors is newer than"),
    ],
)
@pytest.mark.slow
def test_a_trainer_checkpoint_that_is_not_whole_is_not_archived(cli, run, trainer_run, spoil, reason):
    checkpoint = shutil.copytree(trainer_run[0] / "checkpoint-5", run.source / "checkpoint-5")
    spoil(checkpoint)
    run.policy(fast=None)
    assert run.sync()["actions"] == [] and waiting(run)["checkpoint-5"].startswith(reason)
    cli.attempt("archive", checkpoint, run.root / "fast").fails_with(reason, "--force")
    assert not cli("archive", checkpoint, run.root / "fast", "--force")["complete"]
    assert run("plan")["actions"] == []


@pytest.mark.slow
def test_files_with_one_mtime_are_not_newer_than_their_marker(run, trainer_run):
    checkpoint = shutil.copytree(trainer_run[0] / "checkpoint-5", run.source / "checkpoint-5")
    for file in checkpoint.iterdir():
        os.utime(file, ns=(0, 2**60 + 100))  # which a float would round down
    run.policy(fast=None)
    assert waiting(run) == {}


@pytest.mark.slow
def test_results_added_to_an_old_checkpoint_do_not_make_it_the_latest(cli, run, trainer_run):
    shutil.copytree(trainer_run[0], run.source, dirs_exist_ok=True)
    run.policy(fast=None)
    run.sync()
    (run.source / "checkpoint-5/eval_results.json").write_text("{}")
    assert [action["name"] for action in run.sync()["actions"]] == ["checkpoint-5"]
    assert run("resume")["name"] == "checkpoint-20"
    cli("restore", run.root / "fast", run.root / "out", "--step=5")
    assert snapshot(run.root / "out/checkpoint-5") == snapshot(run.source / "checkpoint-5")


@pytest.mark.slow
def test_dcp_is_compressed_and_loads_after_a_resume(cli, run):
    """tests/frameworks has it from two real ranks."""
    for step in (1, 2):
        saved = {"weight": normal(301, 301, seed=step), "bias": normal(301, seed=step)}
        dcp.save(saved, storage_writer=dcp.FileSystemWriter(run.source / f"step-{step}", thread_count=2))
    (run.source / "step-3").mkdir()
    shutil.copy(run.source / "step-2/__0_0.distcp", run.source / "step-3")
    run.policy(fast=None)
    run.sync()
    assert waiting(run) == {"step-3": ".metadata has not been written"}
    assert all(
        a["layout"] == "dcp" and a["originalBytes"] > 1.18 * a["storedBytes"] for a in cli("list", run.root / "fast")
    )
    shutil.rmtree(run.source)
    state = {"weight": torch.zeros(301, 301)}
    dcp.load(state, checkpoint_id=run("resume")["path"])
    assert torch.equal(state["weight"], saved["weight"])


@pytest.mark.slow
def test_dcp_shards_overwritten_under_old_metadata_are_not_complete(run):
    dcp.save({"w": torch.ones(9)}, checkpoint_id=run.source / "step-1")
    dcp.save({"w": torch.zeros(9)}, checkpoint_id=run.root / "again")
    time.sleep(0.02)
    shutil.copyfile(run.root / "again/__0_0.distcp", run.source / "step-1/__0_0.distcp")
    run.policy(source={"layout": "torchtitan"}, fast=None)
    assert "is newer than .metadata" in run.sync()["warnings"][0] and run.steps("fast") == []


def make(directory, names):
    for name in names:
        (directory / name).mkdir() if name.endswith("/") else (directory / name).touch()
    return directory


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["step-100.pt", "step-20.pt", "step-300.pt.tmp", "best-step-20.pt", "events.out.tfevents.17"], [20, 100]),
        (["llama-7b_ckpt_0005.pth", "llama-7b_ckpt_0010.pth"], [5, 10]),
        (["epoch=1-step=50-val_loss=0.31.ckpt", "epoch=2-step=100-val_loss=0.25.ckpt", "last.ckpt"], [50, 100]),
        (["model_10.safetensors", "model_2.safetensors"], [2, 10]),
        (["step_1/", "step_2/", "tmp_step_3/", "logs/", "lost+found/"], [1, 2]),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], []),
        (["run-1/", "run-2/", "version_0/", "2024/", "rng_state_0.pth", "rank1.pt"], []),
        (["model_1.safetensors", "random_states_0.pkl", "custom_checkpoint_0.pkl", "custom_checkpoint_1.pkl"], []),
    ],
)
def test_numbered_names(tmp_path, names, steps):
    assert sorted(discover(make(tmp_path, names), Source(path=".")).steps.values()) == steps


def test_any_number_counts_once_the_layout_is_named(tmp_path):
    assert sorted(discover(make(tmp_path, ["11/", "27/"]), Source(path=".", layout="numbered")).steps.values()) == [
        11,
        27,
    ]


@pytest.mark.parametrize("names", [["model-step-1.pt", "optimizer-step-1.pt"], ["step-1-rank0.pt", "step-1-rank1.pt"]])
def test_two_series_of_one_step_are_one_save(tmp_path, names):
    [save] = discover(make(tmp_path, names), Source(path=".")).saves.values()
    assert (save.step, list(save.paths)) == (1, names)


def test_a_source_without_checkpoints_says_what_it_holds(run):
    make(run.source, ["outputs/", "train.log"])
    run.policy(fast=None)
    assert "only outputs, train.log; check spec.source.path" in run("plan")["warnings"][0]
