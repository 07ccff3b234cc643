"""Copies ranges of an archive's files into other files, enough at a time to keep every lane busy."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from milepost.archive.read.holes import write_with_holes
from milepost.archive.read.memory_reader import MemoryReader, Wanted
from milepost.codec.base import Backend
from milepost.codec.memory import span_of
from milepost.lanes import Advance, run_lanes
from milepost.stores.files import opened

_ROUND_BYTES = 512 << 20


class _Range(NamedTuple):
    wanted: Wanted
    data: memoryview
    file: Path
    offset: int


class Gatherer:
    def __init__(self, reader: MemoryReader, backend: Backend, advance: Advance) -> None:
        self._reader, self._backend, self._advance = reader, backend, advance
        self._buffer = self._free = np.empty(_ROUND_BYTES, np.uint8).data
        self._ranges: list[_Range] = []

    def copy(self, path: str, offset: int, length: int, file: Path, file_offset: int) -> None:
        """The file must exist. It has the bytes after the next `flush`."""
        if file.stat().st_size < file_offset + length:  # Zeros at its end are not written.
            os.truncate(file, file_offset + length)
        while length:
            if not self._free:
                self.flush()
            data, self._free = self._free[:length], self._free[length:]
            self._ranges.append(_Range(Wanted(path, offset, span_of(data)), data, file, file_offset))
            offset, file_offset, length = offset + len(data), file_offset + len(data), length - len(data)

    def flush(self) -> None:
        self._reader.fill(self._backend, [found.wanted for found in self._ranges])
        run_lanes(min(self._backend.lane_count, len(self._ranges)), self._ranges, self._write)
        self._free, self._ranges = self._buffer, []

    def _write(self, _: int, found: _Range) -> None:
        with opened(found.file, os.O_RDWR | os.O_NOFOLLOW) as descriptor:
            write_with_holes(descriptor, found.data, found.offset)
        self._advance(len(found.data))
