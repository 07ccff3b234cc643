"""What a parser finds in a file, and the bounded view through which it reads."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeGuard

MAX_HEADER_BYTES = 256 << 20
MAX_STEPS = 20_000_000
MAX_NAME_LENGTH = 1024
MAX_DIMENSIONS = 64
_STEPS_PER_READ = 4


class Extent(NamedTuple):
    """A run of a file's bytes that holds elements of one type, which has the name that torch gives it."""

    offset: int
    length: int
    dtype: str
    name: str | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Parsed:
    """Extents only steer compression: a file with none, or with wrong ones, is still archived exactly."""

    extents: list[Extent] = field(default_factory=list)
    flaw: str | None = None
    """Why the file is known not to be whole."""


class NotWhole(Exception):
    """The file is of a known format, and part of it is missing."""


class NotUnderstood(Exception):
    """The file may well be whole, but this parser cannot follow it."""


class BeyondLimit(NotUnderstood):
    """Following it would take more time or memory than a file is given."""


class Budget:
    """The work that one file may cause, however often its parts refer to each other.

    A step takes about a microsecond and at most about 64 bytes. A small file gets few, so that many cannot add up.
    """

    def __init__(self, size: int, max_steps: int = MAX_STEPS) -> None:
        self.steps = min(max_steps, 50_000 + 8 * size)
        self._bytes = min(MAX_HEADER_BYTES, 50_000 + 8 * size)

    def spend(self, steps: int, bytes_read: int = 0) -> None:
        self.steps -= steps
        self._bytes -= bytes_read
        if self.steps < 0 or self._bytes < 0:
            raise BeyondLimit


def is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**63


def is_shape(value: Any) -> bool:
    return type(value) in (tuple, list) and len(value) <= MAX_DIMENSIONS and all(map(is_size, value))


class Window:
    """A range of an open file, as the file object that `zipfile` expects. No read goes beyond it, or its budget."""

    def __init__(
        self, file: int | Callable[[int, int], bytes], start: int, size: int, budget: Budget | None = None
    ) -> None:
        """`file` is a descriptor, or a function of the count and the offset."""
        self._pread = partial(os.pread, file) if isinstance(file, int) else file
        self.start, self.size, self.budget = start, size, budget or Budget(size)
        self._position = 0

    def within(self, offset: int, size: int) -> "Window":
        inside = max(0, min(size, self.size - offset)) if offset >= 0 else 0
        return Window(self._pread, self.start + offset, inside, self.budget)

    def read_at(self, offset: int, count: int) -> bytes:
        count = max(0, min(count, self.size - offset)) if offset >= 0 else 0
        self.budget.spend(_STEPS_PER_READ, count)
        return self._pread(count, self.start + offset) if count else b""

    def pieces(self, size: int, overlap: int) -> Iterator[bytes]:
        """All of it, once through, which needs no budget."""
        for offset in range(0, self.size, size):
            yield self._pread(min(size + overlap, self.size - offset), self.start + offset)

    def read(self, count: int = -1) -> bytes:
        data = self.read_at(self._position, self.size if count < 0 else count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True
