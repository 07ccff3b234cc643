"""Rot is found on schedule and repaired, and no deletion goes unexplained. MILEPOST_LONG=1 tries every byte."""

import json
import os
import random
import shutil
import time
from contextlib import contextmanager

import pytest

from milepost.archive import copier
from milepost.cli.options import open_catalog
from milepost.errors import Corrupt, Unavailable
from milepost.format.checkpoint import new_token
from milepost.sync.executor import Sync
from support.files import flip_bit, packs, snapshot
from support.policies import Run

HOURLY = {"verify": {"every": "1h"}}
KINDS = {
    "pack": "data/*/*/0.pack",
    "index": "data/*/*/index",
    "manifest": "manifests/*",
    "marker": "milepost-store.json",
    "receipt": "receipts/*",
    "pin": "pins/*",
    "lease": "leases/*",
    "known": "known/*",
    "rollback": "rollbacks/*",
    "annotation": "annotations/*",
    "scrub": "scrub.json",
    "claim": "sources/*",
    "used store": "stores/*",
}


@contextmanager
def hours_later(hours):
    """Only for Milepost: what it writes meanwhile is dated by the real clock, and so looks as old."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 3600 * hours)
        yield


def done(result):
    return [(action["action"], action["step"], action["tier"], action["fromTier"]) for action in result["actions"]]


@pytest.fixture(scope="module")
def of_every_kind(cli, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("kinds"), cli)
    run.policy(fast={"path": "fast", **HOURLY}, slow=None)
    run.save(1, count=300)
    run("sync")
    run("rollback", "--step=1")
    cli("pin", store := run.root / "fast")
    cli("annotate", store, "--metric=loss=1")
    run("sync")
    run.path(1).rename(run.root / "original")
    catalog = open_catalog(str(store))
    with catalog.reading(next(iter(catalog.scan().copies.values())).manifest):
        lease = (path := next(store.glob("leases/*"))).read_bytes()
    path.write_bytes(lease)  # as a reader that was killed leaves it
    assert {path for path in store.rglob("*") if path.is_file()} == {
        p for glob in KINDS.values() for p in store.glob(glob)
    }
    return run.root


@pytest.fixture
def fast(run, of_every_kind):
    """A tier with an object of every kind. Another has the same checkpoint, and the source has lost it."""
    shutil.copytree(of_every_kind, run.root, dirs_exist_ok=True)
    return run.root / "fast"


def test_any_flipped_bit_in_any_object_is_found(cli, fast):
    sound = {path: path.read_bytes() for path in fast.rglob("*") if path.is_file()}
    for kind, glob in KINDS.items():
        path = next(fast.glob(glob))
        offsets, chance = range(len(sound[path])), random.Random(kind)
        for offset in offsets if os.environ.get("MILEPOST_LONG") else (0, *chance.sample(offsets, 3), -1):
            data = bytearray(sound[path])
            data[offset] ^= 1 << chance.randrange(8)
            path.write_bytes(data)
            result = cli.attempt("verify", fast, "--threads=1")
            assert result.code == 1 and str(fast) in result.err, (kind, offset, result)
            for receipt in fast.glob("receipts/*.damaged.json"):
                receipt.unlink()
            for one, content in sound.items():
                one.write_bytes(content)
        assert cli.attempt("verify", fast).code == 0, kind
    print(f"{sum(map(len, sound.values()))} bytes")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "marker"])
def test_rot_in_any_object_is_repaired_by_the_next_scheduled_sync(cli, run, fast, kind):
    flip_bit(next(fast.glob(KINDS[kind])), keep_times=True)
    with hours_later(2):
        result = run("sync")
    assert "is damaged" in (result["actions"][0]["reason"] if kind == "manifest" else result["warnings"][0])
    assert (("copy", 1, "fast", "slow") in done(result)) == (kind in ("pack", "index", "manifest"))
    assert cli.attempt("verify", fast).code == 0
    [archive] = cli("list", fast)
    assert archive["pinned"] and archive["metrics"] == {"loss": 1} and len([*fast.glob("rollbacks/*")]) == 1
    assert snapshot(run.root / cli("restore", fast, run.root / "out")["path"]) == snapshot(run.root / "original")


def test_a_damaged_marker_stops_its_tier_until_adopt(cli, run, fast):
    flip_bit(fast / "milepost-store.json")
    run.attempt("sync").fails_with("tier fast: ", "`milepost adopt`")
    cli("adopt", fast)
    assert run("sync")["errors"] == []


def test_a_rollback_that_is_damaged_in_every_tier_stops_them(run, fast):
    for path in run.root.glob("*/rollbacks/*"):
        flip_bit(path)
    errors = run.attempt("sync", "--json").json["errors"]
    assert {error["message"].partition(":")[0] for error in errors} >= {"tier fast", "tier slow"}


def test_a_restore_that_meets_rot_uses_the_next_tier_and_tells_the_operator(run, fast, monkeypatch):
    monkeypatch.setenv("MILEPOST_RESULT_FILE", str(run.root / "result"))
    flip_bit(packs(fast)[0], keep_times=True)
    assert run("restore", run.root / "out")["tier"] == "slow"
    assert json.loads((run.root / "result").read_text())["damaged"] == 1
    assert done(run.sync()) == [("copy", 1, "fast", "slow")]


def test_only_what_is_due_is_checked_and_each_check_leaves_a_receipt(run):
    run.policy(fast={"path": "fast", **HOURLY}, slow=None)
    run.save(1, 2)
    run("sync")
    scrubbed = (scrub := run.root / "fast/scrub.json").read_bytes()
    for receipt in run.root.glob(f"*/receipts/{run.id_of('fast', 1)}.*"):
        os.utime(receipt, (0, time.time() - 3700))
    assert done(run.sync()) == [("verify", 1, "fast", None)] and scrub.read_bytes() == scrubbed
    with hours_later(2):
        assert done(run("sync")) == [("verify", 2, "fast", None), ("verify", 1, "fast", None)]
    assert scrub.read_bytes() != scrubbed and not (run.root / "slow/scrub.json").exists()


def test_a_copy_in_a_bucket_is_repaired_and_the_operator_is_told(cli, run, bucket, monkeypatch):
    run.policy(fast=None, durable={"s3": {"bucket": bucket}, **HOURLY})
    run.save(1)
    run("sync")
    store = open_catalog(f"s3://{bucket}").store
    [key] = [found.key for found in store.list("data") if found.key.endswith(".pack")]
    store.put(key, store.get(key)[::-1])
    monkeypatch.setenv("MILEPOST_RESULT_FILE", str(run.root / "result"))
    with hours_later(2):
        assert ("copy", 1, "durable", "fast") in done(run("sync"))
    assert json.loads((run.root / "result").read_text())["damaged"] == 1
    assert cli("verify", store.url)[0]["ok"] and key not in [found.key for found in store.list("data")]


def test_a_copy_that_stays_only_for_its_pin_is_checked_and_repaired_too(cli, run):
    run.policy(keep={"last": 1}, fast={"path": "fast", "keep": {"last": 1}, **HOURLY}, slow=None)
    run.save(1)
    run("sync")
    cli("pin", run.root / "fast")
    run.save(2)
    run("sync")
    run.path(1).unlink()
    run.damage("fast", 1, keep_times=True)
    with hours_later(2):
        assert ("copy", 1, "fast", "slow") in done(run("sync"))
    assert [found["ok"] for found in cli("verify", run.root / "fast")] == [True, True]


def test_a_damaged_copy_that_cannot_be_repaired_is_checked_again_less_and_less_often(cli, run):
    run.policy(fast=None)
    run.save(1)
    run("sync")
    run.path(1).unlink()
    run.damage("fast", 1)
    assert cli.attempt("verify", run.root / "fast").code == 1 and done(run.sync()) == []

    def failed(minutes_ago, at_age):
        os.utime(next(run.root.glob("fast/receipts/*")), (0, time.time() - 60 * minutes_ago))
        os.utime(next(run.root.glob("fast/manifests/*")), (0, time.time() - 60 * (minutes_ago + at_age)))
        return bool(run("plan")["actions"])

    assert [failed(9, 0), failed(50, 60), failed(70, 60), failed(25 * 60, 9999), failed(11, 0)] == [0, 0, 1, 1, 1]
    assert any("reported before" in warning for warning in run.sync()["warnings"])
    run.damage("fast", 1)  # The same bit, so it is right again.
    assert failed(11, 0) and done(run.sync()) == [("verify", 1, "fast", None)]
    assert [(found["verified"], found["damaged"]) for found in cli("list", run.root / "fast")] == [(True, False)]


@pytest.mark.parametrize("fault", ["rot", "unreadable", "rot in a write"])
def test_a_fault_of_a_copys_target_is_not_held_against_its_origin(cli, run, monkeypatch, fault):
    run.policy(fast=None, slow=None)
    run.save(1)
    run("sync")
    run.path(1).unlink()
    run.damage("slow", 1)
    cli.attempt("verify", run.root / "slow")
    [manifest], run_lanes = run.root.glob("slow/manifests/*"), copier.run_lanes

    def meanwhile(*arguments, **options):
        run_lanes(*arguments, **options)
        if fault == "rot":
            flip_bit(manifest)
        elif fault == "unreadable":
            manifest.unlink()
            manifest.symlink_to(manifest.name)
        else:
            raise Corrupt("something in the target")

    monkeypatch.setattr(copier, "run_lanes", meanwhile)
    errors = [error["message"] for error in run.attempt("sync", "--json").json["errors"]]
    assert cli("list", run.root / "fast")[0]["verified"]
    if fault == "rot":
        assert errors == [] and cli("verify", run.root / "slow")[0]["ok"]
    elif fault == "unreadable":
        assert errors and all(error.startswith("tier slow: ") for error in errors)


def test_a_repair_passes_over_a_copy_that_has_rotted_too(cli, run):
    run.policy(first={"path": "first", **HOURLY}, second=None, third=None)
    run.save(1)
    run("sync")
    run.path(1).unlink()
    for tier in ("first", "second"):
        flip_bit(packs(run.root / tier)[0], keep_times=True)
    with hours_later(2):
        result = run("sync")
    assert sorted(action[2] for action in done(result) if action[0] == "copy") == ["first", "second"]
    assert [cli("verify", run.root / tier)[0]["ok"] for tier in ("first", "second")] == [True, True]


def test_rot_that_cannot_be_repaired_keeps_the_checkpoint_before_it(run):
    run.policy(fast={"path": "fast", **HOURLY})
    run.save(1, 2)
    run("sync")
    shutil.rmtree(run.source)
    run.source.mkdir()
    run.damage("fast", 2, keep_times=True)
    run.policy(fast={"path": "fast", "keep": {"last": 1}, **HOURLY})
    with hours_later(2):
        run.attempt("sync", "--stage=tier").fails_with("step-2.safetensors", "is damaged")
    assert run.steps("fast") == [1, 2]


def test_a_check_that_is_due_but_is_another_workers_comes_before_the_deletion_that_relies_on_it(run):
    run.policy(fast={"path": "fast", **HOURLY})
    run.save(1, 2)
    run("sync")
    run.policy(keep={"last": 1}, fast={"path": "fast", **HOURLY})
    with hours_later(2):
        assert done(run("sync", "--only", run.id_of("fast", 2))) == [("verify", 2, "fast", None)]
        assert done(run("sync"))[-1] == ("deleteRaw", 1, None, None)


def test_a_process_that_lives_on_reads_its_records_again(cli, run, fast, monkeypatch):
    [rollback] = fast.glob("rollbacks/*")
    sound, passes, real = rollback.read_bytes(), [], Sync.run

    def run_and_rot(sync):
        if len(passes) == 2:
            raise KeyboardInterrupt
        with hours_later(2 * len(passes)):
            passes.append(real(sync))
        if len(passes) == 1:
            flip_bit(rollback, keep_times=True)
        return passes[-1]

    monkeypatch.setattr(Sync, "run", run_and_rot)
    monkeypatch.setattr("milepost.cli.commands.plan_sync.WATCH_INTERVAL_SECONDS", 0)
    assert "it has been repaired" in run.attempt("sync", "--watch").err and rollback.read_bytes() == sound


@pytest.mark.parametrize("as_json", [False, True])
def test_every_deletion_is_logged_with_its_reason(cli, run, as_json):
    run.policy(fast={"path": "fast", **HOURLY}, slow=None)
    run.save(1, 2, 3)
    run("sync")
    fast, ids = run.root / "fast", {step: run.id_of("fast", step) for step in (1, 2, 3)}
    flip_bit(packs(fast, ids[3])[0], keep_times=True)
    flip_bit(next(fast.glob(f"receipts/{ids[2]}.*")))
    (garbage := fast / "data" / new_token() / new_token() / "0.pack").parent.mkdir(parents=True)
    garbage.write_bytes(b"of a worker that was killed")
    os.utime(garbage, (0, 0))
    run.policy(keep={"last": 2}, fast={"path": "fast", "keep": {"last": 2}, **HOURLY}, slow=None)
    before = {path for path in run.root.rglob("*") if path.is_file()}
    with hours_later(2):
        result = run.attempt("sync", *["--json"] * as_json)
    lines = result.out.splitlines()
    if as_json:
        verbs = {"prune": "prune {name} from {tier}: {reason}", "deleteRaw": "delete {name} from the source: {reason}"}
        lines = [verbs.get(a["action"], "").format(**a) for a in result.json["actions"]] + result.json["deletions"]
    gone = [path for path in before if not path.exists()]
    assert result.code == 0 and len(gone) == 9  # a raw checkpoint, the garbage, and copies of four and of three objects
    for path in gone:
        if path == run.path(1):
            expected = "delete step-1.safetensors from the source: no rule keeps it here"
        elif ids[1] in str(path):
            expected = "prune step-1.safetensors from fast: no rule keeps it here; it is verified in slow"
        elif ids[3] in str(path):
            expected = f"delete the old copy of step-3.safetensors from {fast}: it was damaged"
        else:
            expected = f"delete {path.relative_to(fast)} from {fast}: no archive needs it"
        assert any(line.startswith(expected) for line in lines), (path, lines)
    assert any(line.startswith(f"delete receipts/{ids[2]}") and line.endswith("it is damaged") for line in lines)


@pytest.mark.parametrize("cause", [KeyboardInterrupt, Unavailable])
def test_a_sync_that_is_cut_short_still_names_what_it_deleted(run, monkeypatch, cause):
    run.policy(fast=None)
    run.save(1, 2)
    run("sync")
    run.policy(fast={"last": 1})

    run.save(3)

    def fail_to_start(*_):
        raise cause

    monkeypatch.setattr("milepost.archive.transfer.open_backend", fail_to_start)
    result = run.attempt("sync", "--json")
    assert result.code == 1 and run.steps("fast") == [2]
    assert "step-1.safetensors" in result.out and "no rule keeps it here" in result.out
