"""References keep shared packs alive, as hard links keep a file. A pack is removed once none names it.

Each part with deltas has a reference, which lists the packs that it needs. It is written before the part is handed over
or committed, and removed after the part's index. So whatever keeps a part keeps its packs too: a manifest, a share's
delivery, an undo record, a pin or a reader's lease.

A writer borrows only what an archive names, and checks that this archive is still there after it has written its own
reference. So a pack that nothing names is never named again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from milepost.errors import Corrupt, NotFound, Unavailable
from milepost.format import keys
from milepost.format.checkpoint import new_token
from milepost.format.manifest import Manifest, PackRun, within_limit
from milepost.format.records import Record, read_record
from milepost.lanes import map_in_lanes
from milepost.repository.catalog import Catalog
from milepost.stores.base import Store, StoredObject

_READERS, _ATTEMPTS = 16, 3


class Reference(Record):
    """The packs that one part needs. It is read only if no manifest or undo record describes that part."""

    runs: Annotated[list[PackRun], Field(fail_fast=True), AfterValidator(within_limit)]


class _Census(NamedTuple):
    """The keys of a store's references, and all the packs that they, its manifests and its undo records name."""

    references: set[str]
    runs: list[PackRun]


def publish(store: Store, checkpoint: str, parts: Mapping[str, list[PackRun]]) -> None:
    def write(part: str) -> None:
        store.put(keys.reference(checkpoint, part), Reference(runs=parts[part]).sealed())

    map_in_lanes(_READERS, parts, write)


def listing(store: Store) -> list[StoredObject]:
    return [found for found in store.list(keys.REFERENCES) if keys.REFERENCE_KEY.fullmatch(found.key)]


def keys_of(manifests: Iterable[Manifest]) -> set[str]:
    """The keys of these archives' references."""
    return {keys.reference(m.checkpoint.id, part.key) for m in manifests for part in m.parts if part.origin}


def named_by(store: Store, references: Iterable[str]) -> set[str]:
    """The keys of the packs that these references name. One that is damaged or gone names none."""
    read = map_in_lanes(_READERS, [*references], lambda key: _read(store, key))
    return keys.shared_packs(run for reference in read if reference for run in reference.runs)


def release(catalog: Catalog, references: Collection[str], packs: Collection[str]) -> set[str]:
    """Removes the references of parts that are gone for good, and those of `packs` that nothing else names.

    Returns the packs that it removed. The references go last, so that garbage collection finds unfinished work by them.
    """
    store = catalog.store
    if not (references or packs) or (census := _take_census(catalog, ignoring=references)) is None:
        return set()
    store.delete(sorted(removed := not_in(census.runs, packs)))
    if not references:
        return removed
    try:
        store.put(keys.LAST_RELEASE, new_token().encode())
    except Unavailable:  # The store is still full. The packs are what takes the room.
        return removed
    store.delete(sorted(references))
    # Two processes may release the last two references to a pack at once, and each have seen that of the other.
    if (kept := {*packs} - removed) and census.references - {found.key for found in listing(store)}:
        removed |= release(catalog, (), kept)
    return removed


def unnamed(catalog: Catalog, packs: Collection[str]) -> set[str]:
    """Those of `packs` that nothing names. There are none if that cannot be told. It only reads."""
    census = _take_census(catalog, ignoring=())
    return not_in(census.runs, packs) if census else set()


def not_in(runs: Iterable[PackRun], packs: Iterable[str]) -> set[str]:
    """Those of `packs`, which are keys, that lie in none of the runs."""
    left = defaultdict[tuple[str, str, str], set[int]](set)
    for match in filter(None, map(keys.SHARED_KEY.fullmatch, packs)):
        left[match[1], match[2], match[3]].add(int(match[4]))
    for place, numbers in {((run.id, run.part, run.origin), run.numbers) for run in runs}:
        if place in left:
            left[place].difference_update(numbers)
    return {keys.shared_pack(*place, number) for place, numbers in left.items() for number in numbers}


def _take_census(catalog: Catalog, ignoring: Collection[str]) -> _Census | None:
    """Finds all that is named. Returns None if a manifest or a reference cannot be read, or they keep changing.

    A listing is no snapshot: it could miss both a new reference, and the old one that it borrowed from. But the old one
    is then released meanwhile, which changes `LAST_RELEASE`.
    """
    store = catalog.store
    for _ in range(_ATTEMPTS):
        before = _last_release(store)
        if not (listed := {found.key for found in listing(store)}):
            catalog.require()  # A volume that is not mounted looks empty too.
            listed = {found.key for found in listing(store)}
        if (manifests := catalog.manifests()) is None:
            return None
        manifests += (one.manifest for one in catalog.undo_records().deleted)
        others = listed.difference(ignoring)
        read = map_in_lanes(_READERS, sorted(others - keys_of(manifests)), lambda key: _read(store, key))
        if all(read) and _last_release(store) == before:
            return _Census(others, [*_runs_in([*manifests, *filter(None, read)])])
    return None


def _runs_in(records: Iterable[Manifest | Reference]) -> Iterator[PackRun]:
    return (run for record in records for run in record.runs)


def _read(store: Store, key: str) -> Reference | None:
    with suppress(NotFound, Corrupt):
        return read_record(Reference, store.get(key), key)
    return None


def _last_release(store: Store) -> bytes | None:
    with suppress(NotFound):
        return store.get(keys.LAST_RELEASE)
    return None
