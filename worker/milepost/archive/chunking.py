"""Cuts files into segments, blocks and packs, lazily, so that planning a terabyte takes no memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from operator import attrgetter
from typing import NamedTuple, TypeVar

from milepost.archive.components import Component, component_of
from milepost.codec.base import MAX_BATCH_SEGMENTS, Backend
from milepost.codec.block import BLOCK_BYTES, MAX_COLUMNS, MAX_SEGMENTS, Segment, Transform
from milepost.format.index import Kind
from milepost.stores.base import Store
from milepost.stores.object_store import ObjectStore
from milepost.tensorfiles.base import Extent

T = TypeVar("T")
PACK_BYTES = 64 << 20
# With a bucket, each lane holds a pack's worth of memory. This many keep a worker within 2 GiB.
MOST_BUCKET_LANES = 20
# While the compiled core reads and writes files itself, blocks of this size stay in a core's own cache.
SMALL_BLOCK_BYTES, _PREDICTED_ROWS = 1 << 20, 128
_TRANSFORMS = {
    "bfloat16": Transform.FLOAT16,
    "float16": Transform.FLOAT16,
    "complex32": Transform.FLOAT16,
    "float32": Transform.FLOAT32,
    "complex64": Transform.FLOAT32,
    "float64": Transform.FLOAT64,
    "complex128": Transform.FLOAT64,
}
# Below this a tensor is not worth a segment of its own, and joins its neighbours.
_SMALL_TENSOR_BYTES = 256 << 10
_TINY_TENSOR_BYTES = 1024
# A gap up to this size between tensors of one type, such as a zip header, is coded as if it had that type.
_SMALL_GAP_BYTES = 512
# These are used several times for each block, by threads that hold up a trainer for as long as they have the GIL.
_DUPLICATE, _length = Kind.DUPLICATE, attrgetter("length")


class BlockPlan(NamedTuple):
    """A block that is yet to be written: a range of one file, cut into segments."""

    entry: int
    offset: int
    length: int
    segments: list[Segment]
    kind: int = Kind.PLAIN


BlockGroup = list[BlockPlan]
"""A plain block, followed by the residual and the duplicates that depend on it. A group is never split."""


def columns_of(extent: Extent) -> int:
    """The length of the tensor's rows if it is a matrix of floats, and otherwise 0."""
    shape = extent.shape or ()
    if extent.dtype not in _TRANSFORMS or _TRANSFORMS[extent.dtype] * prod(shape) != extent.length or len(shape) < 2:
        return 0
    columns = prod(shape[1:]) if len(shape) > 3 else shape[-1]  # A convolution's last two sides are tiny.
    return columns if 1 < columns < prod(shape) else 0


def predicted_columns(path: str, extent: Extent) -> int:
    """The length of the tensor's rows if it is a matrix of second moments that can be predicted, and otherwise 0."""
    if extent.dtype != "float32" or extent.length < _SMALL_TENSOR_BYTES:
        return 0
    columns = columns_of(extent)
    if columns > MAX_COLUMNS or not Segment(extent.length, Transform.FLOAT32, columns).is_possible:
        return 0
    return columns if component_of(path, extent.name or "") == Component.SECOND_MOMENT else 0


def segment_of(length: int, dtype: str, columns: int = 0) -> Segment:
    """The segment for bytes that all belong to one tensor."""
    transform = _TRANSFORMS.get(dtype, Transform.BYTES)
    return Segment(length, Transform.BYTES if length % transform or length < _TINY_TENSOR_BYTES else transform, columns)


def segments_of(size: int, extents: Iterable[Extent], columns: Callable[[Extent], int] = lambda _: 0) -> list[Segment]:
    """Cuts a whole file into segments, given its extents, which must be sorted and disjoint."""
    segments: list[Segment] = []
    end, after_small = 0, False
    for extent in extents:
        transform = _TRANSFORMS.get(extent.dtype)
        if transform is None or extent.length % transform:
            continue
        gap, small = extent.offset - end, extent.length < _SMALL_TENSOR_BYTES
        segment = Segment(extent.length, transform, 0 if small else columns(extent))
        is_alike = bool(segments) and segments[-1].transform == transform and not segment.columns
        adjoins = is_alike and gap <= _SMALL_GAP_BYTES and not gap % transform
        if adjoins and small and not segments[-1].columns and (after_small or extent.length < _TINY_TENSOR_BYTES):
            segments[-1] = Segment(segments[-1].length + gap + extent.length, transform)
        elif extent.length < _TINY_TENSOR_BYTES:
            continue
        else:
            padding = gap if adjoins else 0
            if gap > padding:
                segments.append(Segment(gap, Transform.BYTES))
            segments.append(segment._replace(length=padding + extent.length) if padding else segment)
            after_small = small
        end = extent.offset + extent.length
    return segments + [Segment(size - end, Transform.BYTES)] * (size > end)


