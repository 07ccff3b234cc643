"""Many workers for one checkpoint: --share, as the pods of an Indexed Job use it."""

import os
import shutil
import threading

import pytest
from safetensors.numpy import load_file

from milepost.archive import shares, transfer
from milepost.archive.read.extraction import finish_tree
from milepost.archive.shares import Share
from milepost.archive.transfer import Transfer
from milepost.cli.options import open_catalog
from milepost.errors import Unavailable
from milepost.inventory.scanner import InventoryScanner
from milepost.policy.loading import load_policy
from milepost.policy.resolver import resolve
from milepost.restore import in_shares
from milepost.sync.executor import Sync, SyncScope
from support.files import flip_bit, packs, save_weights, snapshot
from support.policies import place_of


@pytest.fixture
def checkpoint(run, monkeypatch):
    """One file dominates it."""
    monkeypatch.setattr("milepost.archive.chunking.PACK_BYTES", 4 << 20)
    run.policy(fast=None)
    path = run.source / "step-1"
    save_weights(path / "large.safetensors", 9_000_000).chmod(0o400)
    save_weights(path / "sub/small.safetensors", 1000)
    (path / "empty").touch()
    (path / "link").symlink_to("empty")
    return path


def share(run, number, of=3, *options):
    return run("sync", f"--share={number}/{of}", "--threads=1", *options)["actions"]


def part_sizes(store):
    [copy] = open_catalog(str(store)).scan().copies.values()
    return [part.pack_bytes for part in copy.manifest.parts]


def test_shares_archive_copy_verify_and_restore_a_checkpoint(run, cli, checkpoint, store, tmp_path):
    run.policy(fast=None, far=place_of(store))
    for number in (2, 0):
        assert [action["finished"] for action in share(run, number, 3, "--stage=compress")] == [False]
        assert run.steps("fast") == []
    assert [action["finished"] for action in share(run, 1, 3, "--stage=compress")] == [True]
    sizes = part_sizes(run.root / "fast")
    assert len(sizes) == 3 and max(sizes) - min(sizes) <= 4 << 20

    assert [share(run, number, 2)[0]["finished"] for number in range(2)] == [False, True]
    assert cli("list", store)[0]["verified"] and run("plan")["actions"] == []
    assert len(part_sizes(store)) == 4, "the middle part is cut in two"
    cli("restore", store, tmp_path / "weights", "--tensors=*", "--include=large*")
    assert load_file(tmp_path / "weights/step-1/model.safetensors")["weight"].shape == (9_000_000,)

    for number, origin in enumerate((store, run.root / "fast", store)):
        assert not (tmp_path / "back/step-1").exists()
        assert cli("restore", origin, tmp_path / "back", f"--share={number}/3", "--crew=a")["finished"] == (number == 2)
    assert snapshot(tmp_path / "back/step-1") == snapshot(checkpoint)
    assert not list(tmp_path.glob(".back*")) and not list((run.root / "fast").glob("shares/*"))


def test_shares_that_end_together_commit_once(run, cli, checkpoint, monkeypatch):
    meeting, commit, outcomes = threading.Barrier(3), shares.Task.commit, []
    monkeypatch.setattr(shares.Task, "commit", lambda *a: (meeting.wait(60), commit(*a))[1])

    def work(number):
        scanner = InventoryScanner(resolve(load_policy(run.file), run.root, {}, {}))
        outcomes.append(Sync(scanner, Transfer("cpu", 1), SyncScope(["compress"], share=shares.Share(number, 3))).run())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    assert [outcome.errors for outcome in outcomes] == [[]] * 3
    assert cli("verify", run.root / "fast")[0]["ok"] and len(list(run.root.glob("fast/data/*/*"))) == 3


def test_only_the_share_that_failed_is_done_again(run, checkpoint, monkeypatch):
    written, write_part = [], transfer.write_part

    def fail_once(*arguments, **options):
        part = write_part(*arguments, **options)
        written.append(next(one.number for one in arguments if isinstance(one, Share)))
        if written == [0, 1]:
            raise Unavailable("the node is lost")
        return part

    monkeypatch.setattr(transfer, "write_part", fail_once)
    share(run, 0)
    run.attempt("sync", "--share=1/3").fails_with("the node is lost")
    share(run, 2)
    assert run.steps("fast") == []
    for number in range(3):
        share(run, number)
    assert written == [0, 1, 2, 1] and run.steps("fast") == [1] and len(list(run.root.glob("fast/data/*/*"))) == 3


def test_shares_of_files_that_were_rewritten_under_their_old_times_are_not_mixed(run, checkpoint, tmp_path):
    share(run, 0, 2)
    flip_bit(checkpoint / "sub/small.safetensors", keep_times=True)
    assert not share(run, 1, 2)[0]["finished"]
    assert share(run, 0, 2)[0]["finished"]
    run("restore", tmp_path / "back")
    assert snapshot(tmp_path / "back/step-1") == snapshot(checkpoint)


def test_a_share_whose_data_is_gone_commits_nothing(run, checkpoint):
    share(run, 0, 2)
    packs(run.root / "fast")[0].unlink()
    run.attempt("sync", "--share=1/2").fails_with("will be done again")
    assert run.steps("fast") == []
    assert [share(run, number, 2)[0]["finished"] for number in range(2)] == [False, True]


