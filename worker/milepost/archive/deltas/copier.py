"""Copies an archive with deltas to another store. Packs that an archive there already names are used, not brought.

The indexes stay as they are, since they name packs by origin and number. Only the manifest says where those lie.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Sequence
from functools import partial

from isal.isal_zlib import crc32

from milepost.archive.copier import copy_share, threads_for, write_pack
from milepost.archive.deltas.repair import damaged_blocks
from milepost.archive.read.reader import Archive, DamagedCopy
from milepost.archive.shares import WHOLE, Share
from milepost.codec.block import BLOCK_BYTES
from milepost.codec.memory import allocate
from milepost.errors import Corrupt, Unavailable
from milepost.format import keys
from milepost.format.deltas import PackLocations, SharedPack
from milepost.format.manifest import PackRun, Part
from milepost.lanes import Advance, map_in_lanes, run_lanes
from milepost.repository import lending
from milepost.repository.catalog import is_whole, shared_objects
from milepost.repository.transaction import Transaction
from milepost.stores.base import as_target

_INDEX_THREADS = 16


def bring_share(archive: Archive, transaction: Transaction, share: Share, advance: Advance) -> list[PackRun]:
    """Brings those packs of one share that the target lacks, and returns where they lie."""
    origins, mine = {part.origin for part in archive.manifest.parts}, list[SharedPack]()
    # The archive's own packs are split apart from the borrowed ones, which the target mostly has.
    for is_own in (True, False):
        packs = [pack for pack in sorted(archive.shared_packs.values()) if (pack.origin in origins) == is_own]
        mine += share.take(packs, lambda pack: pack.size, sum(pack.size for pack in packs))
    with as_target():
        lenders = [*lending.lenders_of(transaction.catalog, archive.manifest, _names(mine))]
    return _bring(archive, transaction, _not_in([run for lender in lenders for run in lender.runs], mine), advance)


def copy_whole(archive: Archive, transaction: Transaction, brought: Sequence[PackRun], advance: Advance) -> list[Part]:
    """Returns the new parts. It brings whatever neither the target's archives nor the runs in `brought` have."""
    store, manifest = transaction.catalog.store, archive.manifest
    transaction.shares_packs = True
    with as_target():
        listed = shared_objects(store, brought)
        runs = [run for run in brought if is_whole(run, listed)]
        lacking = _not_in(runs, archive.shared_packs.values())
        runs += lending.borrow_packs(transaction, manifest, _names(lacking))
    runs += _bring(archive, transaction, _not_in(runs, lacking), advance)
    locations = _locations(archive, runs)
    plain = iter(copy_share(archive, transaction, WHOLE, advance))
    parts, indexes = [], {}
    for part, index, stored in zip(manifest.parts, archive.indexes, archive.stored_indexes, strict=True):
        if index.deltas:
            indexes[keys.index(transaction.checkpoint, key := transaction.new_part())] = stored
            parts.append(part.replace(key=key, runs=[*locations.runs_for(index.deltas.packs)]))
        else:
            parts.append(next(plain))
    map_in_lanes(_INDEX_THREADS, indexes.items(), lambda item: store.put(*item))
    transaction.refer_to_packs({part.key: part.runs for part in parts if part.origin})
    return parts


def _names(packs: Iterable[SharedPack]) -> set[lending.PackName]:
    return {(pack.origin, pack.number) for pack in packs}


def _not_in(runs: Iterable[PackRun], packs: Iterable[SharedPack]) -> list[SharedPack]:
    there = lending.pack_names(runs)
    return sorted({pack for pack in packs if (pack.origin, pack.number) not in there})


def _locations(archive: Archive, runs: Iterable[PackRun]) -> PackLocations:
    """Finds the archive's packs in the target, by these runs."""
    locations = PackLocations([])
    locations.add(runs)
    locations.measure(archive.manifest.runs, archive.shared_packs.values())
    return locations


def _checked_by_blocks(archive: Archive, key: str) -> bytes:
    """Fetches a pack again that has failed its checksum. Raises DamagedCopy if a block that the archive needs is bad.

    The network may be what damaged it, or the damage may be in a block that only a deleted archive used.
    """
    with archive.labelling_errors(suspects=[key]):
        data = archive.store.get(key)
        if len(data) != archive.shared_packs[key].size or damaged_blocks(archive, key, memoryview(data)):
            raise Corrupt(f"{key} fails its checksum")
    return data


def _bring(
    archive: Archive, transaction: Transaction, packs: Collection[SharedPack], advance: Advance
) -> list[PackRun]:
    if not packs:
        return []
    store, place = transaction.catalog.store, {"id": transaction.checkpoint, "part": transaction.new_part()}
    transaction.shares_packs = True
    sources = {pack: key for key, pack in archive.shared_packs.items()}
    buffers, has_failed = defaultdict[int, memoryview](lambda: allocate(BLOCK_BYTES)), threading.Event()

    def pieces(pack: SharedPack, buffer: memoryview) -> Generator[memoryview, None, None]:
        key, crc = sources[pack], 0
        with archive.labelling_errors(suspects=[key]), archive.store.reading(key, 0, pack.size) as fill:
            for start in range(0, pack.size, len(buffer)):
                if has_failed.is_set():
                    raise Unavailable("the copy of another pack has failed")
                fill(piece := buffer[: pack.size - start])
                crc = crc32(piece, crc)
                if start + len(piece) == pack.size and crc != pack.crc:
                    raise Corrupt(f"{key} fails its checksum")
                yield piece

    def copy_pack(lane: int, pack: SharedPack) -> None:
        key = keys.shared_pack(place["id"], place["part"], pack.origin, pack.number)
        try:
            write_pack(store, key, pack.size, pack.crc, partial(pieces, pack, buffers[lane]))
        except DamagedCopy:
            store.put(key, _checked_by_blocks(archive, sources[pack]))
        advance(pack.original_bytes)

    run_lanes(min(len(packs), threads_for(archive.store, store)), packs, copy_pack, on_error=has_failed.set)
    singles = (PackRun(origin=pack.origin, first=pack.number, count=1, bytes=pack.size, **place) for pack in packs)
    return [*_locations(archive, singles).runs_for(packs)]
