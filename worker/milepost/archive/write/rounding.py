"""Presents a checkpoint with some of its tensors rounded to fewer mantissa bits, without writing it to a disk.

Only those tensors' bytes change, and the CRC-32s that a torch.save zip has of them.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32, crc32_combine
from numpy.typing import NDArray

from milepost.archive.write.range_readers import RangeReader, Read
from milepost.codec.block import BLOCK_BYTES
from milepost.tensorfiles import torch_save, zips
from milepost.tensorfiles.base import Extent, NotUnderstood, Window

Words = NDArray[Any]
WIDTHS = {"bfloat16": 2, "float16": 2, "float32": 4}
MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23}
_TILE_ELEMENTS = 128 << 10
_CRC_BYTES = 4


class Rounding(NamedTuple):
    """How to round one tensor."""

    extent: Extent
    bits: int
    """How many mantissa bits stay."""
    weights: frozenset[str] = frozenset()
    """For fp32 masters, the 16-bit dtypes to which they must convert as they did before."""

    def apply(self, data: memoryview) -> None:
        """Rounds whole elements in place."""
        words = np.frombuffer(data, f"<u{WIDTHS[self.extent.dtype]}")
        for start in range(0, len(words), _TILE_ELEMENTS):
            self._round(words[start : start + _TILE_ELEMENTS])

    def _round(self, words: Words) -> None:
        """Rounds to nearest, with ties to even. Zeros, infinities and NaNs stay, and no other value becomes one."""
        mantissa, sign = MANTISSA_BITS[self.extent.dtype], 1 << 8 * words.itemsize - 1
        dropped, infinity = mantissa - self.bits, sign - (1 << mantissa)
        unit, old = 1 << dropped, words & sign - 1
        new = np.minimum(np.maximum(old, unit), infinity - unit)
        new += (new >> dropped & 1) + (unit // 2 - 1)
        new &= sign - unit
        np.copyto(new, old, where=old - 1 >= infinity - 1)  # Zero wraps around.
        if self.weights and len(wrong := np.flatnonzero(self._changes_weights(old, new))):
            # The neighbour on the value's other side gives the same weight, except at the ends of a dtype's range.
            other = np.where(new[wrong] > old[wrong], new[wrong] - unit, new[wrong] + unit)
            is_bad = self._changes_weights(old[wrong], other) | (other - 1 >= infinity - 1)
            new[wrong] = np.where(is_bad, old[wrong], other)
        words &= sign
        words |= new

    def _changes_weights(self, old: Words, new: Words) -> NDArray[np.bool_]:
        """Where two fp32 magnitudes may convert to different weights."""
        changes = np.zeros(len(old), bool)
        if "bfloat16" in self.weights:
            # A master must not become a tie either, since not every converter breaks ties towards even.
            changes |= (_to_bfloat16(old) != _to_bfloat16(new)) | (new & 0xFFFF == 0x8000)
        if "float16" in self.weights:
            with np.errstate(all="ignore"):
                changes |= old.view("<f4").astype("<f2") != new.view("<f4").astype("<f2")
        changes &= old != new
        return changes


def _to_bfloat16(words: Words) -> Words:
    rounded: Words = words + (0x7FFF + (words >> 16 & 1)) >> 16
    return rounded


class _RoundedTensor:
    """A tensor that is being rounded. It remembers the CRC-32s of the ranges that were read, to combine them later."""

    def __init__(self, rounding: Rounding) -> None:
        self.rounding, self.start, self.end = rounding, rounding.extent.offset, sum(rounding.extent[:2])
        self.ranges: dict[int, tuple[int, int]] = {}
        """The end and the CRC-32 of each range, by its start."""
        self.lock = threading.Lock()


class _Checksum(NamedTuple):
    """A place where a zip has the CRC-32 of a rounded tensor."""

    offset: int
    old: int
    tensor: _RoundedTensor


class RoundedReader(RangeReader):
    """Reads a checkpoint with these roundings. `fill` raises NotUnderstood or NotWhole if it cannot follow a zip."""

    def __init__(
        self,
        original: RangeReader,
        roundings: Mapping[str, Sequence[Rounding]],
        containers: Mapping[str, Sequence[tuple[int, int]]],
    ) -> None:
        """`containers` has the (start, end) of each zip or safetensors image in those files. Both are in order."""
        self._original, self._containers = original, containers
        self._tensors = {path: [*map(_RoundedTensor, of_file)] for path, of_file in roundings.items()}
        self._checksums: dict[tuple[str, int], list[_Checksum]] = {}
        self._files = {entry.path: entry for entry in original.entries}
        self.entries, self.extents, self.version = original.entries, original.extents, original.version

    def check_unchanged(self) -> None:
        self._original.check_unchanged()

    def fill(self, reads: Sequence[Read]) -> None:
        self._original.fill(reads)
        reads = [read for read in reads if read.path in self._tensors]
        checksums = [(read, checksum) for read in reads for checksum in self._checksums_in(read)]
        for read in reads:
            self._round(read)
        for read, (offset, _, tensor) in checksums:
            _overwrite(read, offset, self._crc_of(read.path, tensor).to_bytes(_CRC_BYTES, "little"))

    def _tensors_in(self, path: str, start: int, end: int) -> list[_RoundedTensor]:
        tensors = self._tensors[path]
        first = bisect_right(tensors, start, key=lambda tensor: tensor.end)
        return tensors[first : bisect_right(tensors, end - 1, key=lambda tensor: tensor.start)]

    def _round(self, read: Read) -> None:
        path, offset, target = read
        for tensor in self._tensors_in(path, offset, offset + len(target)):
            start, end = max(tensor.start, offset), min(tensor.end, offset + len(target))
            data, width = target[start - offset : end - offset], WIDTHS[tensor.rounding.extent.dtype]
            first, last = start - (start - tensor.start) % width, end + (tensor.start - end) % width
            if (first, last) == (start, end):
                tensor.rounding.apply(data)
            else:  # The read cuts an element in two.
                self._original.fill([Read(path, first, whole := memoryview(bytearray(last - first)))])
                tensor.rounding.apply(whole)
                data[:] = whole[start - first : end - first]
            if end > tensor.ranges.get(start, (start, 0))[0]:
                tensor.ranges[start] = end, crc32(data)

    def _crc_of(self, path: str, tensor: _RoundedTensor) -> int:
        """The CRC-32 of the rounded tensor. It reads whatever of it this process has not read yet."""
        with tensor.lock:
            crc, position, starts = 0, tensor.start, [*sorted(tensor.ranges.copy()), tensor.end]
            while position < tensor.end:
                if position not in tensor.ranges:
                    end = min(starts[bisect_right(starts, position)], position + BLOCK_BYTES)
                    self._original.fill([read := Read(path, position, memoryview(bytearray(end - position)))])
                    self._round(read)
                end, of_range = tensor.ranges[position]
                crc, position = crc32_combine(crc, of_range, end - position), end
            tensor.ranges = {tensor.start: (tensor.end, crc)}
            return int(crc)

    def _checksums_in(self, read: Read) -> Iterator[_Checksum]:
        """The CRC-32s that lie in a read, which must still have the original's bytes."""
        path, start, end = read.path, read.offset, read.offset + len(read.target)
        if any(tensor.start <= start and end <= tensor.end for tensor in self._tensors_in(path, start, start + 1)):
            return
        containers, window = self._containers[path], self._window_over(read)
        for number in range(bisect_right(containers, start, key=lambda container: container[1]), len(containers)):
            first, last = containers[number]
            if first >= end:
                break
            if (known := self._checksums.get((path, first))) is None:
                found = _checksums_of(window.within(first, last - first), self._tensors_in(path, first, last))
                known = self._checksums[path, first] = sorted(found, key=lambda checksum: checksum.offset)
            edges = (bisect_right(known, at, key=lambda c: c.offset) for at in (start - _CRC_BYTES, end - 1))
            for checksum in known[slice(*edges)]:
                if int.from_bytes(window.read_at(checksum.offset, _CRC_BYTES), "little") != checksum.old:
                    raise NotUnderstood
                yield checksum

    def _window_over(self, read: Read) -> Window:
        """The read's file. It takes what it can from the read, since an archive would decode a block each time."""
        original = self._original.window(self._files[read.path])

        def pread(count: int, offset: int) -> bytes:
            if 0 <= (start := offset - read.offset) <= len(read.target) - count:
                return bytes(read.target[start : start + count])
            return original.read_at(offset, count)

        return Window(pread, 0, original.size)


def _checksums_of(container: Window, tensors: list[_RoundedTensor]) -> Iterator[_Checksum]:
    if not tensors or container.read_at(0, len(zips.ZIP_MAGIC)) != zips.ZIP_MAGIC:
        return
    members = sorted(zips.members_in_directory(container), key=lambda pair: pair[0].header_offset)
    for tensor in tensors:
        start = tensor.start - container.start
        member, entry = members[bisect_right(members, start, key=lambda pair: pair[0].header_offset) - 1]
        if member.file_size != tensor.end - tensor.start or start > member.header_offset + torch_save.LONGEST_HEADER:
            raise NotUnderstood
        for offset in zips.crc_offsets(member, entry, start):
            yield _Checksum(container.start + offset, member.CRC, tensor)


def _overwrite(read: Read, offset: int, data: bytes) -> None:
    """Writes as much of the bytes at this offset of the file as lies in the read."""
    start, end = max(offset, read.offset), min(offset + len(data), read.offset + len(read.target))
    read.target[start - read.offset : end - read.offset] = data[start - offset : end - offset]
