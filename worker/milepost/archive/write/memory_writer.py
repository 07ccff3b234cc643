"""Archives a file that exists only in memory, as an `Image` of its headers and the tensors that fill its holes.

No block crosses a tensor's edge. So a block is compressed where it lies, a tensor's checksum follows from the checksums
of its blocks, and the zip headers between the tensors, which hold those checksums, can be written last.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32_combine

from milepost.archive import chunking
from milepost.archive.chunking import BlockGroup, BlockPlan, coded_in, grouped, load_of
from milepost.archive.dedup.in_memory import masters_among
from milepost.archive.deltas.writer import DeltaWriter, with_or_without
from milepost.archive.statistics.collector import StatisticsCollector, table_of
from milepost.archive.statistics.summary import summary_of
from milepost.archive.write.file_encoder import FileEncoder, LaneTask
from milepost.archive.write.memory_cursor import MemoryCursor
from milepost.archive.write.pack_writer import PackPlan, PackWriter, finish_part
from milepost.codec.base import Backend, BatchInMemory, Coding, Encoded
from milepost.codec.block import Segment
from milepost.codec.memory import Span, gather_on_host, span_of
from milepost.errors import Corrupt
from milepost.format.file_tree import Entry
from milepost.format.index import Blocks, Index, Kind, fetch_index
from milepost.format.manifest import Part
from milepost.lanes import run_lanes
from milepost.repository.lending import Lender, choose_lenders
from milepost.repository.transaction import Transaction
from milepost.tensorfiles.base import Extent
from milepost.tensorfiles.image import Image


class MemoryFile(NamedTuple):
    """A file to archive that is on no disk."""

    path: str
    image: Image
    extents: list[Extent]
    spans: list[Span]
    """The memory that fills each of the image's holes."""


class Written(NamedTuple):
    """A `MemoryFile` that has been written as a part, and is waiting to be committed."""

    part: Part
    entry: Entry
    digest: str
    """A digest of the file's headers, which hold its tensors' checksums."""
    device: str


class _Region(NamedTuple):
    """A tensor or a run of headers: its offset in the file, and where it is in memory."""

    offset: int
    span: Span
    extent: Extent = Extent(0, 0, "uint8")


def write_memory_part(
    transaction: Transaction,
    file: MemoryFile,
    mtime_ns: int,
    backend: Backend,
    coding: Coding,
    others: Sequence[Entry] = (),
    give_way: Callable[[], None] = lambda: None,
    deltas: bool = False,
    name: str | None = None,
) -> Written:
    """Writes the file as a new part. `others` are entries without bytes, such as directories, for the part to list.

    `give_way` is called between stretches of Python work, and may wait for a better time for the next. `name` is the
    checkpoint's, by which deltas find the earlier saves of its series.
    """
    entries = [Entry(file.path, "file", 0o644, mtime_ns, file.image.size), *others]
    extents = [file.extents, *([] for _ in others)]
    by_offset, known = {extent.offset: extent for extent in file.extents}, span_of(file.image.known).address
    holes = zip(file.image.holes, file.spans, strict=True)
    tensors = [_Region(hole.offset, span, by_offset[hole.offset]) for hole, span in holes]
    headers = [_Region(offset, Span(None, known + at, length)) for offset, at, length in file.image.known_ranges()]

    def write(lenders: list[Lender]) -> Written:
        give_way()
        writer, collector = PackWriter(transaction, is_shared=deltas), StatisticsCollector([file.extents])
        of_tensors, of_headers = (
            _MemoryEncoder(writer, file.path, regions, backend, coding, collector, give_way)
            for regions in (tensors, headers)
        )
        if deltas:
            cursor = MemoryCursor(backend, (region[:2] for region in (*tensors, *headers)))
            plain = FileEncoder(
                writer, lambda: nullcontext(cursor), backend.for_deltas(), coding, lambda _: give_way(), collector
            )

            def recut(entry: int, start: int, end: int) -> Iterable[BlockPlan]:
                return chunking.plain_blocks(entry, file.path, file.extents, start, end, coding.reduces)

            delta_writer = DeltaWriter(plain, entries, extents, recut, file.image.size, lenders)
            delta_writer.write(of_tensors.groups_in_file(), also_listed=[0])
            file.image.seal(_checksums(tensors, writer.rows()))
            plain.write_all(of_headers.groups_in_file(), len(file.image.known))
            index = delta_writer.index()
        else:
            file.image.seal(_checksums(tensors, rows := of_tensors.write()))
            index = Index(coding, entries, extents, np.concatenate([rows, of_headers.write()]))
        give_way()
        measured = [*collector.tensors([file.path])]
        part = finish_part(transaction, writer.key, replace(index, statistics=table_of(measured)))
        part = part.replace(statistics=summary_of(measured, file.path))
        digest = hashlib.sha256(file.image.known).hexdigest()
        device = (backend.for_deltas() if deltas else backend).device
        part = delta_writer.described(transaction, part, index) if deltas else part
        return Written(part, entries[0], digest, device)

    lenders = choose_lenders(transaction, name or "", mtime_ns / 1e9, coding.algorithm) if deltas else []
    lenders = [_for_this_rank(transaction, lender, file.path) for lender in lenders]
    return with_or_without(lenders, transaction, backend.for_deltas(), write)


