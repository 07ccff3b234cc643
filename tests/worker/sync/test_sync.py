import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from milepost.archive.write.block_source import FileCursor
from milepost.cli.options import open_catalog
from milepost.errors import Unavailable
from milepost.workspace import raw_deletion
from support import rig
from support.files import flip_bit, packs, save_weights, snapshot, transfer_in_python


def test_tiers_hold_what_their_rules_select(cli, run, bucket):
    durable = {"s3": {"bucket": bucket, "prefix": "run"}, "keep": {"everySteps": 3}}
    run.policy(keep={"last": 1}, fast={"last": 2}, durable=durable)
    originals = {}
    for step in range(1, 8):
        originals[step] = snapshot(run.save(step))
        planned, before = run("plan")["actions"], snapshot(run.root)
        assert run("plan")["actions"] == planned and snapshot(run.root) == before
        done = run.sync()["actions"]
        assert sorted((a["action"], a["id"]) for a in done) == sorted((a["action"], a["id"]) for a in planned)
    assert (run.raw_steps(), run.steps("fast")) == ([7], [6, 7])
    assert [(a["step"], a["verified"]) for a in cli("list", f"s3://{bucket}/run")] == [(3, True), (6, True)]
    assert run.reasons(7, "fast") == ["last 2", "latest"] and run.reasons(3, "durable") == ["every 3 steps"]
    assert run("restore", "--step=3", run.root / "out")["tier"] == "durable"
    assert snapshot(run.root / "out/step-3.safetensors") == originals[3]
    assert len(packs(run.root / "fast")) == 2


def test_without_keep_nothing_is_deleted_and_the_newest_goes_first(run):
    run.policy(fast=None)
    run.save(9900, 10000, 200)
    assert [action["step"] for action in run.sync()["actions"]] == [10000, 9900, 200]
    assert run.raw_steps() == run.steps("fast") == [200, 9900, 10000]


def test_stages_split_the_work_that_wants_a_gpu_from_the_rest(run):
    run.policy(keep={"last": 1}, fast=None, slow=None)
    run.save(1, 2)
    assert run.reasons(1) == ["no rule keeps it here; it will first be verified in fast, slow"]
    assert run("sync", "--stage=tier")["actions"] == []
    assert {action["action"] for action in run("sync", "--stage=compress")["actions"]} == {"archive"}
    assert {action["action"] for action in run("sync", "--stage=tier")["actions"]} == {"copy", "deleteRaw"}


def test_what_has_not_settled_or_is_not_whole_does_not_count(run):
    run.policy(keep={"last": 1}, source={"settle": "1h"}, fast={"last": 1})
    save_weights(run.path(1), mtime=1000)
    os.truncate(save_weights(run.path(2), mtime=2000), 500)
    run.save(3)
    run.sync()
    assert (run.raw_steps(), run.steps("fast")) == ([1, 2, 3], [1])
    assert [entry["reason"].split(":")[0] for entry in run("plan")["waiting"]] == [
        "not complete",
        "changed within the last 1h (spec.source.settle)",
    ]


def test_what_is_pinned_pointed_to_being_read_or_unknown_stays(cli, run):
    run.policy(fast=None)
    run.save(1, 2, 3, 4, 5, 6)
    run.sync()
    cli("pin", run.root / "fast", "--step=1")
    (run.source / "good").symlink_to(run.path(2).name)
    (run.source / "latest.txt").write_text("3\n")
    (run.source / "train-1.log").write_text("mine")
    (run.root / "fast/data/notes.txt").write_text("mine")
    cli("archive", run.source / "train-1.log", run.root / "fast")
    run.policy(keep={"last": 1}, fast={"last": 1})
    catalog = open_catalog(str(run.root / "fast"))
    with catalog.reading(catalog.manifest(run.id_of("fast", 4))):
        run.sync()
        assert [run.reasons(step) for step in (1, 2, 4)] == [["pinned"], ["good points to it"], ["being read"]]
    assert run.raw_steps() == [1, 2, 3, 4, 6] and run.steps("fast") == [1, 2, 3, 4, 6, None]
    assert (run.source / "train-1.log").exists() and (run.root / "fast/data/notes.txt").exists()


