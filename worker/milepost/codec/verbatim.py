"""A fast path for untyped blocks that would not compress, such as those that Orbax has already compressed.

A lane would store such a block as a header followed by the original bytes. Doing the same here, one block at a time,
keeps the block in the processor's cache and off the GPU's bus, and takes one pass for both checksums.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter

import zstandard
from isal.isal_zlib import crc32, crc32_combine

from milepost.codec.base import Coding, Stored, check_original, check_stored
from milepost.codec.block import Segment, Transform, frame_lengths, header_length, write_header

_SMALLEST_BLOCK = 1 << 20  # Smaller ones are faster in batches.
_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 64, 1024


def is_candidate(segments: Sequence[Segment]) -> bool:
    return len(segments) == 1 and segments[0].transform == Transform.BYTES and segments[0].length >= _SMALLEST_BLOCK


def may_gain(coding: Coding, data: memoryview, compressor: zstandard.ZstdCompressor) -> bool:
    """Whether a sample compresses. Counting its bytes with NumPy would make many threads queue for the GIL."""
    if coding.algorithm == "none":
        return False
    sample = b"".join(_sampler(len(data))(data))
    return len(compressor.compress(sample)) < len(sample)


@lru_cache(16)
def _sampler(length: int) -> Callable[[memoryview], tuple[memoryview, ...]]:
    step = length // _SAMPLE_RUNS
    return itemgetter(*(slice(run * step, run * step + _SAMPLE_RUN_BYTES) for run in range(_SAMPLE_RUNS)))


@lru_cache(16)
def _header_of(length: int, frame_bytes: int) -> tuple[bytes, int]:
    frames = frame_lengths(length, frame_bytes)
    header = bytearray(header_length(1, len(frames)))
    write_header(memoryview(header), [Segment(length, Transform.BYTES)], frames)
    return bytes(header), crc32(header)


def describe(coding: Coding, data: memoryview) -> tuple[memoryview, Stored]:
    """The header to store before these bytes, and the sizes and checksums of the resulting block."""
    length, crc = len(data), crc32(data)
    header, header_crc = _header_of(length, coding.frame_bytes)
    return memoryview(header), Stored(length, len(header) + length, crc, crc32_combine(header_crc, crc, length))


def has_verbatim_size(coding: Coding, block: Stored) -> bool:
    header = header_length(1, -(-block.length // coding.frame_bytes))
    return block.length >= _SMALLEST_BLOCK and block.stored_length == header + block.length


def contents(coding: Coding, block: Stored, stored: memoryview) -> memoryview | None:
    """The checked bytes of a block that `has_verbatim_size`, or None if its header shows that it needs a lane."""
    header, header_crc = _header_of(block.length, coding.frame_bytes)
    if stored[: len(header)].tobytes() != header:
        return None
    crc = crc32(data := stored[len(header) :])
    check_stored([block], [crc32_combine(header_crc, crc, block.length)])
    check_original([block], [crc])
    return data
