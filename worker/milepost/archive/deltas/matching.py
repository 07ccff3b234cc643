"""Matches a checkpoint's tensors with those of an earlier archive: by their names, or by samples of their bytes."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from isal.isal_zlib import crc32

from milepost.archive.components import Component, component_of
from milepost.archive.write.block_source import Cursor
from milepost.format.deltas import Position
from milepost.format.file_tree import Entry
from milepost.format.index import Index
from milepost.tensorfiles.base import Extent

# A smaller tensor would cost more to refer to than to store, so it goes with the bytes around it.
_SMALLEST_TENSOR_BYTES = 64
_SAMPLE_BYTES, _SAMPLE_DIGITS = 1024, 8
_CHANGE_ENTIRELY = {Component.FIRST_MOMENT, Component.SECOND_MOMENT, Component.OTHER_OPTIMIZER_STATE}


class TensorMatch(NamedTuple):
    """Where a tensor was in the earlier archive."""

    earlier: Position
    seems_unchanged: bool


class EarlierTensors:
    """The tensors that some indexes list."""

    def __init__(self, indexes: Sequence[Index]) -> None:
        self._by_key: dict[object, tuple[Position, str]] = {}
        for index in indexes:
            for entry, extents in zip(index.entries, index.extents, strict=True):
                if index.deltas and (text := index.deltas.samples.get(entry.path)):
                    tensors = tensors_of(entry, extents)
                    for number, (tensor, keys) in enumerate(zip(tensors, _keys_of(entry.path, tensors), strict=True)):
                        sample = text[_SAMPLE_DIGITS * number : _SAMPLE_DIGITS * (number + 1)]
                        for key in (*keys, (tensor.length, sample)):
                            self._by_key.setdefault(key, ((entry.path, tensor.offset), sample))

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def match(self, keys: Sequence[object], length: int, sample: str) -> TensorMatch | None:
        found = [*filter(None, map(self._by_key.get, (*keys, (length, sample))))]
        if same := next((position for position, earlier in found if earlier == sample), None):
            return TensorMatch(same, seems_unchanged=True)
        return TensorMatch(found[0][0], seems_unchanged=False) if found else None


class Matcher:
    """The tensors of the checkpoint that is being written. It reads the sample of each when it is first needed."""

    def __init__(
        self, entries: Sequence[Entry], extents: Sequence[Sequence[Extent]], cursor: Cursor, earlier: EarlierTensors
    ) -> None:
        self._entries, self._cursor, self._earlier = entries, cursor, earlier
        self._tensors = [tensors_of(entry, of_entry) for entry, of_entry in zip(entries, extents, strict=True)]
        self._keys: dict[int, list[tuple[object, object]]] = {}
        self._samples: dict[tuple[int, int], str] = {}
        self._match = lru_cache(16)(self._find_match)

    def within(self, entry: int, start: int, end: int) -> Iterator[tuple[Extent, TensorMatch]]:
        """The tensors that overlap a range and that the earlier archive has."""
        tensors = self._tensors[entry] if self._earlier else []
        for number in range(_first_ending_after(tensors, start), len(tensors)):
            if (tensor := tensors[number]).offset >= end:
                return
            if match := self._match(entry, number):
                yield tensor, match

    def saving(self, is_related: bool) -> int:
        """Estimates the bytes that need not be stored. If `is_related`, weights that have changed count for half."""
        total = 0
        for entry, file in enumerate(self._entries):
            for tensor, match in self.within(entry, 0, file.size):
                if match.seems_unchanged:
                    total += tensor.length
                elif is_related and self.is_weights(entry, tensor):
                    total += tensor.length // 2
        return total

    def _find_match(self, entry: int, number: int) -> TensorMatch | None:
        if entry not in self._keys:
            self._keys[entry] = [*_keys_of(self._entries[entry].path, self._tensors[entry])]
        return self._earlier.match(
            self._keys[entry][number], self._tensors[entry][number].length, self._sample(entry, number)
        )

    def is_weights(self, entry: int, tensor: Extent) -> bool:
        """Whether a tensor may stay near its earlier values. Moments do not, and gain nothing from differences."""
        return component_of(self._entries[entry].path, tensor.name or "") not in _CHANGE_ENTIRELY

    def optimizer_state_within(self, entry: int, start: int, end: int) -> list[tuple[int, int]]:
        """The start and end of each stretch of a range that is not weights. Headers go with the tensor after them."""
        tensors, stretches = self._tensors[entry], list[tuple[int, int]]()
        for number in range(min(_first_ending_after(tensors, start), max(len(tensors) - 1, 0)), len(tensors)):
            tensor = tensors[number]
            stop = end if number == len(tensors) - 1 else min(tensor.offset + tensor.length, end)
            if not self.is_weights(entry, tensor):
                stretches.append((stretches.pop()[0] if stretches and stretches[-1][1] == start else start, stop))
            if (start := stop) == end:
                break
        return stretches

    def samples_of(self, entry: int) -> str:
        return "".join(self._sample(entry, number) for number in range(len(self._tensors[entry])))

    def _sample(self, entry: int, number: int) -> str:
        if (entry, number) not in self._samples:
            offset, length, *_ = self._tensors[entry][number]
            size = min(length, _SAMPLE_BYTES)
            # From a third of the way in, since a tensor's first and last rows are often padding.
            self._samples[entry, number] = f"{crc32(self._cursor.peek(entry, offset + (length - size) // 3, size)):08x}"
        return self._samples[entry, number]


def tensors_of(entry: Entry, extents: Sequence[Extent]) -> list[Extent]:
    """The ranges of a file that are matched. A file without tensors counts as one."""
    return [e for e in extents or [Extent(0, entry.size, "uint8")] if e.length >= _SMALLEST_TENSOR_BYTES]


def _first_ending_after(tensors: Sequence[Extent], offset: int) -> int:
    return bisect_right(tensors, offset, key=lambda tensor: tensor.offset + tensor.length)


def _keys_of(path: str, tensors: Sequence[Extent]) -> Iterator[tuple[object, object]]:
    """What identifies each tensor in its file, and in any file. Shards of one tensor go by their order."""
    seen = Counter[tuple[object, ...]]()
    for tensor in tensors:
        seen[kind := (tensor.name, tensor.dtype, tensor.length)] += 1
        yield (path, *kind, seen[kind]), (*kind, seen[kind])