def _for_this_rank(transaction: Transaction, lender: Lender, path: str) -> Lender:
    """The lender, with only the part that has this rank's file if that is where DCP's writer usually puts it."""
    rank = re.fullmatch(r"__(\d+)_0\.\w+", path)
    if rank and (usual := lender.parts[int(rank[1]) + 1 :][:1]):
        with suppress(Corrupt):
            if any(
                entry.path == path
                for entry in fetch_index(transaction.catalog.store, lender.manifest, usual[0])[1].entries
            ):
                return lender._replace(parts=usual)
    return lender


def _checksums(regions: Sequence[_Region], rows: Blocks) -> list[int]:
    """The CRC-32 of each region, from those of the blocks that make it up."""
    rows = rows[rows["offset"].argsort()]
    starts = np.array([region.offset for region in regions], np.uint64)
    ends = starts + np.array([region.span.length for region in regions], np.uint64)
    blocks, checksums = rows[["crc", "length"]].tolist(), []
    for first, last in zip(*(rows["offset"].searchsorted(edges).tolist() for edges in (starts, ends)), strict=True):
        checksums.append(reduce(lambda crc, block: crc32_combine(crc, *block), blocks[first:last], 0))
    return checksums


@dataclass
class _MemoryEncoder:
    """Compresses regions into packs. Until then, a block's `entry` is its region, and its offset is within that."""

    _writer: PackWriter
    _path: str
    _regions: Sequence[_Region]
    _backend: Backend
    _coding: Coding
    _collector: StatisticsCollector
    _give_way: Callable[[], None]

    def groups_in_file(self) -> list[BlockGroup]:
        """The plan of the blocks, by their offsets in the file."""
        memories = dict.fromkeys(region.span.gpu for region in self._regions)
        groups = chain.from_iterable(map(self._block_groups, memories))
        return [
            [b._replace(entry=0, offset=self._regions[b.entry].offset + b.offset) for b in group] for group in groups
        ]

    def write(self) -> Blocks:
        """Returns the index's rows."""
        regions, lanes = self._regions, self._backend.lane_count
        total = sum(region.span.length for region in regions)
        # The search for masters uses lane 0, so it comes before the lanes start.
        by_memory = {gpu: self._block_groups(gpu) for gpu in dict.fromkeys(region.span.gpu for region in regions)}
        plans = ((gpu, self._writer.plan(groups, total, lanes)) for gpu, groups in by_memory.items())
        tasks = (task for gpu, of_memory in plans for task in self._tasks(gpu, of_memory, total // lanes))
        self._give_way()
        run_lanes(chunking.lanes_for(total, lanes), tasks, lambda lane, task: task(lane))
        rows = self._writer.take_rows()
        rows["offset"] += np.array([region.offset for region in regions], np.uint64)[rows["entry"]]
        rows["entry"] = 0
        return rows

    def _block_groups(self, gpu: int | None) -> Iterator[BlockGroup]:
        """Plans the regions in one memory. Regions with the same span, such as tied weights, are duplicates."""
        regions, reduces = self._regions, self._coding.reduces
        by_span: dict[object, list[int]] = {}
        for number, region in enumerate(regions):
            if region.span.gpu == gpu:
                by_span.setdefault(region.span if reduces else number, []).append(number)
        aliases = {first: others for first, *others in by_span.values()}
        tensors = {number: (regions[number].span, regions[number].extent.dtype) for number in aliases if reduces}
        masters = masters_among(
            tensors, gather_on_host if gpu is None else lambda s: self._backend.lane_on(0, gpu).gather(s)
        )
        residuals = set(masters.values())

        def groups_of(number: int) -> Iterable[BlockGroup]:
            _, span, extent = regions[number]
            master = masters.get(number, number)
            if master != number:
                groups = chunking.pair_of((number, 0), (master, 0), span.length // 2)
            else:
                columns = chunking.predicted_columns(self._path, extent) if reduces else 0
                groups = ([BlockPlan(number, *block)] for block in _blocks_of(span.length, extent.dtype, columns))
            if aliases[number] or aliases[master]:
                return ([each for block in group for each in with_duplicates(block)] for group in groups)
            return groups

        def with_duplicates(block: BlockPlan) -> BlockGroup:
            return [block, *(block._replace(entry=other, kind=Kind.DUPLICATE) for other in aliases[block.entry])]

        return chain.from_iterable(groups_of(number) for number in aliases if number not in residuals)

    def _tasks(self, gpu: int | None, plans: Iterable[PackPlan], share_of_lane: int) -> Iterator[LaneTask]:
        """A task for each pack of this memory. A GPU codes several packs at once, in a task that comes well before."""
        limit = 0 if gpu is None else min(self._backend.shared_bytes, share_of_lane)
        waiting = deque[list[LaneTask]]()
        for together in grouped(plans, lambda plan: load_of(_blocks_in(plan.groups)), limit):
            if gpu is None or len(together) == 1:
                waiting.append([partial(self._write_pack, together[0], None)])
            else:
                batches = [self._batch_of(plan.groups) for plan in together]
                code, fetches = self._backend.share(gpu, self._coding, batches)
                yield code
                measuring = (partial(self._collecting, *pair) for pair in zip(batches, fetches, strict=True))
                waiting.append([partial(self._write_pack, *pair) for pair in zip(together, measuring, strict=True)])
            if len(waiting) >= self._backend.most_shared:
                yield from waiting.popleft()
        yield from chain.from_iterable(waiting)

    def _write_pack(self, plan: PackPlan, fetch: Callable[[int], Encoded] | None, lane: int) -> None:
        batches = grouped(plan.groups, load_of, self._backend.batch_bytes)
        # Other lanes may be waiting for `fetch`, so it comes before anything that can fail.
        results = [fetch(lane)] if fetch else (self._encode(lane, groups) for groups in batches)
        with self._writer.writing(plan.number) as pack:
            pack.blocks.extend(_blocks_in(plan.groups))
            count = len(coded_in(pack.blocks))
            for data, stored in results:
                pack.stored.extend(stored)
                (pack.append if len(pack.stored) < count else pack.append_last)(data)
                self._give_way()

    def _encode(self, lane: int, groups: list[BlockGroup]) -> Encoded:
        batch, gpu = self._batch_of(groups), self._regions[groups[0][0].entry].span.gpu
        encode = self._backend.lane(lane).encode_on_host if gpu is None else self._backend.lane_on(lane, gpu).encode_at
        return self._collecting(batch, lambda _: encode(self._coding, *batch), lane)

    def _collecting(self, batch: BatchInMemory, encode: Callable[[int], Encoded], lane: int) -> Encoded:
        """Has the lane encode or fetch the batch, and then collects its statistics."""
        encoded = encode(lane)
        self._collector.add(batch.measurement)
        return encoded

    def _batch_of(self, groups: list[BlockGroup]) -> BatchInMemory:
        blocks = coded_in(planned := _blocks_in(groups))
        in_file = (BlockPlan(0, self._regions[b.entry].offset + b.offset, b.length, [], b.kind) for b in planned)
        addresses = [self._regions[block.entry].span.address + block.offset for block in blocks]
        return BatchInMemory([block.segments for block in blocks], addresses, self._collector.plan(in_file))


@lru_cache(256)
def _blocks_of(length: int, dtype: str, columns: int) -> list[tuple[int, int, list[Segment]]]:
    """The offset, length and segments of each block of a tensor. A model has few different shapes."""
    return [block[1:4] for block in chunking.blocks_of(0, [chunking.segment_of(length, dtype, columns)])]


def _blocks_in(groups: list[BlockGroup]) -> list[BlockPlan]:
    return [block for group in groups for block in group]
