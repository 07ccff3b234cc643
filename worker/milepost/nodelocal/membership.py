"""Which pods of a job are there. Each renews a record in the first tier, whose key says all that the others need."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, get_args

from milepost.errors import MilepostError
from milepost.format.keys import GANG
from milepost.format.records import Record, read_record
from milepost.stores.base import Store

HEARTBEAT_SECONDS, SILENT_SECONDS = 10, 45
_SEATS, _CLOCK = f"{GANG}/seats", f"{GANG}/seats/clock.json"
_KEY = re.compile(rf"{_SEATS}/(\d+)\.([\w-]*)\.([\w-]*)\.(\w+)\.json")
Flag = Literal["here", "saved", "leaving", "idle", "gone"]
"""`idle`: its trainer has ended, and it will open no more rounds. `gone` is all that remains of one that has left."""


class MemberRecord(Record):
    pod: str = ""
    saves: list[str] = []
    """In `saved` and `gone`: every save that it ever had files of."""


class Registration(NamedTuple):
    generation: int
    rank: str
    pod_id: str

    def key(self, flag: str) -> str:
        return f"{_SEATS}/{self.generation}.{self.rank}.{self.pod_id}.{flag}.json"


class Members(NamedTuple):
    live: dict[Registration, set[str]]
    """Each with its flags."""
    gone: list[Registration]
    closed: set[int]
    """The generations that nobody may join any more."""


class Membership:
    def __init__(self, store: Store, rank: str, pod_id: str, pod: str) -> None:
        self._store, self.rank, self.pod_id, self._note = store, rank, pod_id, MemberRecord(pod=pod)
        self.mine: Registration | None = None
        self._flags: set[Flag] = set()
        self._lock = threading.RLock()

    def members(self) -> Members:
        self._store.put(_CLOCK, MemberRecord().sealed())  # Ages are told by the store's own clock.
        listing = self._store.list(_SEATS)
        oldest = max(found.modified for found in listing) - SILENT_SECONDS
        flags: dict[Registration, set[str]] = {}
        for found in listing:
            if (match := _KEY.fullmatch(found.key)) and (match[4] != "here" or found.modified > oldest):
                flags.setdefault(Registration(int(match[1]), match[2], match[3]), set()).add(match[4])
        return Members(
            {member: found for member, found in flags.items() if "here" in found and "gone" not in found},
            [member for member, found in flags.items() if "gone" in found],
            {member.generation for member, found in flags.items() if "closed" in found},
        )

    def note_of(self, member: Registration, flag: str) -> MemberRecord:
        return read_record(MemberRecord, self._store.get(member.key(flag)), f"{self._store.url}/{member.key(flag)}")

    def name_of(self, member: Registration) -> str:
        with suppress(MilepostError):
            return self.note_of(member, "here").pod
        return "another pod"

    def register(self, generation: int) -> None:
        with self._lock:
            if self.mine and self.mine.generation != generation:
                self.deregister()
            self.mine = Registration(generation, self.rank, self.pod_id)
            self._store.put(self.mine.key("here"), self._note.sealed())

    def come_back(self, generation: int) -> tuple[Registration, list[str]]:
        """Sits, where this pod last sat if its sidecar has been restarted. Returns the saves that it had files of."""
        matches = (_KEY.fullmatch(found.key) for found in self._store.list(_SEATS))
        left = [(int(match[1]), match[4]) for match in matches if match and match[3] == self.pod_id]
        member, saves = Registration(max([generation, *(found for found, _ in left)]), self.rank, self.pod_id), []
        for flag in ("saved", "gone"):
            saves += self.note_of(member, flag).saves if (member.generation, flag) in left else []
        if saves:
            self._store.put(member.key("saved"), MemberRecord(pod=self._note.pod, saves=saves).sealed())
        self._store.put(member.key("here"), self._note.sealed())
        self._store.delete(member.key(flag) for flag in ("idle", "gone") if (member.generation, flag) in left)
        self.mine = member
        return member, saves

    def note_saves(self, saves: list[str]) -> None:
        assert self.mine
        self._store.put(self.mine.key("saved"), MemberRecord(pod=self._note.pod, saves=saves).sealed())

    def raise_flag(self, flag: Flag) -> None:
        with self._lock:
            if self.mine and flag not in self._flags:
                self._store.put(self.mine.key(flag), self._note.sealed())
                self._flags.add(flag)

    def deregister(self, saves: list[str] | None = None) -> None:
        """With `saves`, it leaves word that it has no files of any other."""
        with self._lock:
            if member := self.mine:
                if saves is not None:
                    self._store.put(member.key("gone"), MemberRecord(pod=self._note.pod, saves=saves).sealed())
                self._store.delete(member.key(flag) for flag in get_args(Flag) if flag != "gone")
                self.mine, self._flags = None, set()

    def close(self, generation: int) -> None:
        self._store.put(Registration(generation, "", "").key("closed"), self._note.sealed())

    def forget_before(self, generation: int) -> None:
        matches = (_KEY.fullmatch(found.key) for found in self._store.list(_SEATS))
        self._store.delete([match[0] for match in matches if match and int(match[1]) < generation])

    @contextmanager
    def kept(self, is_leaving: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """In a thread of its own, since a transfer may take minutes."""
        released = threading.Event()

        def renew() -> None:
            beat = time.monotonic()
            while not released.wait(0.5):
                with self._lock, suppress(MilepostError):
                    if is_leaving():
                        self.raise_flag("leaving")
                    if self.mine and time.monotonic() - beat >= HEARTBEAT_SECONDS:
                        self.register(self.mine.generation)
                        beat = time.monotonic()

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            released.set()
