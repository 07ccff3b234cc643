"""Reads a file that exists only in memory, whose ranges may lie on the host or on GPUs."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from milepost.archive.chunking import BlockPlan
from milepost.codec.base import Backend
from milepost.codec.memory import Span, span_of
from milepost.stores.buffers import Buffer, mirror_of


class MemoryCursor:
    """A `Cursor` for lanes on CPUs, which any number of threads may share. No read may cross the end of a range."""

    def __init__(self, backend: Backend, ranges: Iterable[tuple[int, Span]]) -> None:
        """`ranges` has the offset in the file and the memory of each."""
        self._backend, self._ranges = backend, sorted((r for r in ranges if r[1].length), key=lambda found: found[0])

    def read(self, blocks: Sequence[BlockPlan], buffer: Buffer) -> int:
        pairs, filled, target = [], 0, span_of(mirror_of(buffer)).address
        for block in blocks:
            offset, span = self._ranges[bisect_right(self._ranges, block.offset, key=lambda found: found[0]) - 1]
            assert offset <= block.offset <= offset + span.length - block.length and filled + block.length <= len(
                buffer
            )
            source = Span(span.gpu, span.address + block.offset - offset, block.length)
            pairs.append((source, Span(None, target + filled, block.length)))
            filled += block.length
        self._backend.copy(pairs)
        return filled

    def peek(self, entry: int, offset: int, length: int) -> memoryview:
        self.read([BlockPlan(entry, offset, length, [])], data := memoryview(bytearray(length)))
        return data