def test_shares_verify_and_repair_a_copy(run, cli, checkpoint):
    cli("archive", checkpoint, run.root / "fast")
    assert [share(run, number, 2)[0]["finished"] for number in range(2)] == [False, True]
    assert cli("list", run.root / "fast")[0]["verified"]
    shutil.rmtree(run.root / "fast/receipts")
    flip_bit(max(packs(run.root / "fast"), key=lambda path: int(path.stem)))
    assert not share(run, 0, 2)[0]["finished"]
    assert run.attempt("sync", "--share=1/2").code == 1 and cli("list", run.root / "fast")[0]["damaged"]
    assert share(run, 0, 2)[0]["finished"] and cli("verify", run.root / "fast")[0]["ok"]


def test_only_limits_the_transfers_and_the_first_share_prunes(run):
    run.policy(fast=None)
    run.save(1, 2)
    run.sync()
    run.policy(fast={"last": 2}, keep={"last": 2})
    run.save(3, 4)
    [third] = (action["id"] for action in run("plan")["actions"] if action["step"] == 3)
    done = [[(a["action"], a["step"]) for a in share(run, number, 2, f"--only={third}")] for number in (1, 0)]
    assert done[0] == [("archive", 3)] and ("prune", 1) in done[1] and run.steps("fast") == [2, 3]
    run.attempt("sync", "--only=abc").fails_with("whole id", code=2)
    assert [run.attempt("sync", f"--share={text}").code for text in ("2/2", "1", "-1/2")] == [2] * 3


def test_a_shared_restore_keeps_to_the_checkpoint_that_was_the_latest_when_it_began(run, tmp_path):
    run.policy(fast=None)
    original = snapshot(run.save(1, count=100_000))
    run.sync()
    run("restore", tmp_path / "back", "--share=0/2", "--crew=a")
    run.save(2)
    run.sync()
    assert run("restore", tmp_path / "back", "--share=0/2", "--crew=b")["step"] == 2
    assert run("restore", tmp_path / "back", "--share=1/2", "--crew=a")["step"] == 1
    assert snapshot(tmp_path / "back/step-1.safetensors") == original and len(os.listdir(tmp_path / "back")) == 1
    run.attempt("restore", tmp_path / "back", "--share=0/2").fails_with("needs --crew", code=2)


def test_a_restore_that_is_stopped_as_it_finishes_goes_on(run, checkpoint, tmp_path, monkeypatch):
    def interrupted(*arguments):
        finish_tree(*arguments)
        raise KeyboardInterrupt

    run.sync()
    run("restore", tmp_path / "back", "--share=0/2", "--crew=a")
    with monkeypatch.context() as patch:
        patch.setattr("milepost.archive.read.extraction.finish_tree", interrupted)
        run.attempt("restore", tmp_path / "back", "--share=1/2", "--crew=a").fails_with("interrupted")
    assert run("restore", tmp_path / "back", "--share=1/2", "--crew=a")["finished"]
    assert snapshot(tmp_path / "back/step-1") == snapshot(checkpoint)


def test_a_restore_whose_staged_files_were_removed_between_two_shares_begins_again(run, checkpoint, tmp_path):
    run.sync()
    run("restore", tmp_path / "back", "--share=0/2", "--crew=a")
    [staged] = tmp_path.glob(".back.milepost/crews/*/files/large.safetensors")
    staged.unlink()
    run.attempt("restore", tmp_path / "back", "--share=1/2", "--crew=a").fails_with("will be done again")
    assert [run("restore", tmp_path / "back", f"--share={n}/2", "--crew=a")["finished"] for n in (0, 1)] == [
        False,
        True,
    ]
    assert snapshot(tmp_path / "back/step-1") == snapshot(checkpoint)


def test_there_may_be_more_shares_than_there_is_to_share(run, cli, tmp_path):
    run.policy(fast=None, far=None)
    original = snapshot(run.save(1))
    for stage in ("compress", "tier"):
        assert [share(run, n, 4, f"--stage={stage}")[0]["finished"] for n in range(4)] == [False] * 3 + [True]
    for number in range(4):
        cli("restore", run.root / "far", tmp_path / "back", f"--share={number}/4", "--crew=a")
    assert snapshot(tmp_path / "back/step-1.safetensors") == original


def test_a_full_disk_and_an_abandoned_restore_leave_nothing(run, checkpoint, small_disk, monkeypatch):
    run.sync()
    disk = small_disk("small", "24m")
    run("restore", disk / "back", "--share=0/2", "--crew=a")
    run.attempt("restore", disk / "back", "--share=1/2", "--crew=a").fails_with("No space left")
    assert os.listdir(disk) == ["back"] and os.listdir(disk / "back") == []
    run("restore", disk / "back", "--share=0/2", "--crew=a")
    monkeypatch.setattr(in_shares, "ABANDONED_SECONDS", -1)
    assert not run("restore", disk / "back", "--share=0/2", "--crew=b")["finished"]
    assert len(list(disk.glob(".back.milepost/crews/*/files"))) == 1
