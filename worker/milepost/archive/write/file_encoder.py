"""Reads, compresses and writes the blocks of a checkpoint's files, a batch at a time."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import zstandard

from milepost.archive import chunking
from milepost.archive.chunking import BlockGroup, BlockPlan, coded_in, grouped, load_of, size_of
from milepost.archive.statistics.collector import StatisticsCollector
from milepost.archive.write.block_source import Cursor, FileCursor
from milepost.archive.write.pack_writer import OpenPack, PackPlan, PackWriter
from milepost.codec import verbatim
from milepost.codec.base import Backend, Coding, FileLane, Stored
from milepost.codec.block import BLOCK_BYTES, Segment, Transform
from milepost.codec.core.lane import CoreLane
from milepost.codec.host_statistics import measure_on_host
from milepost.codec.memory import are_same
from milepost.codec.statistics import Measurement
from milepost.errors import os_errors
from milepost.format.index import Kind
from milepost.lanes import Advance, run_lanes
from milepost.stores.buffers import fill_from_mirror, mirror_of, on_host

# The first batch of pack n has (n + 1) / RAMP_UP_PACKS of the usual size, until that reaches 1. So the store gets data
# at once, and the lanes do not all want the same resource at the same time.
RAMP_UP_PACKS = 8
LaneTask = Callable[[int], None]
"""Work for a lane, which passes its number."""


class FileEncoder:
    """Writes block groups that need no base outside themselves, in as many lanes as suit the store."""

    def __init__(
        self,
        writer: PackWriter,
        open_cursor: Callable[[], AbstractContextManager[Cursor]],
        backend: Backend,
        coding: Coding,
        advance: Advance,
        collector: StatisticsCollector,
    ) -> None:
        self.writer, self.open_cursor, self.backend = writer, open_cursor, backend
        self.lanes = chunking.lanes_with(writer.store, backend)
        self.coding, self.advance, self.collector = coding, advance, collector
        self._false_duplicates: list[BlockPlan] = []
        """Blocks that were planned as duplicates but turned out to differ. They have not been written."""
        self._spare_buffers = defaultdict[int, memoryview](lambda: np.empty(BLOCK_BYTES, np.uint8).data)
        self._compressors = defaultdict[int, zstandard.ZstdCompressor](lambda: zstandard.ZstdCompressor(1))
        self.turn_to_code = threading.Semaphore(backend.lane_count)
        self._is_one_batch = chunking.moves_in_place(writer.store, backend)

    def write_all(self, groups: Iterable[BlockGroup], total_bytes: int) -> None:
        run_lanes(self.lanes, self.tasks(groups, total_bytes), lambda lane, task: task(lane))

    def tasks(self, groups: Iterable[BlockGroup], total_bytes: int) -> Iterator[LaneTask]:
        return (partial(self._write, plan) for plan in self.writer.plan(groups, total_bytes, self.lanes))

    def write_false_duplicates(self) -> None:
        if rest := sorted(self._false_duplicates):
            self.write_all(([_as_plain(block)] for block in rest), size_of(rest))

    def _write(self, plan: PackPlan, lane_number: int) -> None:
        waiting, lane = deque(plan.groups), self.backend.file_lane(lane_number)
        ramp = RAMP_UP_PACKS if self._is_one_batch else min(plan.number + 1, RAMP_UP_PACKS)
        limit = self.backend.batch_bytes * ramp // RAMP_UP_PACKS
        with self.writer.writing(plan.number) as pack, self.open_cursor() as cursor, self.turn_to_code:
            if self._write_in_core(lane, plan.groups, cursor, pack):
                return
            while waiting:
                with self.backend.cpu_slot:
                    already_read = (
                        [] if self._is_one_batch else self._write_verbatim(waiting, lane_number, cursor, pack)
                    )
                if not waiting:
                    break
                blocks = [block for _ in next(grouped(waiting, load_of, limit)) for block in waiting.popleft()]
                coded = coded_in(blocks)
                if already_read:
                    fill_from_mirror(lane.buffer[: size_of(already_read)])
                cursor.read(coded[len(already_read) :], lane.buffer[size_of(already_read) :])
                if len(coded) < len(blocks):
                    blocks = self.without_false_duplicates(blocks, lane_number, cursor)
                measurement = self._plan_measurement(blocks)
                data, stored = lane.encode(self.coding, [block.segments for block in coded], measurement)
                (pack.append if waiting else pack.append_last)(data)
                self._record(pack, blocks, stored, measurement)
                limit = self.backend.batch_bytes

    def _write_in_core(self, lane: FileLane, groups: list[BlockGroup], cursor: Cursor, pack: OpenPack) -> bool:
        """Has the compiled core read, code and write a whole pack, if that is from files to a file. Returns whether."""
        if not (isinstance(lane, CoreLane) and isinstance(cursor, FileCursor) and pack.descriptor is not None):
            return False
        if any(b.kind == Kind.DUPLICATE or verbatim.is_candidate(b.segments) for group in groups for b in group):
            return False
        if not self.writer.is_shared:  # Bases go through Python, which takes less time for large blocks.
            groups = [small for group in groups for small in chunking.in_small_blocks(group)]
        blocks = [block for group in groups for block in group]
        if (places := cursor.places_of(blocks)) is None:
            return False
        measurement, segments = self._plan_measurement(blocks), [block.segments for block in blocks]
        with os_errors(f"write to {self.writer.store.url}"):
            if (stored := lane.encode_files(self.coding, segments, places, pack.descriptor, measurement)) is None:
                os.ftruncate(pack.descriptor, 0)
                return False
        self._record(pack, blocks, stored, measurement)
        return True

    def _plan_measurement(self, blocks: list[BlockPlan]) -> Measurement:
        return self.collector.plan(block._replace(length=0) if _is_only_read(block) else block for block in blocks)

    def _record(self, pack: OpenPack, blocks: list[BlockPlan], stored: list[Stored], measurement: Measurement) -> None:
        if not all(block.stored_length for block in stored):  # Without its weights, a residual begins a group.
            blocks = [
                b if b.kind == Kind.DUPLICATE else b._replace(kind=Kind.PLAIN) for b in blocks if not _is_only_read(b)
            ]
        self.collector.add(measurement)
        pack.blocks.extend(blocks)
        pack.stored.extend(block for block in stored if block.stored_length)
        self.advance(size_of(blocks))

    def _write_verbatim(self, waiting: deque[BlockGroup], lane: int, cursor: Cursor, pack: OpenPack) -> BlockGroup:
        """Stores the leading blocks that would not compress as they are.

        If it has read the next block to find out that this one may compress, it returns it, left in the mirror.
        """
        buffer, compressor = mirror_of(self.backend.file_lane(lane).buffer), self._compressors[lane]
        while waiting and len(group := waiting[0]) == 1 and verbatim.is_candidate(group[0].segments):
            data = buffer[: cursor.read(group, buffer)]
            if verbatim.may_gain(self.coding, data, compressor):
                return group
            measure_on_host(measurement := self.collector.plan(group), data, [len(data)])
            self.collector.add(measurement)
            header, block = verbatim.describe(self.coding, data)
            pack.append(header, data)
            pack.blocks.extend(waiting.popleft())
            pack.stored.append(block)
            self.advance(block.length)
        return []

    def without_false_duplicates(
        self, blocks: list[BlockPlan], lane_number: int, cursor: Cursor, start: int = 0
    ) -> list[BlockPlan]:
        """Compares every byte of each duplicate with the block before it. Those lie in the buffer from `start` on."""
        spare, buffer, end = self._spare_buffers[lane_number], self.backend.file_lane(lane_number).buffer, start
        kept: list[BlockPlan] = []
        for block in blocks:
            if block.kind == Kind.DUPLICATE:
                before = on_host(buffer[end - block.length : end])
                is_same = are_same(spare[: cursor.read([_as_plain(block)], spare)], before)
                (kept if is_same else self._false_duplicates).append(block)
            else:
                kept.append(block)
                end += block.length
        return kept


def _is_only_read(block: BlockPlan) -> bool:
    """Whether these are a residual's weights that a part with deltas has stored elsewhere."""
    return block.segments[0].transform == Transform.UNCHANGED


def _as_plain(block: BlockPlan) -> BlockPlan:
    first = block.segments[0]
    segments = [Segment(block.length, first.width)] if first.transform > Transform.FLOAT64 else block.segments
    return block._replace(segments=segments, kind=Kind.PLAIN)
