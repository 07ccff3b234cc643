"""The interface of a lane that codes blocks against bases: the decoded bytes of other blocks."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol, cast

from milepost.codec.base import Backend, BatchSegments, Coding, Encoded, FileLane, Lane, Stored
from milepost.codec.block import BLOCK_BYTES
from milepost.codec.memory import allocate, span_of
from milepost.codec.statistics import Measurement
from milepost.stores.buffers import Buffer

MAX_CHAIN = 3
"""How many bases a block may need. The most is for unchanged masters: their residual, its bf16, and that one's base."""
NO_BASE = -1
Bases = Sequence[int]
"""For each block of a batch, where its base starts in the lane's area for bases, or `NO_BASE`."""


class Comparison(NamedTuple):
    """Bytes in a lane's buffer, and their base. `width` is that of their floats, or 0 if only equality matters."""

    start: int
    base: int
    length: int
    width: int


class Likeness(NamedTuple):
    """The result of a comparison. Every byte is compared, and the sizes are estimated from a sample."""

    differs: float
    plain_bits: float
    difference_bits: float
    """The bits that an element's top 16 would take in each way."""


def room_for_bases(batch_bytes: int) -> int:
    return max(batch_bytes, MAX_CHAIN * BLOCK_BYTES)


def base_area_bytes(buffer_bytes: int) -> int:
    """A block's worth is added, so that even a forged block reads nothing beyond the area."""
    return room_for_bases(buffer_bytes) + BLOCK_BYTES


class DeltaLane(FileLane, Protocol):
    """A lane with a second area of memory, which holds decoded bases for any number of batches."""

    def load_bases(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, at: int) -> None:
        """Decodes the batch in the buffer to this offset of the area."""

    def compare(self, comparisons: Sequence[Comparison]) -> list[Likeness]: ...

    def encode_deltas(
        self, coding: Coding, blocks: BatchSegments, starts: Sequence[int], bases: Bases, measurement: Measurement
    ) -> tuple[Buffer, list[Stored]]:
        """Encodes blocks that start at these offsets of the buffer."""

    def decode_deltas(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, want_data: bool) -> Buffer: ...


def delta_lane(backend: Backend, number: int) -> DeltaLane:
    return cast(DeltaLane, backend.for_deltas().file_lane(number))


class HostLane(Lane):
    """A lane on a CPU, which is also a `DeltaLane`."""

    @cached_property
    def base_area(self) -> memoryview:
        return allocate(base_area_bytes(len(self.buffer)))

    @cached_property
    def base_address(self) -> int:
        return span_of(self.base_area).address

    @abstractmethod
    def load_bases(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, at: int) -> None: ...

    @abstractmethod
    def compare(self, comparisons: Sequence[Comparison]) -> list[Likeness]: ...

    @abstractmethod
    def encode_deltas(
        self, coding: Coding, blocks: BatchSegments, starts: Sequence[int], bases: Bases, measurement: Measurement
    ) -> Encoded: ...

    @abstractmethod
    def decode_deltas(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, want_data: bool) -> memoryview: ...

    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        return self.decode_deltas(coding, blocks, [NO_BASE] * len(blocks), want_data)
