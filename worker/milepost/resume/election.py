"""Elects the one pod of a gang that reads the tiers and decides, so that the others need not.

The election only saves work. Two pods that both believe that they lead, as after a pause, still make one decision,
since that is made under the workspace's lock or by a create-once record. So a silent leader is replaced quickly, and a
pod that cannot reach the election's records leads without them.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from milepost.errors import MilepostError
from milepost.format.keys import GANG
from milepost.format.records import Record, read_record
from milepost.stores.base import Store
from milepost.workspace import heartbeats

_TERMS = f"{GANG}/terms"
_KEY = re.compile(rf"{_TERMS}/(\d+)\.([\w-]+)\.json")
_BEGUN, _ENDED = "begun", "ended"


class Leader(Record):
    """The pod that has won a term."""

    pod: str
    pod_id: str


class Election:
    """One pod's view of the terms. Every key is created once, and has one writer: the pod that won its term."""

    def __init__(self, store: Store, me: Leader) -> None:
        self._store, self._me, self._silence = store, me, heartbeats.Silence()
        self._number, self._keys = 0, list[str]()
        self._leaders: dict[int, Leader] = {}

    def leader(self) -> Leader | None:
        """The pod that leads now, unless that is ours: its processes take turns by `flock`, which dies with them."""
        with suppress(MilepostError):
            matches = [*filter(None, (_KEY.fullmatch(found.key) for found in self._store.list(_TERMS)))]
            self._number, self._keys = max((int(m[1]) for m in matches), default=0), [m[0] for m in matches]
            marks = frozenset(m[2] for m in matches if int(m[1]) == self._number)
            if _BEGUN in marks and _ENDED not in marks and not self._silence.is_too_long(self._number, marks):
                if self._number not in self._leaders:
                    key = _key(self._number, _BEGUN)
                    self._leaders[self._number] = read_record(Leader, self._store.get(key), key)
                found = self._leaders[self._number]
                return None if found.pod_id and found.pod_id == self._me.pod_id else found
        return None

    @contextmanager
    def term(self) -> Iterator[bool]:
        """Bids for the term after the one that `leader` saw last. Yields whether this pod is to lead."""
        number, beats = self._number + 1, count()

        def beat() -> None:
            # A new name each time, since a listing's times may come from a cache, as on NFS.
            self._store.put(_key(number, f"beat-{(made := next(beats))}"), b"")
            self._store.delete([_key(number, f"beat-{made - 1}")])

        try:
            has_won: bool | None = self._store.create(_key(number, _BEGUN), self._me.sealed())
        except MilepostError:
            has_won = None
        if not has_won:
            yield has_won is None
            return
        try:
            with suppress(MilepostError):
                self._store.delete(self._keys)
            with heartbeats.beating(beat):
                yield True
        finally:
            with suppress(MilepostError):
                self._store.put(_key(number, _ENDED), b"")


def _key(number: int, mark: str) -> str:
    return f"{_TERMS}/{number:09}.{mark}.json"
