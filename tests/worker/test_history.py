"""Telling a run that went back from files that were only copied, touched or added to."""

import os
import shutil
import time

import numpy as np
from safetensors.numpy import save_file

from support.files import flip_bit, save_weights, snapshot, weights


def test_touching_or_copying_a_save_that_no_tier_wanted_is_not_going_back(run):
    run.policy(fast={"last": 1, "abandoned": "0s"})
    run.save(100, 200, 300)
    run.sync()
    run.path(100).touch()
    assert run.sync()["actions"] == []
    run.source.rename(run.root / "old")
    run.source.mkdir()
    for step in (300, 100, 200):
        time.sleep(0.01)
        shutil.copyfile(run.root / "old" / run.path(step).name, run.path(step))
    run.sync()
    assert (lambda result: (result["step"], result["movedAside"]))(run("resume")) == (300, [])


def test_an_export_added_to_an_old_directory_is_not_going_back(run):
    run.policy(fast=None)
    for step in (100, 200):
        save_weights(run.source / f"step-{step}/model.safetensors", seed=step)
        run.sync()
    (run.source / "step-100/export.onnx").write_bytes(os.urandom(1_000_000))
    run.sync()
    assert run("resume")["step"] == 200


def test_going_back_is_seen_when_only_a_small_head_is_trained(run):
    def save(step, seed):
        time.sleep(0.01)
        head = np.full(8, seed + step, np.float32)
        save_file({"a": weights(200_000), "head": head, "z": weights(300_000)}, run.path(step))

    run.policy(fast=None)
    for step in (100, 200, 300):
        save(step, 0)
    run.sync()
    save(200, 1)
    assert run("resume")["step"] == 200


def test_a_clock_that_ran_ahead_does_not_hide_going_back(run):
    run.policy(fast=None)
    run.save(100, 200)
    save_weights(run.path(300), mtime=time.time() + 3600)
    run.sync()
    run.save(200, seed=1)
    assert run("resume")["step"] == 200


def test_a_save_after_the_latest_with_a_lower_step_is_never_deleted_unarchived(run):
    run.policy(keep={"last": 1}, fast={"last": 1})
    run.save(100, 900, 200)
    assert "step-900.safetensors counts as the latest by its step" in run.sync()["warnings"][0]
    assert run.raw_steps() == [200, 900] and run.reasons(200) == ["saved after the latest, and archived nowhere"]


def test_training_that_went_on_without_a_tier_stays_the_latest_when_the_tier_is_back(run):
    spec = {"restore": {"onUnreachableTier": "UseAvailable"}}
    run.policy(spec=spec, near={"everySteps": 100_000, "last": 1}, far={"last": 2})
    run.save(100)
    run.sync()
    shutil.copytree(run.root / "near", run.root / "near-then")
    run.save(300, 400)
    run.sync()
    for lost in ("near", "run"):
        shutil.rmtree(run.root / lost)
    (run.root / "near-then").rename(run.root / "near")
    (run.root / "far").rename(run.root / "away")
    assert run("resume")["step"] == 100
    run.save(200)
    run.attempt("sync").fails_with("tier far")

    (run.root / "away").rename(run.root / "far")
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 200
    run.save(250)
    run.sync()
    assert run.steps("near") == [250] and run.steps("far") == [200, 300, 400, 250]
    assert run.reasons(200, "far") == ["last 2"] and run.reasons(400, "far")[0].startswith("abandoned")


def test_a_numbered_directory_with_fewer_files_than_the_last_displaces_nothing(run):
    run.policy(keep={"last": 1}, fast={"last": 1})
    for name in ("step-100/model", "step-100/optimizer", "step-200/model"):
        save_weights(run.source / f"{name}.safetensors")
    assert "it lacks optimizer.safetensors, which step-100 has" in run.sync()["warnings"][0]
    assert run("resume")["step"] == 100


def test_resume_keeps_an_edit_but_not_a_loss_of_files(run):
    run.policy(fast=None)
    checkpoint = save_weights(run.source / "step-1/model.safetensors").parent
    (checkpoint / "config.json").write_text('{"lr": 0.0001}')
    run.sync()
    time.sleep(0.01)
    (checkpoint / "config.json").write_text('{"lr": 0.01}')
    edited = snapshot(checkpoint)
    run.sync()
    assert run("resume")["tier"] is None
    (checkpoint / "config.json").unlink()
    assert run("resume")["tier"] == "fast" and snapshot(checkpoint) == edited


def test_resume_replaces_a_raw_checkpoint_whose_bytes_are_not_its_archives(run, monkeypatch):
    run.policy(fast=None)
    original = snapshot(run.save(1))
    run.sync()
    time.sleep(0.02)
    flip_bit(run.path(1), keep_times=True)
    assert "but other bytes" in run("resume")["warnings"][0] and snapshot(run.path(1)) == original
    monkeypatch.delattr("milepost.archive.reader.Archive.matches")  # What it has just restored is not read again.
    assert run("resume")["tier"] is None


def test_traces_of_history_keep_resume_from_starting_afresh(run):
    run.policy(fast=None)
    (run.source / "latest").write_text("4000")
    run.attempt("resume").fails_with("latest points to a checkpoint that is gone")
    (run.source / "latest").unlink()
    run.save(1)
    run.sync()
    for lost in ("run", ".run.milepost"):
        shutil.rmtree(run.root / lost)
    run("resume")
    for lost in ("run", "fast/manifests"):
        shutil.rmtree(run.root / lost)
    run.attempt("resume").fails_with("tier fast has receipts, but no manifests")
    shutil.rmtree(run.root / "fast")
    run.attempt("resume").fails_with("has disappeared")
