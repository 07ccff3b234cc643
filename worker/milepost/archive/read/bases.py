"""Plans batches of blocks that have bases, and what a lane must decode into its area for bases before each."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from milepost.archive.chunking import grouped
from milepost.codec.base import MAX_BATCH_SEGMENTS, Coding
from milepost.codec.deltas import NO_BASE, DeltaLane, room_for_bases
from milepost.format.deltas import BaseBlock, BaseLink, PackLocations
from milepost.stores.object_store import Range

T = TypeVar("T")


class BaseLoad(NamedTuple):
    """Base blocks that a lane decodes in one call, to the offset `at` of its area."""

    coding: Coding
    blocks: list[BaseBlock]
    bases: list[int]
    at: int
    stored_length: int
    may_be_verbatim: bool = False

    def ranges(self, locations: PackLocations) -> Iterator[Range]:
        for pack, position, stored, _, _ in self.blocks:
            yield Range(locations.key_of(pack.origin, pack.number), position, stored.stored_length)

    def decode(self, lane: DeltaLane) -> None:
        """Decodes the blocks, whose stored bytes must be in the lane's buffer."""
        lane.load_bases(self.coding, [block.stored for block in self.blocks], self.bases, self.at)


class BatchWithBases(NamedTuple, Generic[T]):
    """A batch, the loads that must come before it, and where each base block then starts in the lane's area."""

    items: list[T]
    loads: list[BaseLoad]
    starts: dict[BaseBlock, int]

    def base_of(self, link: BaseLink | None) -> int:
        return self.starts[link.base] + link.offset if link else NO_BASE


def batches_with_bases(
    items: Iterable[T], describe: Callable[[T], tuple[int, int, BaseLink | None]], batch_bytes: int
) -> Iterator[BatchWithBases[T]]:
    """Groups items, for which `describe` gives the bytes, the segments and the base. One lane takes all, in order."""
    batch, needed, starts = list[T](), dict[BaseBlock, None](), dict[BaseBlock, int]()
    size = segments = base_bytes = 0

    def finished() -> BatchWithBases[T]:
        nonlocal starts
        missing = [block for block in needed if block not in starts]
        # Starting again where nothing is reused keeps to the part of the area that is in the processor's cache.
        if missing and (len(missing) == len(needed) or bytes_of([*starts, *missing]) > room_for_bases(batch_bytes)):
            starts, missing = {}, [*needed]
        starts = dict(starts)
        return BatchWithBases(batch, [*_loads(missing, starts, batch_bytes)], starts)

    for item in items:
        item_size, item_segments, link = describe(item)
        chain = link.base.chain() if link else []
        more = bytes_of(block for block in chain if block not in needed)
        is_full = size + item_size > batch_bytes or segments + item_segments > MAX_BATCH_SEGMENTS
        if batch and (is_full or (more and base_bytes + more > batch_bytes)):
            yield finished()
            batch, needed, size, segments, base_bytes, more = [], {}, 0, 0, 0, bytes_of(chain)
        batch.append(item)
        needed.update(dict.fromkeys(chain))
        size, segments, base_bytes = size + item_size, segments + item_segments, base_bytes + more
    if batch:
        yield finished()


def bytes_of(blocks: Iterable[BaseBlock]) -> int:
    return sum(block.stored.length for block in blocks)


def _loads(missing: list[BaseBlock], starts: dict[BaseBlock, int], batch_bytes: int) -> Iterator[BaseLoad]:
    """Plans the loads of the missing blocks, and adds them to `starts`. No load holds both a block and its base."""
    end = bytes_of(starts)
    ordered = sorted(missing, key=lambda block: (len(block.chain()), block.pack, block.position))
    for (_, coding), alike in groupby(ordered, lambda block: (len(block.chain()), block.pack.coding)):
        for blocks in grouped(alike, lambda block: (block.stored.length, block.segments), batch_bytes):
            bases = [starts[block.link.base] + block.link.offset if block.link else NO_BASE for block in blocks]
            yield BaseLoad(coding, blocks, bases, end, sum(block.stored.stored_length for block in blocks))
            for block in blocks:
                starts[block], end = end, end + block.stored.length
