"""Streams stored tensors into a safetensors file, casting or averaging them on the way."""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.archive.chunking import grouped
from milepost.archive.read.memory_reader import Wanted
from milepost.archive.tensors.casting import bits_of, cast, values_of
from milepost.archive.tensors.files import ArchiveTensors
from milepost.archive.tensors.output import new_file
from milepost.archive.tensors.reading import Box, read_boxes, slabs
from milepost.archive.tensors.stored import StoredTensor
from milepost.codec.base import Move
from milepost.codec.memory import Span
from milepost.errors import Unsupported
from milepost.format.file_tree import Entry
from milepost.lanes import Advance
from milepost.tensorfiles import safetensors
from milepost.tensorfiles.tensor_views import Shape, in_order

# This many elements are joined or averaged at a time, which takes at most 20 bytes for each.
SLAB_ELEMENTS = 32 << 20
_CAST_ELEMENTS = 256 << 10  # so that the intermediate arrays stay in the processor's cache


class OutputTensor(NamedTuple):
    """A tensor to write: the mean of its sources, which have one shape, in this dtype."""

    name: str
    dtype: str
    sources: Sequence[StoredTensor]
    """Its tensor in the first archive, and in each further one if it is averaged."""

    @property
    def shape(self) -> Shape:
        return self.sources[0].shape

    @property
    def width(self) -> int:
        return safetensors.element_bytes(self.dtype) or 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.width


class _Placed(NamedTuple):
    """A tensor, and its offset in the new file."""

    tensor: OutputTensor
    offset: int


_Write = Callable[[_Placed, int, NDArray[Any]], None]
"""Writes elements of a tensor from this index on. They are the bits of its one source, or the sum of several."""


class SafetensorsFile:
    """A file that is yet to be written. The widest dtypes come first, so that every tensor is aligned."""

    def __init__(self, archives: Sequence[ArchiveTensors], tensors: Sequence[OutputTensor], **metadata: str) -> None:
        self._archives, self.tensors = archives, sorted(tensors, key=lambda tensor: -tensor.width)
        if any(tensor.name == "__metadata__" for tensor in tensors):
            raise Unsupported("the tensor __metadata__ has a name that safetensors keeps for itself; leave it out")
        self.header = safetensors.header_for(((t.name, t.dtype, t.shape, t.size) for t in self.tensors), **metadata)
        self.size = len(self.header) + sum(tensor.size for tensor in tensors)

    def write(self, root: Path, entry: Entry, advance: Advance) -> None:
        """Writes the file durably. It must not exist."""

        def write(placed: _Placed, index: int, elements: NDArray[Any]) -> None:
            tensor = placed.tensor
            data = _converted(tensor, elements).view(np.uint8).data
            write_bytes(placed.offset + index * tensor.width, data)
            advance(len(data))

        offset, in_runs, others = len(self.header), list[_Placed](), list[_Placed]()
        for tensor in filter(lambda tensor: tensor.size, self.tensors):
            is_direct = len(tensor.sources) == 1 and tensor.sources[0].is_in_runs
            (in_runs if is_direct else others).append(_Placed(tensor, offset))
            offset += tensor.size
        writes = 1 + len(others) + sum(len(tensor.sources[0].pieces) for tensor, _ in in_runs)
        with new_file(root, entry._replace(size=self.size), writes) as write_bytes:
            write_bytes(0, memoryview(self.header))
            _RunCopier(in_runs, write).copy(self._archives[0])
            for window in grouped(_slabs_of(others), lambda slab: (math.prod(map(len, slab[2][0])), 0), SLAB_ELEMENTS):
                self._write_slabs(window, write)

    def _write_slabs(self, window: list[tuple[_Placed, int, list[Box]]], write: _Write) -> None:
        results: dict[int, NDArray[Any]] = {}
        for which, archive in enumerate(self._archives):
            having = {n: (p.tensor, boxes[which]) for n, (p, _, boxes) in enumerate(window) if which < len(boxes)}
            arrays = read_boxes(archive, [(tensor.sources[which], box) for tensor, box in having.values()])
            for number, (tensor, _) in having.items():
                bits = arrays.pop(0).reshape(-1)
                if len(tensor.sources) == 1:
                    results[number] = bits
                    continue
                # -0.0 is the one start that changes no sum, not even that of negative zeros.
                total = results[number] = results[number] if which else np.full(len(bits), -0.0)
                with np.errstate(all="ignore"):
                    for part in _parts(len(bits)):
                        total[part] += values_of(bits[part], tensor.sources[which].dtype)
        for number, (placed, start, _) in enumerate(window):
            write(placed, start, results.pop(number))


