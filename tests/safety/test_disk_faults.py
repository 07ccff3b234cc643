"""Directory tiers on volumes that are full, read-only or failing. With MILEPOST_LONG=1, every call fails in turn."""

import errno
import itertools
import json
import os
import random
import shutil
from contextlib import contextmanager

import pytest

from milepost.stores import directory, files
from milepost.sync import executor
from support.disks import mounted_disk, remount
from support.failing_paths import failing_paths
from support.files import flip_bit, packs, save_weights, snapshot, transfer_in_python


@pytest.fixture
def disk(tmp_path):
    with mounted_disk(tmp_path / "disk") as disk:
        yield disk


def test_a_read_only_tier_gives_checkpoints_back_and_holds_up_no_other(cli, run, small_disk):
    fast = small_disk("fast", "4m")
    run.policy(keep={"last": 1}, fast={"last": 1}, slow=None)
    original = snapshot(run.save(1))
    run("sync")
    remount(fast, "ro")
    assert run("sync")["actions"] == [] and cli("verify", fast)[0]["ok"]
    run.path(1).unlink()
    assert run("resume")["tier"] == "fast" and snapshot(run.path(1)) == original
    run.save(2)
    run.attempt("sync").fails_with("tier fast: ", "Read-only file system")
    assert (run.steps("fast"), run.steps("slow"), run.raw_steps()[-1]) == ([1], [1, 2], 2)
    remount(fast, "rw")
    run.sync()
    assert (run.steps("fast"), run.raw_steps()) == ([2], [2])


def test_damage_that_a_read_only_tier_cannot_record_justifies_no_deletion(run, small_disk):
    fast = small_disk("fast", "4m")
    run.policy(fast=None)
    run.save(1, 2)
    run("sync")
    flip_bit(pack := packs(fast, run.id_of("fast", 1))[0])
    os.utime(pack, (4e9, 4e9))
    remount(fast, "ro")
    run.policy(keep={"last": 1}, fast=None)
    run.attempt("sync").fails_with("tier fast: ", "is damaged")
    assert run.raw_steps() == [1, 2]


def test_a_damaged_copy_is_counted_once_however_many_turns_come_upon_it(run, small_disk, monkeypatch):
    fast = small_disk("fast", "4m")
    run.policy(source={"runs": "*"}, fast=None)
    for step in (1, 2, 3):
        save_weights(run.source / f"a/step-{step}.safetensors", seed=step)
    run("sync")
    flip_bit(packs(fast / "a", run.id_of("fast/a", 3))[0])
    (run.source / "a/step-3.safetensors").unlink()
    remount(fast, "ro")
    run.policy(source={"runs": "*"}, fast=None, slow=None)
    monkeypatch.setattr(executor, "PLAN_LIFETIME_SECONDS", 0)
    monkeypatch.setenv("MILEPOST_RESULT_FILE", str(result := run.root / "result"))
    assert "is damaged" in run.attempt("sync").err
    assert json.loads(result.read_text())["damaged"] == 1 and run.steps("slow/a") == [1, 2]


def test_a_tier_with_no_byte_free_is_pruned_and_then_written(run, small_disk):
    fast = small_disk("fast", "2m")
    run.policy(fast=None)
    run.save(1, 2, 3)
    run("sync")
    with pytest.raises(OSError, match="No space"):
        (fast / "ballast").write_bytes(bytes(3 << 20))
    run.save(4)
    run.attempt("sync").fails_with("No space left on device")
    run.policy(fast={"last": 1})
    run.sync()
    assert run.steps("fast") == [4]


def test_a_disk_that_is_cut_off_is_unavailable_and_has_lost_nothing_that_was_committed(cli, run, disk):
    run.policy(fast={"path": "disk/store"})
    run.save(1)
    run("sync")
    cli("archive", run.save(2), disk.path / "store")
    (disk.path / "never synced").write_text("shows that the cut loses such files")
    disk.cut_off()
    run.policy(keep={"last": 1}, fast={"path": "disk/store"})
    run.save(3)
    run.attempt("sync").fails_with("tier fast: ", "Input/output error")
    assert run.raw_steps() == [1, 2, 3]
    disk.mount_again()
    assert not (disk.path / "never synced").exists()
    assert [(found["step"], found["ok"]) for found in cli("verify", disk.path / "store")] == [(1, True), (2, True)]


def test_a_run_whose_records_cannot_be_listed_is_not_taken_for_a_new_one(run):
    run.policy(fast=None)
    run.save(1)
    run("sync")
    run.path(1).unlink()
    (run.root / "fast").rename(run.root / "unmounted")
    with failing_paths(lambda path: path.name == "known", by=["listdir"]):
        for command in ("resume", "sync"):
            run.attempt(command).fails_with("known: Input/output error")
    assert not (run.root / "fast").exists()


