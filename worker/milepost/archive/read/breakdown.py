"""Where an archive's bytes are, and what each part gained. It reads indexes and block headers, and decodes nothing."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

from milepost.archive.components import Component, component_of
from milepost.archive.read.reader import Archive, Block, Pack
from milepost.codec.block import MAX_HEADER_BYTES, Header, read_header
from milepost.format import keys
from milepost.format.index import Kind
from milepost.lanes import run_lanes
from milepost.tensorfiles.base import Extent

K = TypeVar("K", bound=Hashable)
_THREADS = 16
# What lies between tensors, such as a zip's headers, is not worth a request to the store.
_NEGLIGIBLE_SHARE = 1 / 256


class Content(NamedTuple):
    component: Component
    dtype: str | None


class BreakdownKey(NamedTuple):
    path: str
    content: Content
    method: str


@dataclass
class ByteCounts:
    original: int = 0
    stored: int = 0

    def add(self, original: int, stored: int) -> None:
        self.original += original
        self.stored += stored


Breakdown = dict[BreakdownKey, ByteCounts]
"""The stored sizes add up to the packs'."""


def totals(breakdown: Breakdown, key: Callable[[BreakdownKey], K]) -> dict[K, ByteCounts]:
    sums = defaultdict[K, ByteCounts](ByteCounts)
    for place, sizes in breakdown.items():
        sums[key(place)].add(sizes.original, sizes.stored)
    return dict(sums)


class _Contents:
    """One file, as consecutive runs that each hold one kind of content."""

    def __init__(self, path: str, size: int, extents: Sequence[Extent]) -> None:
        self._ends: list[int] = []
        self._contents: list[Content] = []
        for extent in sorted(extents, key=lambda extent: extent.offset):
            self._extend(extent.offset, Content(Component.NOT_TENSORS, None))
            self._extend(extent.offset + extent.length, Content(component_of(path, extent.name or ""), extent.dtype))
        self._extend(size, Content(Component.NOT_TENSORS, None))

    def _extend(self, end: int, content: Content) -> None:
        if end > (self._ends[-1] if self._ends else 0):
            self._ends.append(end)
            self._contents.append(content)

    def within(self, start: int, length: int) -> Iterator[tuple[Content, int]]:
        """Each run, with its length."""
        number, end = bisect_right(self._ends, start), start + length
        while start < end:
            stop = min(self._ends[number], end)
            yield self._contents[number], stop - start
            number, start = number + 1, stop


def break_down(archive: Archive) -> Breakdown:
    # A file that several parts hold blocks of has its extents in only one of them.
    extents = {e.path: found for i in archive.indexes for e, found in zip(i.entries, i.extents, strict=True) if found}
    name = archive.manifest.checkpoint.name
    files = {e.path: _Contents(e.path or name, e.size, extents.get(e.path, ())) for e in archive.entries if e.size}
    of_lanes = [defaultdict[BreakdownKey, ByteCounts](ByteCounts) for _ in range(_THREADS)]

    def add_pack(lane: int, pack: Pack) -> None:
        position = 0
        for block in pack.blocks():
            path = pack.index.entries[block.entry].path
            for content, method, original, stored in _pieces(archive, pack, position, block, files[path]):
                of_lanes[lane][BreakdownKey(path or name, content, method)].add(original, stored)
            position += block.stored_length

    run_lanes(_THREADS, archive.packs(), add_pack)
    whole = defaultdict[BreakdownKey, ByteCounts](ByteCounts)
    for of_lane in of_lanes:
        for place, sizes in of_lane.items():
            whole[place].add(sizes.original, sizes.stored)
    return dict(whole)


def _pieces(
    archive: Archive, pack: Pack, position: int, block: Block, file: _Contents
) -> Iterator[tuple[Content, str, int, int]]:
    """What the block holds and how, with the original and the stored size of each piece."""
    runs = list(file.within(block.offset, block.length))
    segments = [(block.length, block.stored_length)]
    if block.segments > 1 and _is_mixed(runs):
        segments = _stored_segments(_fetch_header(archive, pack, position, block), pack.index.coding.frame_bytes)
    start = block.offset
    for length, stored in segments:
        runs = list(file.within(start, length))
        for (content, original), share in zip(runs, _shares(stored, [size for _, size in runs]), strict=True):
            yield content, Kind(block.kind).name.lower(), original, share
        start += length


def _is_mixed(runs: list[tuple[Content, int]]) -> bool:
    sizes = defaultdict[Content, int](int)
    for content, length in runs:
        sizes[content] += length
    return max(sizes.values()) < (1 - _NEGLIGIBLE_SHARE) * sum(sizes.values())


def _fetch_header(archive: Archive, pack: Pack, position: int, block: Block) -> Header:
    key = keys.pack(archive.manifest.checkpoint.id, pack.part.key, pack.number)
    stored = memoryview(bytearray(block.stored_length))
    head = stored[:MAX_HEADER_BYTES]
    with archive.naming_itself(pack), archive.store.reading(key, position, len(head)) as fill:
        fill(head)
        return read_header(stored, block.length, pack.index.coding.frame_bytes)


def _stored_segments(header: Header, frame_bytes: int) -> list[tuple[int, int]]:
    """The original and the stored size of each. The header is shared among them."""
    frames, sizes = iter(header.frame_sizes.tolist()), []
    for segment in header.segments:
        sizes.append(sum(next(frames) for _ in range(segment.frame_count(frame_bytes))))
    lengths = [segment.length for segment in header.segments]
    return [(n, size + share) for n, size, share in zip(lengths, sizes, _shares(header.length, lengths), strict=True)]


def _shares(total: int, weights: Sequence[int]) -> list[int]:
    """In proportion, and adding up exactly."""
    whole = sum(weights)
    edges = [total * running // whole for running in accumulate(weights, initial=0)]
    return [edges[n + 1] - edges[n] for n in range(len(weights))]
