"""Tracks which pods of a job are alive. Each pod has one object in the first tier for each of its flags."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, get_args

from milepost.errors import MilepostError
from milepost.format.keys import GANG
from milepost.format.records import Record, read_record
from milepost.stores.base import Store, StoredObject
from milepost.workspace import heartbeats

_SILENT_SECONDS = 45  # A pod that has not renewed its registration for this long counts as lost.
_CLOCK_SECONDS = 1.5  # GCS and Cloudflare R2 allow one write a second to a key.
_MEMBERS = f"{GANG}/seats"
_CLOCKS = f"{_MEMBERS}/clock."
_KEY = re.compile(rf"{_MEMBERS}/(\d+)\.([\w-]*)\.([\w-]*)\.(\w+)\.json")
Flag = Literal["here", "saved", "leaving", "idle", "recovering", "gone"]
"""`here` is the heartbeat. `saved`: the pod has had files of a save. `leaving`: it is being deleted.
`idle`: its trainer has ended, and it will open no more rounds. `gone`: it has deregistered.
`recovering`: it has gone, and a new pod that has its disk drains in its name.
"""
Mark = Literal["closed", "gathered", "abandoned"]
"""Of a generation. `closed`: no pod may join it. The others end the wait for its disks: all are back, or not."""


class MemberRecord(Record):
    """The contents of a flag's object. For `saved` and `gone`, it lists the saves that the pod has had files of."""

    pod: str = ""
    saves: list[str] = []


class Registration(NamedTuple):
    """One pod's membership of one generation. It is all in the keys, so that one listing shows every member."""

    generation: int
    rank: str
    pod_id: str

    def key(self, flag: str) -> str:
        return f"{_MEMBERS}/{self.generation}.{self.rank}.{self.pod_id}.{flag}.json"


class Members(NamedTuple):
    """The live pods with their flags, the pods that have left, and the marks of each generation."""

    live: dict[Registration, set[str]]
    gone: list[Registration]
    all: list[Registration]
    marks: dict[int, set[str]]
    doubtful: set[Registration]
    """Those of `live` whose heartbeat looks old, but has not been watched for long enough."""

    @property
    def closed(self) -> set[int]:
        return {generation for generation, marks in self.marks.items() if "closed" in marks}


