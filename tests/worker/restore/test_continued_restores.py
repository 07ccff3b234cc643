"""A restore that fails near its end keeps what it has staged, and what goes on from there checks it."""

import errno
import shutil

import pytest

from milepost.archive.read import target
from milepost.stores.base import Unreadable
from milepost.stores.directory import DirectoryStore
from support.files import flip_bit, packs, save_weights, snapshot, transfer_in_python

FILES = 4


class Reads:
    """The numbers of the checkpoint's packs as they are read. Those of the tiers in `failing` fail at the last one."""

    def __init__(self, run, monkeypatch):
        self.numbers, self.failing, reading = [], set(), DirectoryStore.reading
        self.last, id_ = 0, run.id_of("fast", 1)

        def counted(store, key, offset, length):
            if id_ in key:
                number = int(key.rpartition("/")[2].removesuffix(".pack"))
                if number == self.last and store.root.name in self.failing:
                    raise Unreadable("the server is gone")
                self.numbers.append(number)
            return reading(store, key, offset, length)

        monkeypatch.setattr(DirectoryStore, "reading", counted)

    def since(self):
        numbers, self.numbers = sorted(self.numbers), []
        return numbers


@pytest.fixture
def original(run, monkeypatch):
    """A lost checkpoint with a pack for each file. One lane restores pack 0 last."""
    monkeypatch.setattr("milepost.archive.chunking.PACK_BYTES", 1)
    monkeypatch.setattr("milepost.archive.transfer.default_threads", lambda: 1)
    run.policy(fast=None, slow=None)
    for number in range(FILES):
        save_weights(run.source / f"step-1/{number}.safetensors", seed=number)
    (run.source / "config.json").write_text("{}")
    run("sync")
    found = snapshot(run.source / "step-1")
    shutil.rmtree(run.source)
    return found


@pytest.fixture
def reads(run, original, monkeypatch):
    return Reads(run, monkeypatch)


@pytest.mark.parametrize("command", ["resume", "restore"])
def test_the_next_try_fetches_only_what_is_missing_or_wrong(run, original, reads, command):
    arguments = [command, *[run.source] * (command == "restore")]
    reads.failing = {"fast", "slow"}
    for _ in range(2):
        run.attempt(*arguments).fails_with("the server is gone", "goes on from" * (command == "restore"))
        (run.source / "config.json").unlink(missing_ok=True)  # so that a resume stages that first
    assert reads.since() == [1, 2, 3] and not (run.source / "step-1").exists()
    flip_bit(next(run.root.glob(".run.milepost/staging/*/2.safetensors")), keep_times=True)
    reads.failing = set()
    run(*arguments)
    assert reads.since() == [0, 2] and snapshot(run.source / "step-1") == original
    assert not list(run.root.glob(".run.milepost/staging/*"))


def test_a_restore_of_some_files_goes_on_too_unless_others_are_asked_for(run, original, reads):
    reads.failing, reads.last = {"fast", "slow"}, 1
    for files in ("[12].*", "[123].*"):
        run.attempt("restore", run.source, "--include", files).fails_with("the server is gone")
    assert reads.since() == [2, 2, 3] and len(list(run.root.glob(".run.milepost/staging/*"))) == 1
    reads.failing = set()
    run("restore", run.source, "--include", "[123].*")
    restored = snapshot(run.source / "step-1")
    assert reads.since() == [1] and len(restored) == len(original) - 1 and restored.items() <= original.items()
    assert not (run.root / ".run.milepost/staging").exists()


def test_damage_in_every_copy_costs_only_that_pack_once_one_is_repaired(run, original, reads):
    damaged = [packs(run.root / tier, run.id_of(tier, 1))[0] for tier in ("fast", "slow")]
    for pack in damaged:
        flip_bit(pack)
    run.attempt("restore", run.source).fails_with("is damaged")
    flip_bit(damaged[0])
    reads.since()
    run("restore", run.source)
    assert reads.since() == [0] and snapshot(run.source / "step-1") == original


def test_a_write_error_keeps_what_is_staged_unless_it_comes_again(run, original, reads, monkeypatch):
    def write_at(descriptor, data, offset, real=target.write_at):
        if reads.numbers[-1] == 0:
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor, data, offset)

    transfer_in_python(monkeypatch)
    monkeypatch.setattr(target, "write_at", write_at)
    for fetched, is_kept in (([0, 1, 2, 3], True), ([0], False)):
        run.attempt("restore", run.source).fails_with("Input/output error")
        assert (reads.since(), any(run.root.glob(".run.milepost/staging/*"))) == (fetched, is_kept)


def test_a_share_goes_on_in_the_next_tier_and_damage_undoes_no_other_share(run, original, reads):
    def share(number):
        return run.attempt("restore", run.source, f"--share={number}/2", "--crew=a")

    assert share(1).code == 0
    reads.since()
    damaged = [packs(run.root / tier, run.id_of(tier, 1))[0] for tier in ("fast", "slow")]
    for pack in damaged:
        flip_bit(pack)
    share(0).fails_with("is damaged")
    assert reads.since() == [0, 0, 1]
    flip_bit(damaged[0])
    assert share(0).code == 0 and reads.since() == [0] and snapshot(run.source / "step-1") == original