def test_a_restored_checkpoint_is_not_archived_again_even_on_a_coarse_clock(run):
    run.policy(fast=None)
    run.save(1)
    run.sync()
    run.path(1).unlink()
    run("resume")
    assert run("plan")["actions"] == []
    os.utime(run.path(1), (0, int(run.path(1).stat().st_mtime)))
    assert run("plan")["actions"] == []


def test_a_gpu_that_is_required_and_missing_is_one_error(run, monkeypatch):
    def no_gpu(*_):
        raise Unavailable("no NVIDIA driver was found")

    monkeypatch.setattr("milepost.codec.cuda.open_cuda", no_gpu)
    run.policy(spec={"compression": {"device": "cuda"}}, fast=None, slow=None)
    run.save(1, 2)
    run.attempt("sync").fails_with("error: device cuda cannot be used")
    run.policy(spec={"compression": {"algorithm": "ans"}}, fast=None)
    assert "is written with zstd, since ans needs a GPU" in run.sync()["warnings"][0]


def test_a_missing_source_is_an_error_and_creates_nothing(run):
    run.policy(source={"path": "typo"}, fast=None)
    run.attempt("sync").fails_with("typo does not exist; check spec.source.path")
    assert sorted(os.listdir(run.root)) == ["policy.yaml", "run"]


@pytest.mark.parametrize("also_lost", [None, ".run.milepost", "slow/known"])
def test_an_unmounted_tier_is_unavailable_and_not_empty(run, also_lost):
    run.policy(keep={"last": 1}, fast={"last": 1}, slow={"last": 1})
    run.save(1)
    run.sync()
    (run.root / "fast").rename(run.root / "elsewhere")
    if also_lost:
        shutil.rmtree(run.root / also_lost)
    run.save(2)
    run.attempt("sync").fails_with("tier fast:", "has disappeared")
    assert (run.raw_steps(), run.steps("slow")) == ([1, 2], [1, 2]) and not (run.root / "fast").exists()
    run.policy(keep={"last": 1}, renamed={"path": "fast", "keep": {"last": 1}}, slow={"last": 1})
    run.sync()
    assert run.raw_steps() == run.steps("fast") == run.steps("slow") == [2]


def test_a_full_tier_holds_up_neither_the_next_tier_nor_costs_a_checkpoint(run, small_disk):
    small_disk("fast", "256k")
    run.policy(keep={"last": 1}, fast={"last": 2}, slow={"last": 2})
    run.save(1, 2, 3, count=200_000)
    run.attempt("sync").fails_with("tier fast: ", "No space left on device")
    assert (run.raw_steps(), run.steps("fast"), run.steps("slow")) == ([1, 2, 3], [], [2, 3])


def test_one_policy_owns_a_store_until_adopt(cli, run):
    run.policy(fast={"last": 1})
    run.save(1)
    run.sync()
    run.policy(name="other", fast={"last": 1})
    run.save(2)
    run.attempt("sync").fails_with("belongs to the policy run", "milepost adopt")
    assert run.steps("fast") == [1]
    cli("adopt", run.root / "fast", "-f", run.file)
    run.sync()
    assert run.steps("fast") == [2]


def test_a_tier_that_cannot_be_claimed_is_not_written_and_holds_up_no_other(cli, run):
    cli("archive", run.save(1), run.root / "outer")
    run.policy(inner={"path": "outer/inner"}, slow=None)
    (run.root / "outer/inner").mkdir()
    run.attempt("sync").fails_with("tier inner: ", "is inside the store")
    assert os.listdir(run.root / "outer/inner") == [] and run.steps("slow") == [1]


@pytest.mark.parametrize("damage", [flip_bit, os.unlink])
def test_a_copy_damaged_after_its_check_is_repaired_before_its_raw_checkpoint_goes(cli, run, damage):
    run.policy(keep={"last": 1}, fast=None)
    original = snapshot(run.save(1))
    run.sync()
    time.sleep(0.02)
    damage(packs(run.root / "fast")[0])
    run.save(2)
    assert "it has been repaired" in run.sync()["warnings"][0]
    assert run.raw_steps() == [2]
    cli("restore", run.root / "fast", run.root / "out", "--step=1")
    assert snapshot(run.root / "out/step-1.safetensors") == original


