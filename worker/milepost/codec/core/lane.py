"""Codes blocks on one CPU core, with the compiled core."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from itertools import chain

from milepost.codec.base import BatchSegments, Coding, Encoded, Stored
from milepost.codec.block import Fault, segment_words
from milepost.codec.core.structures import CoderSettings, LibraryCall, MeasurementCursor
from milepost.codec.deltas import NO_BASE, Bases, Comparison, HostLane, Likeness
from milepost.codec.frames import FrameCoder
from milepost.codec.memory import allocate, span_of, view_at
from milepost.codec.statistics import Measurement
from milepost.errors import Corrupt, MilepostError

# The enums and `struct block` of block.h.
_ALGORITHMS = ["none", "zstd", "deflate", "ans"]
_COMPRESS_UNTYPED, _DECOMPRESS = 1, 2
_FAULTS = dict(enumerate(Fault, 2))
_BLOCK_FIELDS = 6
Places = Sequence[tuple[int, int]]
"""For each block, the descriptor of the file for its original bytes, or -1, and their offset."""


class CoreLane(HostLane):
    """Codes a batch in one call, without the GIL. The core calls back only for frames that need a general library."""

    def __init__(self, core: ctypes.CDLL, buffer_bytes: int) -> None:
        self._core, self._frames = core, _LibraryFrames()
        self.buffer, self._output = allocate(buffer_bytes), allocate(buffer_bytes)
        self._scratch, self._address = allocate(core.milepost_scratch_bytes()), span_of(self.buffer).address
        self._settings = CoderSettings(library=LibraryCall(self._frames.answer), scratch=span_of(self._scratch).address)
        self._own_output = span_of(self._output).address, buffer_bytes

    def encode(self, coding: Coding, blocks: BatchSegments, measurement: Measurement) -> Encoded:
        addresses = [self._address]
        for segments in blocks:
            addresses.append(addresses[-1] + sum(segment.length for segment in segments))
        self._check_inside_buffer(addresses.pop())
        return self.encode_on_host(coding, blocks, addresses, measurement)

    def encode_on_host(
        self, coding: Coding, blocks: BatchSegments, addresses: Sequence[int], measurement: Measurement
    ) -> Encoded:
        return self._encode(coding, blocks, [(address, 0) for address in addresses], measurement)

    def encode_deltas(
        self, coding: Coding, blocks: BatchSegments, starts: Sequence[int], bases: Bases, measurement: Measurement
    ) -> Encoded:
        pairs = [(self._address + start, self._address_of(base)) for start, base in zip(starts, bases, strict=True)]
        return self._encode(coding, blocks, pairs, measurement)

    def _encode(
        self, coding: Coding, blocks: BatchSegments, addresses: Sequence[tuple[int, int]], measurement: Measurement
    ) -> Encoded:
        """`addresses` has those of each block and of its base."""
        rows = array("Q", [field for address, base in addresses for field in (address, 0, 0, 0, 0, base)])
        headers = array("I", [word for segments in blocks for word in segment_words(segments)])
        settings, self._settings.measurement = (
            self._settings_for(coding, self._own_output),
            MeasurementCursor.of(measurement),
        )
        self._check(self._core.milepost_encode(settings, rows.buffer_info()[0], len(blocks), headers.buffer_info()[0]))
        stored = _stored_in(rows)
        return Encoded(self._output[: sum(block.stored_length for block in stored)], stored)

    def encode_files(
        self, coding: Coding, blocks: BatchSegments, places: Places, pack: int, measurement: Measurement
    ) -> list[Stored] | None:
        """Reads and encodes any number of blocks, and writes them as the file `pack`.

        Raises OSError if that write fails. After any other failure it returns None, and the usual way will show why.
        """
        rows = array("Q", [field for of_block in blocks for field in (0, sum(s.length for s in of_block), 0, 0, 0, 0)])
        headers, table = array("I", chain.from_iterable(map(segment_words, blocks))), array("q", chain(*places))
        settings, self._settings.measurement = (
            self._settings_for(coding, self._own_output),
            MeasurementCursor.of(measurement),
        )
        tables = len(blocks), headers.buffer_info()[0], table.buffer_info()[0]
        status = self._core.milepost_encode_files(settings, rows.buffer_info()[0], *tables, pack, self._address)
        return None if self._unless_write_failed(status) else _stored_in(rows)

    def decode_files(self, coding: Coding, blocks: Sequence[Stored], places: Places, pack: int, offset: int) -> int:
        """Decodes the blocks that lie in the file `pack` from this offset on, and writes them to their places.

        Returns how many it has finished, and leaves the others to the usual way. Raises OSError if a write fails.
        """
        rows, table = array("Q", [field for block in blocks for field in (0, *block, 0)]), array("q", chain(*places))
        tables = rows.buffer_info()[0], len(blocks), table.buffer_info()[0]
        settings = self._settings_for(coding, self._own_output)
        return self._unless_write_failed(
            self._core.milepost_decode_files(settings, *tables, pack, offset, self._address)
        )

    def _unless_write_failed(self, result: int) -> int:
        if self._frames.errors and not isinstance(error := self._frames.errors.pop(), MilepostError):
            raise error
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    def compare(self, comparisons: Sequence[Comparison]) -> list[Likeness]:
        rows, results = array("Q"), array("f", bytes(12 * len(comparisons)))
        for start, base, length, width in comparisons:
            rows.extend((self._address + start, self.base_address + base, length, width))
        self._core.milepost_compare(rows.buffer_info()[0], len(comparisons), results.buffer_info()[0])
        return [Likeness(*results[row : row + 3]) for row in range(0, len(results), 3)]

    def load_bases(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, at: int) -> None:
        self._decode(coding, blocks, bases, (self.base_address + at, len(self.base_area) - at))

    def decode_deltas(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, want_data: bool) -> memoryview:
        return self._output[: self._decode(coding, blocks, bases, self._own_output)]

    def _decode(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, output: tuple[int, int]) -> int:
        rows, address, length = array("Q"), self._address, 0
        for block, base in zip(blocks, bases, strict=True):
            rows.extend((address, *block, self._address_of(base)))
            address, length = address + block.stored_length, length + block.length
        self._check_inside_buffer(address)
        self._check(self._core.milepost_decode(self._settings_for(coding, output), rows.buffer_info()[0], len(blocks)))
        return length

    def _address_of(self, base: int) -> int:
        return 0 if base == NO_BASE else self.base_address + base

    def _settings_for(self, coding: Coding, output: tuple[int, int]) -> int:
        """`output` is the address and the size of the memory for the results."""
        settings, self._frames.algorithm = self._settings, coding.algorithm
        settings.out, settings.room = output
        settings.algorithm = _ALGORITHMS.index(coding.algorithm)
        settings.frame_bytes, settings.reduces = coding.frame_bytes, coding.reduces
        return ctypes.addressof(settings)

    def _check_inside_buffer(self, end: int) -> None:
        if end > self._address + len(self.buffer):
            raise Corrupt(Fault.NO_ROOM)

    def _check(self, status: int) -> None:
        if status:
            raise Corrupt(_FAULTS[status]) if status in _FAULTS else self._frames.errors.pop()


def _stored_in(rows: "array[int]") -> list[Stored]:
    return [Stored(*rows[row + 1 : row + 5]) for row in range(0, len(rows), _BLOCK_FIELDS)]


class _LibraryFrames:
    """Answers the core's `library_call`. An exception cannot pass through C, so it waits in `errors`."""

    def __init__(self) -> None:
        self._coder, self.algorithm, self.errors = FrameCoder(), "none", list[BaseException]()

    def answer(self, request: int, source: int, size: int, target: int, room: int) -> int:
        try:
            data, out = view_at(source, size), view_at(target, room)
            if request == _DECOMPRESS:
                self._coder.decompress(self.algorithm, data, out)
                return room
            coded = self._coder.compress(self.algorithm, data, has_repeats=request == _COMPRESS_UNTYPED)
            if len(coded) > room:
                return 0
            out[: len(coded)] = coded
            return len(coded)
        except BaseException as error:
            self.errors.append(error)
            return -1
