"""Where the bytes of a batch lie in its files."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from milepost.format.index import Kind
from milepost.stores.files import Pieces


class _Placed(Protocol):
    @property
    def entry(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def kind(self) -> int: ...


class Stretch(NamedTuple):
    """Bytes of one file for one call, though in a batch masters take turns with their weights."""

    entry: int
    offset: int
    pieces: Pieces


def stretches_of(blocks: Sequence[_Placed], buffer: memoryview) -> list[Stretch]:
    """For blocks that lie end to end in the buffer. A duplicate lies where the block before it does."""
    if len(blocks) == 1:
        return [Stretch(blocks[0].entry, blocks[0].offset, [buffer[: blocks[0].length]])]
    runs: list[tuple[int, int, list[list[int]]]] = []
    by_end: dict[tuple[int, int], list[list[int]]] = {}
    end = 0
    for block in blocks:
        end += block.length * (block.kind != Kind.DUPLICATE)
        if not (ranges := by_end.pop((block.entry, block.offset), [])):
            runs.append((block.entry, block.offset, ranges))
        by_end[block.entry, block.offset + block.length] = ranges
        if ranges and ranges[-1][1] == end - block.length:
            ranges[-1][1] = end
        else:
            ranges.append([end - block.length, end])
    return [Stretch(entry, offset, [buffer[a:b] for a, b in ranges]) for entry, offset, ranges in runs]
