"""What a back end offers to the pipelines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from milepost.codec.block import BLOCK_GROUP_BYTES, Segment, max_stored_size
from milepost.codec.memory import Span
from milepost.errors import Corrupt, Unsupported

# A batch is limited in blocks and segments as well as bytes, which bounds the tables and buffers that it needs.
MAX_BATCH_SEGMENTS = 256


class Coding(NamedTuple):
    algorithm: str
    frame_bytes: int
    reduces: bool = False
    """Whether a writer looks for constants, copies and predictions. A reader need not know."""


class Stored(NamedTuple):
    """A block's size and CRC-32, as it was and as it is stored."""

    length: int
    stored_length: int
    crc: int
    stored_crc: int


class Encoded(NamedTuple):
    data: memoryview
    """The stored blocks, end to end."""
    blocks: list[Stored]


def check_stored(blocks: Sequence[Stored], checksums: list[int]) -> None:
    if checksums != [block.stored_crc for block in blocks]:
        raise Corrupt("a block fails its checksum")


def check_original(blocks: Sequence[Stored], checksums: list[int]) -> None:
    if checksums != [block.crc for block in blocks]:
        raise Corrupt("a block does not decode to the original bytes")


def batch_buffer_bytes(batch_bytes: int) -> int:
    """The stored size of a batch that did not compress at all."""
    size = max_stored_size(max(batch_bytes, BLOCK_GROUP_BYTES)) + batch_bytes // 512 + 64 * MAX_BATCH_SEGMENTS
    return size + -size % 4096


class Lane(ABC):
    """One thread's buffers. Fill `buffer` with a batch of blocks, end to end, and then code it.

    A result is valid until the buffer is filled again. Coding may change what the buffer holds.
    """

    buffer: memoryview

    @abstractmethod
    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded: ...

    @abstractmethod
    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        """Checks the stored bytes before any decoder sees them, and the original bytes afterwards."""


class Move(NamedTuple):
    """Bytes of a decoded batch, and the address at which they are wanted."""

    start: int
    address: int
    length: int


class DeviceLane(Lane):
    """Also codes bytes that lie in its GPU's memory, so that only stored bytes cross the bus."""

    @abstractmethod
    def encode_at(self, coding: Coding, blocks: Sequence[Sequence[Segment]], addresses: Sequence[int]) -> Encoded:
        """As `encode`, for blocks that start at these addresses."""

    @abstractmethod
    def decode_to(self, coding: Coding, blocks: Sequence[Stored], moves: Sequence[Move]) -> None:
        """As `decode`. Nothing is moved unless the whole batch is right."""

    @abstractmethod
    def gather(self, spans: Sequence[Span]) -> memoryview:
        """Fetch small pieces, end to end, into the buffer."""


class Backend(ABC):
    device: Literal["cpu", "cuda"]
    description: str
    lane_count: int
    batch_bytes: int
    """A residual and its base may exceed it."""
    reduces = True
    """Off only to measure what it costs."""
    cpu_slot: AbstractContextManager[object] = nullcontext()
    """Held for bytes that go around the coder. That never sleeps, so more lanes than cores would slow each other."""

    def __init__(self) -> None:
        self._lanes: dict[int, Lane] = {}

    def lane(self, number: int) -> Lane:
        """Lanes are made on first use and then kept."""
        if number not in self._lanes:
            self._lanes[number] = self._new_lane(number)
        return self._lanes[number]

    def lane_on(self, number: int, gpu: int) -> DeviceLane:
        """The lane, working on the memory of this GPU."""
        raise Unsupported(f"the memory of GPU {gpu} cannot be reached from {self.description}")

    @property
    def buffer_bytes(self) -> int:
        return batch_buffer_bytes(self.batch_bytes)

    def coding(self, algorithm: str) -> Coding:
        chosen, frame_bytes = self.framing(algorithm)
        return Coding(chosen, frame_bytes, self.reduces and chosen != "none")

    @abstractmethod
    def framing(self, algorithm: str) -> tuple[str, int]:
        """The algorithm that this back end writes for that one, and the size of its frames."""

    @abstractmethod
    def _new_lane(self, number: int) -> Lane: ...