def test_whichever_listing_fails_resume_gives_the_latest_checkpoint_or_an_error(run):
    run.policy(keep={"last": 1}, fast=None)
    run.save(1, 2)
    run("sync")
    original = snapshot(run.path(2))

    def resume_failing_at(position):
        run.path(2).unlink()
        calls = itertools.count()
        with failing_paths(lambda _: next(calls) == position):
            result = run.attempt("resume")
        if result.code:
            result.fails_with("Input/output error")
            run("resume")
        assert snapshot(run.path(2)) == original, position
        return next(calls)

    positions = range(resume_failing_at(None))
    assert len(positions) > 10
    for position in positions:
        resume_failing_at(position)


def test_a_file_that_cannot_be_looked_at_is_not_restored_over(cli, run):
    cli("archive", run.save(1), run.root / "fast")
    (other := run.path(1)).write_text("someone else's")
    with failing_paths(lambda path: path == other, by=["lstat"]):
        cli.attempt("restore", run.root / "fast", run.source).fails_with("Input/output error")
    assert other.read_text() == "someone else's"


class FailingOs:
    """Stands for `os` in the directory store. `fails` is given each call's name and arguments."""

    _CALLS = ("open", "preadv", "pwritev", "fsync", "link", "scandir", "fstat")

    def __init__(self, number, fails):
        self._number, self._fails = number, fails

    def __getattr__(self, name):
        def call(*arguments):
            if self._fails(name, *arguments):
                raise OSError(self._number, os.strerror(self._number))
            return getattr(os, name)(*arguments)

        return call if name in self._CALLS else getattr(os, name)


@contextmanager
def failing(number, fails):
    with pytest.MonkeyPatch.context() as patch:
        transfer_in_python(patch)
        for module in (directory, files):
            patch.setattr(module, "os", FailingOs(number, fails))
        yield


def test_a_bad_sector_is_reported_and_the_next_tier_is_filled_from_the_source(cli, run):
    run.policy(fast=None)
    run.save(1)
    run("sync")
    [pack] = packs(run.root / "fast")
    run.policy(fast=None, slow=None)
    with failing(errno.EIO, lambda name, file, *_: name == "preadv" and os.path.samefile(file, pack)):
        run.attempt("sync").fails_with("tier fast: ", "Input/output error")
    # It is not marked as damaged: NFS says EIO for a time-out too, and resume would then go back a checkpoint.
    assert [[found["verified"] for found in cli("list", run.root / tier)] for tier in ("fast", "slow")] == [[True]] * 2
    cli("delete", run.root / "fast", "--step=1")
    assert [action["fromTier"] for action in run.sync()["actions"]] == ["slow"] and not pack.exists()


def test_a_pointer_that_cannot_be_read_does_not_leave_its_checkpoint_to_be_deleted(run):
    run.policy(keep={"last": 1}, fast=None)
    run.save(1, 2)
    (pointer := run.source / "latest").write_text(run.path(1).name)
    with failing(errno.EIO, lambda name, path, *_: name == "open" and path == pointer):
        run.attempt("sync").fails_with("latest: Input/output error")
    run("sync")
    assert run.raw_steps() == [1, 2]


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC], ids=errno.errorcode.get)
def test_whichever_call_fails_nothing_is_lost_and_the_next_sync_finishes(cli, run, number):
    def sync_failing_at(position):
        for path in run.root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        run.policy(keep={"last": 1}, fast={"last": 1}, slow=None)
        cli("archive", run.save(1, count=100), run.root / "fast")
        run.save(2, count=100)
        originals, calls = {step: snapshot(run.path(step)) for step in (1, 2)}, itertools.count()
        with failing(number, lambda *_: next(calls) == position):
            result = run.attempt("sync", "--json").json
        assert {error["reason"] for error in result["errors"]} <= {"Unavailable"}, position
        assert run("sync")["warnings"] == [], position
        assert (run.raw_steps(), run.steps("fast")) == ([2], [2]), position
        for step, original in originals.items():
            cli("restore", run.root / "slow", run.root / "out", "--step", step)
            assert snapshot(run.root / "out" / run.path(step).name) == original, position
        return next(calls)

    positions = range(sync_failing_at(None))
    assert len(positions) > 100
    for position in positions if os.environ.get("MILEPOST_LONG") else random.Random(number).sample(positions, 2):
        sync_failing_at(position)
    print(f"{len(positions)} calls")