def test_a_scheduled_check_finds_rot_and_repairs_it_from_another_tier(cli, run):
    run.policy(fast={"path": "fast", "verify": {"every": "1h"}}, slow=None)
    run.save(1)
    run.sync()
    run.path(1).unlink()
    flip_bit(packs(run.root / "fast")[0], keep_times=True)
    assert run.sync()["actions"] == []
    os.utime(next((run.root / "fast/receipts").iterdir()), (0, time.time() - 3700))
    assert [(a["action"], a["fromTier"]) for a in run.sync()["actions"]] == [("copy", "slow")]
    assert cli("verify", run.root / "fast")[0]["ok"]


def test_a_damaged_manifest_is_written_again(cli, run):
    run.policy(fast=None)
    run.save(1)
    run.sync()
    flip_bit(next((run.root / "fast/manifests").iterdir()))
    assert run.sync()["actions"][0]["reason"] == "its copy there is damaged"
    assert cli("verify", run.root / "fast")[0]["ok"]


def test_damage_that_cannot_be_repaired_is_not_copied_and_pushes_nothing_out(run):
    run.policy(fast={"last": 2})
    run.save(1, 2)
    run.sync()
    for step in (1, 2):
        run.path(step).unlink()
    run.damage("fast", 2, keep_times=True)
    run.policy(fast={"last": 1}, slow={"last": 1})
    run.attempt("sync").fails_with("tier fast: step-2.safetensors", "is damaged")
    assert (run.steps("fast"), run.steps("slow")) == ([1, 2], [1])
    assert "no other copy to repair it from" in run("plan")["warnings"][0]


def test_a_checkpoint_that_the_trainer_rotates_away_in_mid_read_is_missed_and_the_rest_go_on(run, monkeypatch):
    run.policy(fast=None)
    run.save(1, 2, 3)
    transfer_in_python(monkeypatch)
    read = FileCursor.read

    def rotating(self, *arguments):
        if self.tree.root == run.path(2):
            run.path(2).unlink()
        return read(self, *arguments)

    monkeypatch.setattr(FileCursor, "read", rotating)
    assert run.sync()["warnings"][0].startswith("did not archive step-2.safetensors")
    assert run.steps("fast") == [1, 3]


def test_a_name_saved_again_between_the_check_and_the_delete_survives(run, monkeypatch):
    run.policy(keep={"last": 1}, fast=None)
    run.save(1, 2)
    move, saved_again = raw_deletion.move, []

    def racing(source, target):
        if source == run.path(1) and not saved_again:
            saved_again.append(snapshot(run.save(1, seed=1)))
        move(source, target)

    monkeypatch.setattr(raw_deletion, "move", racing)
    assert "was saved again just now" in run("sync")["warnings"][0]
    assert snapshot(run.path(1)) == saved_again[0]


def test_a_raw_checkpoint_with_other_bytes_than_its_archive_is_not_deleted(run):
    run.policy(keep={"last": 1}, fast=None)
    run.save(1)
    run.sync()
    time.sleep(0.02)
    flip_bit(run.path(1), keep_times=True)
    run.save(2)
    run.attempt("sync").fails_with("but other bytes, so it stays")
    assert run.raw_steps() == [1, 2]


def test_a_deletion_that_was_killed_half_way_is_undone_or_finished(run):
    run.policy(fast=None)
    original = snapshot(run.save(1))
    workspace = run.root / ".run.milepost"
    save_weights(workspace / "trash/abc/model.safetensors")
    (workspace / "checking").mkdir()
    run.path(1).rename(workspace / "checking" / run.path(1).name)
    run.sync()
    assert snapshot(run.path(1)) == original and not (workspace / "trash").exists()


def test_after_going_back_the_abandoned_steps_count_for_no_other_rule(cli, run):
    run.policy(fast={"last": 2})
    run.save(100, 200, 300)
    run.sync()
    run.save(200, seed=1)
    run.sync()
    assert [(a["step"], a["timeline"]) for a in cli("list", run.root / "fast")] == [
        (100, 1),
        (200, 1),
        (300, 1),
        (200, 2),
    ]
    assert run.reasons(300, "fast") == ["abandoned, and keep.abandoned is not set"]
    run.policy(fast={"last": 2, "abandoned": "0s"})
    assert run.sync()["actions"] == []
    assert run.reasons(300, "fast") == ["abandoned, but training has not gone on from step 200"]
    run.save(250)
    run.sync()
    assert [(a["step"], a["timeline"]) for a in cli("list", run.root / "fast")] == [(200, 2), (250, 2)]


