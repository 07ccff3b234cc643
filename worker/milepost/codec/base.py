"""What a back end offers to the pipelines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from milepost.codec.block import MAX_HEADER_BYTES, Segment
from milepost.policy.models import Algorithm

# A batch is limited in blocks and segments as well as bytes, which bounds the tables and buffers that it needs.
MAX_BATCH_SEGMENTS = 256


class Coding(NamedTuple):
    algorithm: str
    frame_bytes: int


class Encoded(NamedTuple):
    data: memoryview
    """The stored blocks, end to end."""
    sizes: list[int]
    checksums: list[int]
    """The CRC-32 of each block's original bytes."""


class Decoded(NamedTuple):
    data: memoryview
    checksums: list[int]


class Lane(ABC):
    """One thread's buffers. Fill `buffer` with a batch of blocks, end to end, and then code it.

    A result is valid until the buffer is filled again.
    """

    buffer: memoryview

    @abstractmethod
    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded: ...

    @abstractmethod
    def decode(self, coding: Coding, sizes: Sequence[tuple[int, int]], want_data: bool) -> Decoded:
        """`sizes` holds each block's stored and original size. The caller has checked the stored bytes."""


class Backend(ABC):
    device: Literal["cpu", "cuda"]
    description: str
    lane_count: int
    batch_bytes: int

    def __init__(self) -> None:
        self._lanes: dict[int, Lane] = {}

    def lane(self, number: int) -> Lane:
        """Lanes are made on first use and then kept, because pinned memory is slow to get."""
        if number not in self._lanes:
            self._lanes[number] = self._new_lane(number)
        return self._lanes[number]

    @property
    def buffer_bytes(self) -> int:
        """Room for a batch that did not compress at all."""
        return self.batch_bytes + self.batch_bytes // 512 + 32 * MAX_BATCH_SEGMENTS + MAX_HEADER_BYTES

    @abstractmethod
    def coding(self, algorithm: Algorithm) -> Coding:
        """How this back end writes the algorithm."""

    @abstractmethod
    def _new_lane(self, number: int) -> Lane: ...