def blocks_of(entry: int, segments: Iterable[Segment], offset: int = 0, most: int = BLOCK_BYTES) -> Iterator[BlockPlan]:
    length, held = 0, list[Segment]()
    for whole in segments:
        remaining, transform, columns = whole
        if 0 < remaining <= most - length and len(held) < MAX_SEGMENTS and not (columns or remaining % transform):
            held.append(whole)  # A checkpoint may have hundreds of thousands of small segments.
            length += remaining
            continue
        while remaining:
            room = most - length
            taken = min(remaining, room - room % (transform * (columns or 1))) if len(held) < MAX_SEGMENTS else 0
            if taken:
                segment = Segment(taken, transform, columns)
                held.append(segment if not columns or segment.is_possible else Segment(taken, transform))
                length, remaining = length + taken, remaining - taken
            if remaining:
                yield BlockPlan(entry, offset, length, held)
                offset, length, held = offset + length, 0, []
    if held:
        yield BlockPlan(entry, offset, length, held)


def plain_blocks(
    entry: int, path: str, extents: Sequence[Extent], start: int, end: int, predicts: bool
) -> Iterator[BlockPlan]:
    """Cuts this range of a file into blocks that depend on no others."""
    first = bisect_right(extents, start, key=lambda extent: extent.offset + extent.length)
    inside = extents[first : bisect_right(extents, end - 1, key=lambda extent: extent.offset)] if start < end else ()
    clipped = (_clipped(extent, start, end) for extent in inside)
    return blocks_of(entry, segments_of(end - start, clipped, lambda e: predicts and predicted_columns(path, e)), start)


def _clipped(extent: Extent, start: int, end: int) -> Extent:
    if not start and extent.offset + extent.length <= end:
        return extent
    first, last = max(start, extent.offset), min(end, extent.offset + extent.length)
    return extent._replace(offset=first - start, length=last - first)


def pair_of(
    rounded: tuple[int, int], master: tuple[int, int], count: int, most: int = BLOCK_BYTES
) -> Iterator[BlockGroup]:
    """Plans `count` bf16 weights with their fp32 masters as residuals. Each of the two starts at an (entry, offset)."""
    for done in range(0, 2 * count, most // 2):
        length = min(2 * count - done, most // 2)
        residual = [Segment(2 * length, Transform.RESIDUAL)]
        yield [
            BlockPlan(rounded[0], rounded[1] + done, length, [Segment(length, Transform.FLOAT16)]),
            BlockPlan(master[0], master[1] + 2 * done, 2 * length, residual, Kind.RESIDUAL),
        ]


def in_small_blocks(group: BlockGroup) -> Iterable[BlockGroup]:
    """Cuts a group without duplicates into ones that fit into a core's own cache while they are coded."""
    first = group[0]
    if len(group) > 1:
        return pair_of(first[:2], group[1][:2], first.length // 2, SMALL_BLOCK_BYTES)
    # A prediction stores a number for each column, so a wide matrix needs larger blocks to gain from it.
    most = max(SMALL_BLOCK_BYTES, 4 * _PREDICTED_ROWS * max(segment.columns for segment in first.segments))
    return ([block] for block in blocks_of(first.entry, first.segments, first.offset, most))


def size_of(group: BlockGroup) -> int:
    return sum(map(_length, group))


def coded_in(blocks: Iterable[BlockPlan]) -> list[BlockPlan]:
    return [block for block in blocks if block.kind != _DUPLICATE]


def load_of(group: BlockGroup) -> tuple[int, int]:
    """The bytes and the segments that the group adds to a batch."""
    size = segments = 0
    for block in group:
        if block.kind != _DUPLICATE:
            size, segments = size + block.length, segments + len(block.segments)
    return size, segments


def pack_limit(total_bytes: int, lanes: int) -> int:
    """The most original bytes in a lane's task. A small checkpoint gets smaller packs, so that every lane has one."""
    return min(PACK_BYTES, max(2 * BLOCK_BYTES, total_bytes // lanes))


def packs_of(
    groups: Iterable[BlockGroup], total_bytes: int, lanes: int, max_segments: int = 4 * MAX_BATCH_SEGMENTS
) -> Iterator[list[BlockGroup]]:
    limit = pack_limit(total_bytes, lanes)
    return grouped(groups, lambda group: (size_of(group), load_of(group)[1]), limit, max_segments)


def lanes_with(store: Store, backend: Backend) -> int:
    """How many lanes to run. A bucket gets more than may code at once, since they wait for it most of the time."""
    lanes = backend.lane_count
    return max(lanes, min(3 * lanes, MOST_BUCKET_LANES)) if isinstance(store, ObjectStore) else lanes


def moves_in_place(store: Store, backend: Backend) -> bool:
    """Whether a lane's task is to be one batch, so that a bucket's requests can use the lane's own buffer."""
    return isinstance(store, ObjectStore) and backend.batch_bytes >= PACK_BYTES


def lanes_for(total_bytes: int, available: int) -> int:
    """How many lanes are worth starting. A lane's first use costs its buffers, which may have to be pinned."""
    return min(available, 1 + total_bytes // (8 << 20))


def grouped(
    items: Iterable[T],
    measure: Callable[[T], tuple[int, int]],
    max_bytes: int,
    max_segments: int = MAX_BATCH_SEGMENTS,
) -> Iterator[list[T]]:
    """Yields runs of consecutive items that stay within both limits. `measure` gives an item's (bytes, segments)."""
    group: list[T] = []
    size = segments = 0
    for item in items:
        item_size, item_segments = measure(item)
        if group and (size + item_size > max_bytes or segments + item_segments > max_segments):
            yield group
            group, size, segments = [], 0, 0
        group.append(item)
        size, segments = size + item_size, segments + item_segments
    if group:
        yield group