@pytest.mark.slow
def test_workers_that_run_at_once_agree(cli, run):
    run.policy(keep={"last": 1}, fast={"last": 3}, slow={"everySteps": 2})
    run.save(*range(1, 9), count=500_000)
    workers = [subprocess.Popen([sys.executable, "-m", "milepost", "sync", "-f", run.file]) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    run.sync()
    assert (run.raw_steps(), run.steps("fast"), run.steps("slow")) == ([8], [6, 7, 8], [2, 4, 6, 8])
    assert len(packs(run.root / "fast")) == 3 and all(result["ok"] for result in cli("verify", run.root / "slow"))


@pytest.mark.slow
def test_watch_takes_up_new_saves_until_it_is_stopped(run):
    run.policy(fast=None)
    run.save(1)
    command = [sys.executable, "-m", "milepost", "sync", "-f", run.file, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["actions"][0]["step"] == 1
            run.save(2)
            assert json.loads(watcher.stdout.readline())["actions"][0]["step"] == 2
        finally:
            watcher.terminate()
    assert rig.wait_for(lambda: watcher.poll() == 0, "a clean exit", 10)


def test_a_source_that_two_policies_archive_loses_no_raw_checkpoint(run):
    run.policy(name="everything", all=None)
    run.save(1)
    run.sync()
    run.save(2, 3)
    run.policy(keep={"last": 1}, fast={"last": 1})
    assert "the policy everything has this source too" in run.sync()["warnings"][0]
    assert run.raw_steps() == [1, 2, 3]


@pytest.mark.slow
def test_permissions_that_stop_a_deletion_stop_nothing_else(run):
    def sync():
        # Without its capabilities, root meets permissions as any user does.
        command = [
            "setpriv",
            "--bounding-set=-all",
            "--inh-caps=-all",
            sys.executable,
            "-m",
            "milepost",
            "sync",
            "-f",
            run.file,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    rig.require_root()
    run.policy(keep={"last": 1}, fast=None)
    for step in (1, 2, 3):
        save_weights(run.source / f"step-{step}/part/model.safetensors", seed=step)
    (run.source / "step-1").chmod(0o555)
    os.chown(run.source / "step-2/part", 4321, 4321)
    assert "Permission denied" in sync().stderr and run.raw_steps() == [3]
    save_weights(run.source / "step-4/part/model.safetensors")
    assert "warning: cannot remove" in sync().stderr and run.steps("fast") == [1, 2, 3, 4]
    assert run.raw_steps() == [4]


@pytest.mark.parametrize("place", ["source", "tier"])
def test_a_bandwidth_cap_makes_the_worker_wait(run, monkeypatch, place):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr("milepost.stores.throttle.time", clock := Clock())
    cap = {"maxBandwidth": "1kB/s"}
    run.policy(source=cap if place == "source" else None, fast={"path": "fast", **(cap if place == "tier" else {})})
    run.save(1)
    [archived] = run("sync")["actions"]
    moved = archived["originalBytes"] if place == "source" else 2 * archived["storedBytes"]
    assert clock.now == pytest.approx(moved / 1000, rel=0.02)


def test_a_flush_takes_only_the_newest_save_straight_to_the_last_tier(run):
    def flush():
        return [(a["action"], a["step"], a["fromTier"], a["tier"]) for a in run("sync", "--stage=flush")["actions"]]

    run.policy(source={"settle": "1h"}, fast=None, slow=None)
    run.save(1, 2)
    os.truncate(run.save(3), 1000)
    assert (flush(), flush()) == ([("archive", 2, None, "slow")], [])
    run.policy(fast=None, slow=None)
    run.save(3)
    run("sync", "--stage=compress")
    assert flush() == [("copy", 3, "fast", "slow")]


def test_a_flush_waits_for_a_save_that_nothing_marks_as_ended(run):
    run.policy(source={"settle": "1h"}, fast=None)
    save_weights(run.source / "step-1/first-of-many.safetensors")
    assert run("sync", "--stage=flush")["actions"] == []
    run.policy(fast=None)
    assert [action["step"] for action in run("sync", "--stage=flush")["actions"]] == [1]
