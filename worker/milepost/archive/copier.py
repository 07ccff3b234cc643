"""Copies an archive to another store. It checks every block, and decodes none."""

from collections.abc import Iterable, Mapping

import numpy as np

from milepost.archive.read.reader import Archive, Pack
from milepost.archive.shares import Share
from milepost.archive.write.pack_writer import finish_part
from milepost.codec.base import room_for
from milepost.codec.block import BLOCK_BYTES
from milepost.format import keys
from milepost.format.index import BLOCK, Index
from milepost.format.manifest import Manifest, Part
from milepost.lanes import Advance, run_lanes
from milepost.repository.catalog import Catalog
from milepost.repository.transaction import Transaction, begin

# Threads mostly wait for the network, so their number does not follow the CPUs. Each may hold a pack.
_THREADS = 8


def copy_archive(archive: Archive, target: Catalog, advance: Advance, replacing: Manifest | None = None) -> Manifest:
    manifest, checkpoint = archive.manifest, archive.manifest.checkpoint.id
    with begin(target, checkpoint) as transaction:
        new_keys = {part.key: transaction.new_part() for part in manifest.parts}
        _copy_packs(archive, transaction, ((pack, pack.number) for pack in archive.packs()), new_keys, advance)
        for part, index in zip(manifest.parts, archive.stored_indexes, strict=True):
            target.store.put(keys.index(checkpoint, new_keys[part.key]), index)
        parts = [part.replace(key=new_keys[part.key]) for part in manifest.parts]
        return transaction.commit(manifest.replace(parts=parts), replacing)


def copy_share(archive: Archive, transaction: Transaction, share: Share, advance: Advance) -> list[Part]:
    """A part that lies in several shares becomes a part in each."""
    mine: dict[str, list[Pack]] = {part.key: [] for part in archive.manifest.parts if not (part.packs or share.number)}
    for pack in packs_in(share, archive):
        mine.setdefault(pack.part.key, []).append(pack)
    new_keys = {key: transaction.new_part() for key in mine}
    numbered = ((pack, number) for packs in mine.values() for number, pack in enumerate(packs))
    _copy_packs(archive, transaction, numbered, new_keys, advance)
    return [
        part.replace(
            **finish_part(transaction, new_keys[part.key], _cut(index, mine[part.key])).model_dump(exclude={"node"})
        )
        for part, index in zip(archive.manifest.parts, archive.indexes, strict=True)
        if part.key in mine
    ]


def packs_in(share: Share, archive: Archive) -> Iterable[Pack]:
    return share.take(archive.packs(), lambda pack: pack.original_bytes, sum(entry.size for entry in archive.entries))


def _cut(index: Index, packs: list[Pack]) -> Index:
    blocks, first = (
        np.concatenate([np.empty(0, BLOCK), *(pack.table for pack in packs)]),
        packs[0].number if packs else 0,
    )
    blocks["pack"] -= first
    return Index.of_blocks(index.coding, index.entries, index.extents.__getitem__, blocks, is_first=first == 0)


def _copy_packs(
    archive: Archive,
    transaction: Transaction,
    packs: Iterable[tuple[Pack, int]],
    new_keys: Mapping[str, str],
    advance: Advance,
) -> None:
    """Each pack comes with its new number."""
    buffers: dict[int, memoryview] = {}

    def copy_pack(lane: int, numbered: tuple[Pack, int]) -> None:
        pack, number = numbered
        if lane not in buffers:
            buffers[lane] = memoryview(bytearray(room_for(BLOCK_BYTES)))
        with transaction.catalog.store.writing(
            keys.pack(transaction.checkpoint, new_keys[pack.part.key], number)
        ) as append:
            for original_bytes, stored in archive.stored_bytes(pack, buffers[lane]):
                append(stored)
                advance(original_bytes)

    run_lanes(_THREADS, packs, copy_pack)