class Membership:
    """Registers one pod, keeps its registration alive, and lists the others."""

    def __init__(self, store: Store, rank: str, pod_id: str, pod: str, heartbeat: float, watch: float = 0) -> None:
        """In a directory, a heartbeat that looks old is watched for `watch` seconds, since its clock may be behind."""
        self._watch, self._heartbeats = watch, heartbeats.Heartbeats()
        self.idle_heartbeat: float | None = None
        """A longer interval, which the sidecar sets while nobody can be waiting for this pod."""
        self._store, self.rank, self.pod_id, self._pod, self._heartbeat = store, rank, pod_id, pod, heartbeat
        self.mine: Registration | None = None
        self._flags: set[Flag] = set()
        self._lock, self._clock_is_due = threading.RLock(), float("-inf")

    def members(self) -> Members:
        if time.monotonic() >= self._clock_is_due:  # This object's mtime tells the time by the store's own clock.
            self._store.put(f"{_CLOCKS}{self.pod_id}.json", MemberRecord().sealed())
            self._clock_is_due = time.monotonic() + _CLOCK_SECONDS
        listing = self._store.list(_MEMBERS)
        oldest = _oldest_heartbeat(listing)
        flags: dict[Registration, set[str]] = {}
        doubtful = set()
        for found in listing:
            if match := _KEY.fullmatch(found.key):
                member = Registration(int(match[1]), match[2], match[3])
                flags.setdefault(member, set())
                if (is_alive := match[4] != "here" or self._is_alive(found, oldest)) is not False:
                    flags[member].add(match[4])
                if is_alive is None:
                    doubtful.add(member)
        return Members(
            {member: found for member, found in flags.items() if "here" in found and "gone" not in found},
            [member for member, found in flags.items() if "gone" in found],
            [*flags],
            {member.generation: found for member, found in flags.items() if not member.pod_id},
            doubtful,
        )

    def _is_alive(self, heartbeat: StoredObject, oldest: float) -> bool | None:
        is_fresh, now = heartbeat.modified > oldest, oldest + _SILENT_SECONDS
        if self._store.is_metered:  # A bucket dates every object by its own clock.
            return is_fresh
        is_alive = self._heartbeats.is_alive(heartbeat.key, heartbeat.modified, now, _SILENT_SECONDS, self._watch)
        return is_fresh or None if is_alive is None else is_alive

    def record_of(self, member: Registration, flag: str) -> MemberRecord:
        return read_record(MemberRecord, self._store.get(member.key(flag)), f"{self._store.url}/{member.key(flag)}")

    def name_of(self, member: Registration) -> str:
        with suppress(MilepostError):
            return self.record_of(member, "here").pod
        return "another pod"

    def register(self, generation: int) -> None:
        with self._lock:
            if self.mine and self.mine.generation != generation:
                self.deregister()
            self.mine = Registration(generation, self.rank, self.pod_id)
            self._put(self.mine, "here")

    def reregister(self, generation: int, *flags: Flag) -> tuple[Registration, list[str]]:
        """Registers a sidecar, in its pod's newest generation. Also returns the saves recorded before a restart."""
        matches = (_KEY.fullmatch(found.key) for found in self._store.list(_MEMBERS))
        left = [(int(match[1]), match[4]) for match in matches if match and match[3] == self.pod_id]
        member, saves = Registration(max([generation, *(found for found, _ in left)]), self.rank, self.pod_id), []
        for kind in ("saved", "gone"):
            saves += self.record_of(member, kind).saves if (member.generation, kind) in left else []
        for flag in flags:
            self._put(member, flag)
        if saves:
            self._put(member, "saved", saves)
        self._put(member, "here")
        self._store.delete(member.key(flag) for flag in ("idle", "gone") if (member.generation, flag) in left)
        self.mine = member
        return member, saves

    def record_saves(self, saves: list[str]) -> None:
        assert self.mine
        self._put(self.mine, "saved", saves)

    def set_flag(self, flag: Flag) -> None:
        with self._lock:
            if self.mine and flag not in self._flags:
                self._put(self.mine, flag)
                self._flags.add(flag)

    def deregister(self, saves: list[str] | None = None) -> None:
        """Removes the registration. With `saves`, it leaves a `gone` record of the only saves that it had files of."""
        with self._lock:
            if member := self.mine:
                if saves is not None:
                    self._put(member, "gone", saves)
                self._store.delete(member.key(flag) for flag in get_args(Flag) if flag != "gone")
                self.mine, self._flags = None, set()

    def close(self, generation: int) -> None:
        self.mark(generation, "closed")

    def mark(self, generation: int, mark: Mark) -> None:
        self._store.create(Registration(generation, "", "").key(mark), MemberRecord(pod=self._pod).sealed())

    def delete_before(self, generation: int) -> None:
        """Deletes the flags of earlier generations, and the clocks that no pod writes any more."""
        listing = self._store.list(_MEMBERS)
        matches, oldest = (_KEY.fullmatch(found.key) for found in listing), _oldest_heartbeat(listing)
        clocks = [found.key for found in listing if found.key.startswith(_CLOCKS) and found.modified <= oldest]
        self._store.delete([*clocks, *(match[0] for match in matches if match and int(match[1]) < generation)])

    @contextmanager
    def heartbeat(self, is_leaving: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Renews the registration during the block. It does so in a thread, since a transfer may take minutes."""
        beat = time.monotonic()

        def renew() -> None:
            nonlocal beat
            with self._lock:
                if is_leaving():
                    self.set_flag("leaving")
                if self.mine and time.monotonic() - beat >= (self.idle_heartbeat or self._heartbeat):
                    self.register(self.mine.generation)
                    beat = time.monotonic()

        with heartbeats.beating(renew, 0.5):
            yield

    def _put(self, member: Registration, flag: str, saves: Sequence[str] = ()) -> None:
        self._store.put(member.key(flag), MemberRecord(pod=self._pod, saves=list(saves)).sealed())


def _oldest_heartbeat(listing: Sequence[StoredObject]) -> float:
    """The time, by the store's clock, before which a heartbeat no longer counts."""
    return max((found.modified for found in listing), default=0) - _SILENT_SECONDS
