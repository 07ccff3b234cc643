"""Reads blocks from a checkpoint's files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby

from milepost.archive.cutting import BlockPlan
from milepost.archive.tree import Tree, changed, reading
from milepost.stores.files import forget, opened, read_at
from milepost.stores.throttle import Throttle


class FileSource:
    def __init__(self, tree: Tree, bytes_per_second: float | None = None) -> None:
        self.tree = tree
        self._throttle = Throttle(bytes_per_second)

    def read(self, blocks: Sequence[BlockPlan], buffer: memoryview) -> int:
        """Lay consecutive blocks end to end in the buffer, and return their size."""
        filled = 0
        with reading(self.tree.root):
            for entry, offset, length in _stretches(blocks):
                self._throttle.admit(length)
                with self._open(entry) as descriptor:
                    if not read_at(descriptor, buffer[filled : filled + length], offset):
                        raise changed(self.tree.root)
                filled += length
        return filled

    def forget(self, blocks: Sequence[BlockPlan]) -> None:
        with reading(self.tree.root):
            for entry, offset, length in _stretches(blocks):
                with self._open(entry) as descriptor:
                    forget(descriptor, offset, length)

    def _open(self, entry: int) -> AbstractContextManager[int]:
        root, path = self.tree.root, self.tree.entries[entry].path
        # If a link or a pipe has taken the file's place, this fails rather than follows or hangs.
        return opened(f"{root}/{path}" if path else root, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _stretches(blocks: Sequence[BlockPlan]) -> Iterator[tuple[int, int, int]]:
    for entry, run in groupby(blocks, lambda block: block.entry):
        first, *rest = run
        yield entry, first.offset, first.length + sum(block.length for block in rest)
