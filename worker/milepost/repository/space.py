"""Adds up the bytes that the archives of one store take. A pack that several of them need counts once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from milepost.format.manifest import Manifest


class Usage(NamedTuple):
    """The bytes that an archive needs, in two kinds."""

    freed: int
    """Those that no other archive needs. Deleting it frees them."""
    shared: int


class Space:
    """The space that some archives of one store take. Archives are named by their checkpoints' ids."""

    def __init__(self, manifests: Iterable[Manifest]) -> None:
        by_id = {manifest.checkpoint.id: manifest for manifest in manifests}
        self._bytes_by_users = Counter[frozenset[str]]()
        for id_, manifest in by_id.items():
            unshared = (part.index_bytes + (0 if part.origin else part.pack_bytes) for part in manifest.parts)
            self._bytes_by_users[frozenset([id_])] += sum(unshared)
        for users, size in _ranges(by_id):
            self._bytes_by_users[users] += size
        self._shared = Counter[str]()
        for users, size in self._bytes_by_users.items():
            self._shared.update(dict.fromkeys(users if len(users) > 1 else (), size))

    @property
    def total(self) -> int:
        return self._bytes_by_users.total()

    def usage(self, id_: str) -> Usage:
        return Usage(self._bytes_by_users[frozenset([id_])], self._shared[id_])

    def sharing_with(self, id_: str) -> set[str]:
        """The other archives that need a pack which this one needs."""
        return {user for users in self._bytes_by_users if id_ in users for user in users} - {id_}

    def freed_in_turn(self, ids: Sequence[str]) -> dict[str, int]:
        """What each of these archives frees if they are deleted in this order, and the others stay."""
        turns, freed = {id_: turn for turn, id_ in enumerate(ids)}, dict.fromkeys(ids, 0)
        for users, size in self._bytes_by_users.items():
            if users <= turns.keys():
                freed[max(users, key=turns.__getitem__)] += size
        return freed


def _ranges(manifests: dict[str, Manifest]) -> Iterator[tuple[frozenset[str], int]]:
    """Cuts the shared packs wherever a run begins or ends, and yields the users and the size of each piece."""
    changes = defaultdict[tuple[str, str], dict[int, Counter[str]]](lambda: defaultdict(Counter))
    for id_, manifest in manifests.items():
        for run in manifest.runs:
            changes[run.part, run.origin][run.start][id_] += 1
            changes[run.part, run.origin][run.start + run.bytes][id_] -= 1
    for of_origin in changes.values():
        users = Counter[str]()
        for start, end in pairwise(sorted(of_origin)):
            users += of_origin[start]  # This drops those whose count falls to zero.
            if users:
                yield frozenset(users), end - start
