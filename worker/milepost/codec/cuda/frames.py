"""Compresses a batch's planes into stored frames, and decompresses them, in GPU memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from milepost.codec.base import Coding
from milepost.codec.block import CELL_BYTES, Header, check_frame_sizes, max_coded_size, squeezed_size
from milepost.codec.cuda.geometry import Geometry, Ints, aligned, starts
from milepost.codec.cuda.nvcomp import ALIGNMENT, Chunks, Coder
from milepost.codec.cuda.stream import Result, Stream
from milepost.errors import Corrupt, Unavailable

_SMALLEST_CODED_FRAME = 256
CODERS = {algorithm: Coder(algorithm) for algorithm in ("deflate", "zstd", "ans")}


def compress(stream: Stream, coding: Coding, shape: Geometry, planes: int) -> tuple[Ints, Ints, Ints]:
    """Returns three arrays: each stored frame's address, its size, and the number of cells left out of it."""
    coder, sources = CODERS.get(coding.algorithm), planes + shape.frame_offsets
    if coder is None or not len(sources):
        return sources, shape.frame_sizes, np.zeros_like(sources)
    promising, left_out = _scan(stream, sources, shape.frame_sizes, coding.reduces)
    if coding.algorithm == "zstd":  # Zstd also finds repeats, which a sample's entropy does not show.
        promising = shape.is_last_plane
    sizes = squeezed_size(shape.frame_sizes, left_out) if left_out.any() else shape.frame_sizes.copy()
    tried = np.flatnonzero((sizes >= _SMALLEST_CODED_FRAME) & promising)
    if not len(tried):
        return sources, sizes, left_out
    count, plain_sizes = len(tried), sizes[tried]
    largest = int(plain_sizes.max())
    slot = -(-coder.max_output(largest) // ALIGNMENT) * ALIGNMENT
    slots = stream.memory("coded", slot * count) + slot * np.arange(count)
    pointers, lengths, outputs = map(stream.share, (sources[tried], plain_sizes, slots))
    results, statuses = stream.reserve(count, np.int64), stream.reserve(count, np.int32)
    with stream.scratch(coder.scratch_bytes(True, count, largest, stream.handle)) as scratch:
        plain, coded = Chunks(pointers, lengths), Chunks(outputs, results.address)
        coder.compress(plain, coded, count, largest, scratch, statuses.address, stream.handle)
        coded_sizes, codes = stream.receive(results, statuses)
    if codes.any():
        raise Unavailable(f"nvCOMP could not compress a frame (status {codes.max()})")
    gains = coded_sizes <= max_coded_size(plain_sizes)
    sources[tried[gains]], sizes[tried[gains]] = slots[gains], coded_sizes[gains]
    return sources, sizes, left_out


def _scan(stream: Stream, addresses: Ints, sizes: Ints, squeezes: bool) -> tuple[NDArray[np.bool_], Ints]:
    """Squeezes the frames if asked. Returns whether each looks compressible, and how many cells were left out."""
    results = stream.reserve(len(sizes), np.bool_), stream.reserve(len(sizes), np.int64)
    tables = stream.share(addresses), stream.share(sizes)
    stream.run("scan_frames", (len(sizes),), *tables, squeezes, *(result.address for result in results))
    promising, left_out = stream.receive(*results)
    return promising, left_out.copy()


def decompress(
    stream: Stream, coding: Coding, shape: Geometry, headers: Sequence[Header], data: int, planes: int
) -> list[Result]:
    """Queues the decoding of the stored blocks at `data` into `planes`. Returns statuses, which are 0 for success."""
    if not len(shape.frame_sizes):
        return []
    sizes = np.concatenate([header.frame_sizes for header in headers], dtype=np.int64)
    left_out = np.concatenate([header.left_out for header in headers], dtype=np.int64)
    plain_sizes, frames, squeezed = shape.frame_sizes, planes + shape.frame_offsets, np.flatnonzero(left_out)
    if len(squeezed):
        plain_sizes = squeezed_size(plain_sizes, left_out)
        check_frame_sizes(bool((np.maximum(plain_sizes, CELL_BYTES * left_out) <= shape.frame_sizes).all()))
    check_frame_sizes(sizes.min() > 0 and (plain_sizes - sizes).min() >= 0)
    coded = np.flatnonzero(sizes != plain_sizes)
    # Plain frames go straight to their planes, and coded ones to the aligned addresses that nvCOMP needs.
    targets = frames.copy()
    targets[coded] = stream.memory("coded", shape.planes_bytes) + starts(aligned(sizes[coded], ALIGNMENT))
    move(stream, data + shape.stored_offsets(sizes), targets, sizes)
    statuses = []
    if len(coded):
        statuses.append(_decode(stream, coding, targets[coded], sizes[coded], frames[coded], plain_sizes[coded]))
    if len(squeezed):
        statuses.append(stream.reserve(len(squeezed), np.bool_))
        table = np.array([frames[squeezed], shape.frame_sizes[squeezed], left_out[squeezed]]).T
        stream.run("expand_frames", (len(squeezed),), stream.share(table), statuses[-1].address)
    return statuses


def _decode(stream: Stream, coding: Coding, inputs: Ints, sizes: Ints, outputs: Ints, plain_sizes: Ints) -> Result:
    coder, count = CODERS.get(coding.algorithm), len(inputs)
    if coder is None:
        raise Corrupt("a frame is shorter than its contents")
    tables = [*map(stream.share, (inputs, sizes, outputs, plain_sizes))]
    results, statuses = stream.reserve(count, np.int64), stream.reserve(count, np.int32)
    with stream.scratch(coder.scratch_bytes(False, count, int(plain_sizes.max()), stream.handle)) as scratch:
        coded_chunks, plain_chunks = Chunks(*tables[:2]), Chunks(*tables[2:])
        coder.decompress(coded_chunks, plain_chunks, count, scratch, results.address, statuses.address, stream.handle)
    return statuses


def move(stream: Stream, sources: Ints, targets: Ints, sizes: Ints) -> None:
    stream.launch("move_bytes", np.array([sources, targets, sizes]).T, columns=4)
