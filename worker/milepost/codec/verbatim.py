"""Blocks of untyped bytes that would gain nothing, such as those that Orbax has already compressed.

A lane would store such a block as a header and its own bytes. Doing the same here, one block at a time, keeps it in the
processor's cache, off the GPU's bus, and down to one pass for both checksums.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import zstandard
from isal.isal_zlib import crc32, crc32_combine

from milepost.codec.base import Coding, Stored, check_original, check_stored
from milepost.codec.block import Segment, Transform, frame_lengths, header_length, write_header

_SMALLEST_BLOCK = 1 << 20  # Smaller ones are faster in batches.
_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 64, 1024


def is_candidate(segments: Sequence[Segment]) -> bool:
    return len(segments) == 1 and segments[0].transform == Transform.BYTES and segments[0].length >= _SMALLEST_BLOCK


def may_gain(coding: Coding, data: memoryview) -> bool:
    """By one call on a sample. Counting its bytes with NumPy made 16 threads queue for the GIL."""
    if coding.algorithm == "none":
        return False
    runs = np.frombuffer(data, np.uint8, len(data) - len(data) % _SAMPLE_RUNS).reshape(_SAMPLE_RUNS, -1)
    sample = runs[:, :_SAMPLE_RUN_BYTES].tobytes()
    return len(zstandard.compress(sample, 1)) < len(sample)


@lru_cache(16)
def header_of(length: int, frame_bytes: int) -> memoryview:
    frames = frame_lengths(length, frame_bytes)
    header = memoryview(bytearray(header_length(1, len(frames))))
    write_header(header, [Segment(length, Transform.BYTES)], frames)
    return header.toreadonly()


def describe(header: memoryview, data: memoryview) -> Stored:
    crc = crc32(data)
    return Stored(len(data), len(header) + len(data), crc, crc32_combine(crc32(header), crc, len(data)))


def has_the_size(coding: Coding, block: Stored) -> bool:
    header = header_length(1, -(-block.length // coding.frame_bytes))
    return block.length >= _SMALLEST_BLOCK and block.stored_length == header + block.length


def contents(coding: Coding, blocks: Sequence[Stored], stored: memoryview) -> memoryview | None:
    """The checked bytes of a batch that is one such block. None if it takes a lane to decode it."""
    if len(blocks) != 1 or not has_the_size(coding, blocks[0]):
        return None
    header = header_of(blocks[0].length, coding.frame_bytes)
    if stored[: len(header)].tobytes() != header.tobytes():
        return None
    found = describe(header, data := stored[len(header) :])
    check_stored(blocks, [found.stored_crc])
    check_original(blocks, [found.crc])
    return data