class _RunCopier:
    """Writes tensors whose pieces are ranges of bytes, straight from each decoded block.

    So each block is decoded once, however many tensors have a piece in it, as they do with hundreds of ranks.
    """

    def __init__(self, tensors: Sequence[_Placed], write: _Write) -> None:
        self._write, self._lock = write, threading.Lock()
        self._wanted: list[Wanted] = []
        self._runs: list[tuple[_Placed, int]] = []
        self._fragments: dict[int, dict[int, bytes]] = {}
        address = 0  # The "addresses" lay the pieces end to end, so that a bisection finds the piece of each.
        for placed in tensors:
            [source] = placed.tensor.sources
            width, steps = source.width, in_order(source.tiled_shape)
            for path, view, corner in source.pieces:
                if length := math.prod(view.shape) * width:
                    self._wanted.append(
                        Wanted(path, view.storage.offset + view.start * width, Span(None, address, length))
                    )
                    self._runs.append((placed, sum(map(mul, corner, steps))))
                    address += length
        self._addresses = [wanted.target.address for wanted in self._wanted]

    def copy(self, archive: ArchiveTensors) -> None:
        archive.reader.fill(archive.backend, self._wanted, move=self._move)

    def _move(self, moves: list[Move], data: memoryview) -> None:
        for start, address, length in moves:
            self._take(address, data[start : start + length])

    def _take(self, address: int, data: memoryview) -> None:
        number = bisect_right(self._addresses, address) - 1
        (placed, first), done = self._runs[number], address - self._addresses[number]
        width = placed.tensor.sources[0].width
        head = min(-done % width, len(data))
        tail = len(data) - (len(data) - head) % width
        if head < tail:
            self._write(placed, first + (done + head) // width, np.frombuffer(data[head:tail], f"u{width}"))
        # A block may begin or end inside an element. The lane that brings an element's last byte writes it.
        for at, fragment in ((0, data[:head]), (tail, data[tail:])):
            if fragment:
                element = address + at - (done + at) % width
                with self._lock:
                    (known := self._fragments.setdefault(element, {}))[address + at] = bytes(fragment)
                    joined = b"".join(known[key] for key in sorted(known))
                if len(joined) == width:
                    self._take(element, memoryview(joined))


def _slabs_of(tensors: Sequence[_Placed]) -> Iterator[tuple[_Placed, int, list[Box]]]:
    for placed in tensors:
        yield from ((placed, start, boxes) for start, boxes in slabs(placed.tensor.sources, SLAB_ELEMENTS))


def _parts(length: int) -> Iterator[slice]:
    return (slice(start, start + _CAST_ELEMENTS) for start in range(0, length, _CAST_ELEMENTS))


def _converted(tensor: OutputTensor, elements: NDArray[Any]) -> NDArray[Any]:
    count, source = len(tensor.sources), tensor.sources[0].dtype
    if count == 1 and source == tensor.dtype:
        return elements
    result = np.empty(len(elements), f"u{tensor.width}")
    try:
        for part in _parts(len(elements)):
            some = elements[part]
            result[part] = cast(some, source, tensor.dtype) if count == 1 else bits_of(some / count, tensor.dtype)
    except FloatingPointError:
        raise Unsupported(f"{tensor.name} has values that are too large for float16; use --dtype bfloat16") from None
    return result
