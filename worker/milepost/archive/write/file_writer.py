"""Files to packs: read, code, checksum and write, a batch at a time."""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
import zstandard

from milepost.archive.chunking import BlockPlan, Family, coded_in, grouped, load_of, packs_of, size_of
from milepost.archive.dedup.block_groups import families_of
from milepost.archive.dedup.search import find_links
from milepost.archive.shares import WHOLE, Share
from milepost.archive.write.block_source import BlockSource, Cursor
from milepost.archive.write.pack_writer import finish_part
from milepost.codec import verbatim
from milepost.codec.base import Backend, Coding, Stored
from milepost.codec.block import BLOCK_BYTES, Segment, Transform
from milepost.codec.memory import are_same
from milepost.format import keys
from milepost.format.index import BLOCK, Blocks, Index, Kind
from milepost.format.manifest import Part
from milepost.lanes import Advance, run_lanes
from milepost.repository.transaction import Transaction
from milepost.stores.base import Append

RAMP_UP_PACKS = 8


def write_part(
    transaction: Transaction,
    source: BlockSource,
    backend: Backend,
    coding: Coding,
    advance: Advance,
    share: Share = WHOLE,
) -> Part:
    packs, tree = _Packs(transaction, source, backend, coding, advance), source.tree
    families = families_of(tree, find_links(source) if coding.reduces else (), predicts=coding.reduces)
    packs.write(share.take(families, size_of, tree.size), tree.size // share.of)
    if unlike := packs.unlike:
        packs.write(([_on_its_own(block)] for block in sorted(unlike)), size_of(unlike))
    blocks = np.concatenate([np.empty(0, BLOCK), *(packs.tables.pop(number) for number in sorted(packs.tables))])
    entries = tree.entries
    index = Index.of_blocks(coding, entries, lambda n: tree.parsed[entries[n].path].extents, blocks, not share.number)
    return finish_part(transaction, packs.key, index)


class _Packs:
    def __init__(
        self, transaction: Transaction, source: BlockSource, backend: Backend, coding: Coding, advance: Advance
    ) -> None:
        self._transaction, self._source, self._backend = transaction, source, backend
        self._coding, self._advance, self.key = coding, advance, transaction.new_part()
        self.tables: dict[int, Blocks] = {}
        self.unlike: list[BlockPlan] = []
        """Blocks that were planned as duplicates, are none, and so have not been written."""
        self._spare_buffers: dict[int, memoryview] = {}
        self._compressors = [zstandard.ZstdCompressor(1) for _ in range(backend.lane_count)]

    def write(self, families: Iterable[Family], total_bytes: int) -> None:
        lanes = self._backend.lane_count
        run_lanes(lanes, enumerate(packs_of(families, total_bytes, lanes), len(self.tables)), self._write_pack)

    def _write_pack(self, lane_number: int, pack: tuple[int, list[Family]]) -> None:
        number, waiting, rows = pack[0], deque(pack[1]), []
        store, key = self._transaction.catalog.store, keys.pack(self._transaction.checkpoint, self.key, number)
        # The first lanes begin with small batches. So storage is busy at once, and the lanes fall out of step.
        limit = self._backend.batch_bytes * min(number + 1, RAMP_UP_PACKS) // RAMP_UP_PACKS
        with store.writing(key) as append, self._source.cursor() as cursor:
            while waiting:
                with self._backend.cpu_slot:
                    passed, stored, already_read = self._pass_through(waiting, lane_number, cursor, append)
                rows += rows_of(passed, stored, number)
                if waiting:
                    batch = [block for _ in next(grouped(waiting, load_of, limit)) for block in waiting.popleft()]
                    rows += rows_of(*self._code(batch, already_read, lane_number, cursor, append), number)
                    limit = self._backend.batch_bytes
        self.tables[number] = np.array(rows, BLOCK)

    def _pass_through(
        self, waiting: deque[Family], lane_number: int, cursor: Cursor, append: Append
    ) -> tuple[list[BlockPlan], list[Stored], Family]:
        """Takes blocks straight to the store until one may gain, which is left in the lane's buffer."""
        buffer, compressor = self._backend.lane(lane_number).buffer, self._compressors[lane_number]
        passed, stored = list[BlockPlan](), list[Stored]()
        while waiting and len(family := waiting[0]) == 1 and verbatim.is_candidate(family[0].segments):
            data = buffer[: cursor.read(family, buffer)]
            if verbatim.may_gain(self._coding, data, compressor):
                return passed, stored, family
            header, block = verbatim.describe(self._coding, data)
            append(header, data)
            passed += waiting.popleft()
            stored.append(block)
            self._advance(block.length)
        return passed, stored, []

    def _code(
        self, blocks: list[BlockPlan], already_read: Family, lane_number: int, cursor: Cursor, append: Append
    ) -> tuple[list[BlockPlan], list[Stored]]:
        lane, coded = self._backend.lane(lane_number), coded_in(blocks)
        cursor.read(coded[len(already_read) :], lane.buffer[size_of(already_read) :])
        if len(coded) < len(blocks):
            blocks = self._without_unlike(blocks, lane_number, cursor)
        encoded = lane.encode(self._coding, [block.segments for block in coded])
        append(encoded.data)
        self._advance(size_of(blocks))
        return blocks, encoded.blocks

    def _without_unlike(self, blocks: list[BlockPlan], lane_number: int, cursor: Cursor) -> list[BlockPlan]:
        """Compares every byte of each duplicate with the block before it, which is in the lane's buffer."""
        if lane_number not in self._spare_buffers:
            self._spare_buffers[lane_number] = np.empty(BLOCK_BYTES, np.uint8).data
        spare, buffer, end = self._spare_buffers[lane_number], self._backend.lane(lane_number).buffer, 0
        kept: list[BlockPlan] = []
        for block in blocks:
            if block.kind == Kind.DUPLICATE:
                is_alike = are_same(spare[: cursor.read([_on_its_own(block)], spare)], buffer[end - block.length : end])
                (kept if is_alike else self.unlike).append(block)
            else:
                kept.append(block)
                end += block.length
        return kept


def rows_of(blocks: Iterable[BlockPlan], coded: Sequence[Stored], pack: int) -> list[tuple[int, ...]]:
    """For the index. `coded` has all of the blocks but the duplicates."""
    rows: list[tuple[int, ...]] = []
    number = -1
    for entry, offset, length, segments, kind in blocks:
        if kind == Kind.DUPLICATE:
            rows.append((offset, entry, pack, length, 0, coded[number].crc, 0, 0, kind))
        else:
            number += 1
            rows.append((offset, entry, pack, *coded[number], len(segments), kind))
    return rows


def _on_its_own(block: BlockPlan) -> BlockPlan:
    is_master = block.segments[0].transform == Transform.RESIDUAL
    segments = [Segment(block.length, Transform.FLOAT32)] if is_master else block.segments
    return block._replace(segments=segments, kind=Kind.PLAIN)
