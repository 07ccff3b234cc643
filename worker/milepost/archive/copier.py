"""Copies an archive to another store. It checks every block, and decodes none."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from milepost.archive.read.reader import Archive, Pack
from milepost.archive.shares import Share
from milepost.archive.write.pack_writer import finish_part
from milepost.codec.base import batch_buffer_bytes
from milepost.codec.block import BLOCK_BYTES
from milepost.format import keys
from milepost.format.index import Index
from milepost.format.manifest import Part
from milepost.lanes import Advance, run_lanes
from milepost.repository.transaction import Transaction

# Threads mostly wait for the network, so their number does not follow the CPUs. Each may hold a pack.
_THREADS = 8


def copy_share(archive: Archive, transaction: Transaction, share: Share, advance: Advance) -> list[Part]:
    """Copies one share of the packs, and returns them as new parts. A part that lies in several shares is split."""
    mine: dict[str, list[Pack]] = {part.key: [] for part in archive.manifest.parts if not (part.packs or share.number)}
    for pack in packs_in(share, archive):
        mine.setdefault(pack.part.key, []).append(pack)
    store = transaction.catalog.store
    new_keys = {key: transaction.new_part() for key in mine}
    buffers = defaultdict[int, memoryview](lambda: memoryview(bytearray(batch_buffer_bytes(BLOCK_BYTES))))

    def copy_pack(lane: int, numbered: tuple[int, Pack]) -> None:
        new_number, pack = numbered
        with store.writing(keys.pack(transaction.checkpoint, new_keys[pack.part.key], new_number)) as append:
            for original_bytes, stored in archive.stored_bytes(pack, buffers[lane]):
                append(stored)
                advance(original_bytes)

    run_lanes(_THREADS, (numbered for packs in mine.values() for numbered in enumerate(packs)), copy_pack)
    parts = []
    for part, index, stored in zip(archive.manifest.parts, archive.indexes, archive.stored_indexes, strict=True):
        if (packs := mine.get(part.key)) is None:
            continue
        key = new_keys[part.key]
        if len(packs) == part.packs:  # Byte for byte, so that whatever a later release has put in the index stays.
            store.put(keys.index(transaction.checkpoint, key), stored)
            parts.append(part.replace(key=key))
        else:
            piece = finish_part(transaction, key, _index_of(packs, index))
            parts.append(part.replace(**piece.model_dump(exclude={"node"})))
    return parts


def packs_in(share: Share, archive: Archive) -> Iterable[Pack]:
    return share.take(archive.packs(), lambda pack: pack.original_bytes, sum(entry.size for entry in archive.entries))


def _index_of(packs: list[Pack], index: Index) -> Index:
    """The index for some consecutive packs of a part, numbered from zero."""
    blocks, first = np.concatenate([pack.table for pack in packs]), packs[0].number
    blocks["pack"] -= first
    return replace(index, blocks=blocks).trimmed(is_first=first == 0)
