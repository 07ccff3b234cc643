"""The stored form of a block, which both back ends read and write. docs/format.md describes it.

A block is up to 4 MiB of one file, as segments of one element type each. A segment is split into planes, and each
plane is cut into frames. The block stores its segments, the stored size of each frame, and then the frames.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.errors import Corrupt

BLOCK_BYTES = 4 << 20
MAX_SEGMENTS = 64
MIN_FRAME_BYTES = 4 << 10
MAX_HEADER_BYTES = 4 + 8 * MAX_SEGMENTS + 4 * (BLOCK_BYTES // MIN_FRAME_BYTES + 3 * MAX_SEGMENTS)


class Transform(IntEnum):
    """How a segment is split into planes. The value is the stored code, and also the element's size."""

    BYTES = 1
    FLOAT16 = 2
    FLOAT32 = 4
    FLOAT64 = 8


class Segment(NamedTuple):
    length: int
    transform: int

    @property
    def planes(self) -> tuple[int, int, int]:
        """The sizes of the three planes: the elements' low bytes, their top mantissa and sign, their exponent."""
        if self.transform == Transform.BYTES:
            return self.length, 0, 0
        count = self.length // self.transform
        return self.length - 2 * count, count, count

    def frame_count(self, frame_bytes: int) -> int:
        return sum(-(-size // frame_bytes) for size in self.planes)


class Header(NamedTuple):
    segments: list[Segment]
    frame_sizes: NDArray[np.uint32]
    length: int


def worth_coding(plain_size: int | NDArray[np.int64]) -> int | NDArray[np.int64]:
    """The largest stored size that repays decoding. A frame that would be larger is stored as it is."""
    return plain_size - plain_size // 32 - 1


def header_length(segments: int, frames: int) -> int:
    return 4 + 8 * segments + 4 * frames


def write_header(out: memoryview, segments: Sequence[Segment], frame_sizes: Sequence[int]) -> None:
    words = [len(segments), *(word for segment in segments for word in segment), *frame_sizes]
    struct.pack_into(f"<{len(words)}I", out, 0, *words)


def read_header(stored: memoryview, original_bytes: int, frame_bytes: int) -> Header:
    """Checks every size, since they become addresses in GPU memory."""
    count = int.from_bytes(stored[:4], "little")
    if not 0 < count <= MAX_SEGMENTS or header_length(count, 0) > len(stored):
        raise Corrupt("a block has an impossible number of segments")
    segments = [Segment(*fields) for fields in struct.iter_unpack("<II", stored[4 : 4 + 8 * count])]
    if any(s.transform not in (1, 2, 4, 8) or s.length % s.transform or not s.length for s in segments):
        raise Corrupt("a block has an impossible segment")
    frames = sum(segment.frame_count(frame_bytes) for segment in segments)
    length = header_length(count, frames)
    if sum(segment.length for segment in segments) != original_bytes or length > len(stored):
        raise Corrupt("a block's segments do not add up to its size")
    sizes = np.frombuffer(stored, "<u4", frames, header_length(count, 0))
    if length + sum(sizes.tolist()) != len(stored):
        raise Corrupt("a block's frames do not add up to its size")
    return Header(segments, sizes, length)


def check_frame_sizes(possible: bool) -> None:
    if not possible:
        raise Corrupt("a frame is empty, or larger than its contents")
