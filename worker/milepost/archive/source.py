"""Reads blocks from a checkpoint's files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from milepost.archive.cutting import BlockPlan
from milepost.archive.tree import Tree, changed, reading
from milepost.stores.files import forget, read_at
from milepost.stores.throttle import Throttle


class FileSource:
    def __init__(self, tree: Tree, bytes_per_second: float | None = None) -> None:
        self.tree = tree
        self.throttle = Throttle(bytes_per_second)

    @contextmanager
    def cursor(self) -> Iterator["Cursor"]:
        """For one thread to read one run of consecutive blocks."""
        cursor = Cursor(self)
        with reading(self.tree.root):
            try:
                yield cursor
            finally:
                cursor.close()


class Cursor:
    """It keeps its file open from batch to batch, and drops what it has read from the page cache when it moves on."""

    def __init__(self, source: FileSource) -> None:
        self.tree, self._throttle = source.tree, source.throttle
        self._entry: int | None = None
        self._descriptor = self._start = self._end = 0

    def read(self, blocks: Sequence[BlockPlan], buffer: memoryview) -> int:
        """Lay the blocks end to end in the buffer, and return their size."""
        filled = 0
        for entry, run in groupby(blocks, lambda block: block.entry):
            first, *rest = run
            length = first.length + sum(block.length for block in rest)
            if entry != self._entry:
                self._open(entry, first.offset)
            self._throttle.admit(length)
            if not read_at(self._descriptor, buffer[filled : filled + length], first.offset):
                raise changed(self.tree.root)
            filled, self._end = filled + length, first.offset + length
        return filled

    def _open(self, entry: int, offset: int) -> None:
        self.close()
        # If a link or a pipe has taken the file's place, this fails rather than follows or hangs.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        self._descriptor = os.open(self.tree.entries[entry].under(self.tree.root), flags)
        self._entry, self._start, self._end = entry, offset, offset + 1

    def close(self) -> None:
        if self._entry is not None:
            self._entry = None
            try:
                forget(self._descriptor, self._start, self._end - self._start)
            finally:
                os.close(self._descriptor)
