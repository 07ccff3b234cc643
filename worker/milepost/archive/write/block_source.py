"""Reads blocks from a checkpoint's files."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

from milepost.archive.chunking import BlockPlan
from milepost.archive.io_runs import io_runs_of
from milepost.archive.open_files import MAX_OPEN, OpenFiles
from milepost.format.file_tree import Tree, changed, reading
from milepost.stores.buffers import Buffer
from milepost.stores.files import READ_PLAIN_FILE, drop_from_page_cache, read_at
from milepost.stores.throttle import Throttle


class Cursor(Protocol):
    """One thread's access to a `BlockSource`."""

    def read(self, blocks: Sequence[BlockPlan], buffer: Buffer) -> int:
        """Lays the blocks end to end in the buffer, and returns their size."""

    def peek(self, entry: int, offset: int, length: int) -> memoryview:
        """Returns a few bytes, and leaves them in the page cache for the `read` that will follow."""


class BlockSource(Protocol):
    """The files that the writer archives."""

    tree: Tree
    version: object
    """Equal for two processes only if they read the same bytes, so that their shares fit together."""

    def cursor(self) -> AbstractContextManager[Cursor]: ...

    def check_unchanged(self) -> None:
        """Raises SourceChanged if the bytes have changed since the source was opened."""


class FileSource:
    """A `BlockSource` of files on a disk, with an optional limit on the rate of reading."""

    def __init__(self, tree: Tree, bytes_per_second: float | None = None) -> None:
        self.tree = tree
        self.throttle, self.check_unchanged = Throttle(bytes_per_second), tree.check_unchanged
        # A ctime also changes when a file is rewritten under its old mtime. Inode numbers can differ between nodes.
        self.version: object = [i.ctime_ns for e, i in zip(tree.entries, tree.inodes, strict=True) if e.kind == "file"]

    @contextmanager
    def cursor(self) -> Iterator[Cursor]:
        with reading(self.tree.root), closing(FileCursor(self)) as cursor:
            yield cursor


class FileCursor:
    """The `Cursor` of a `FileSource`. On closing a file, it drops the ranges that it read from the page cache."""

    def __init__(self, source: FileSource) -> None:
        self.tree, self._throttle = source.tree, source.throttle
        self._files = OpenFiles(self._open, self._forget)
        self._starts_by_end = defaultdict[int, dict[int, int]](dict)
        self.close = self._files.close

    def read(self, blocks: Sequence[BlockPlan], buffer: Buffer) -> int:
        filled = 0
        for entry, offset, pieces in io_runs_of(blocks, buffer):
            self._throttle.admit(length := sum(map(len, pieces)))
            if not read_at(self._files[entry], pieces, offset):
                raise changed(self.tree.root)
            self._note_read(entry, offset, length)
            filled += length
        return filled

    def places_of(self, blocks: Sequence[BlockPlan]) -> list[tuple[int, int]] | None:
        """The descriptor and the offset of each block, for a caller that reads them itself, if a new cursor may."""
        if self._throttle.rate or len({block.entry for block in blocks}) > MAX_OPEN:
            return None
        for block in blocks:
            self._note_read(block.entry, block.offset, block.length)
        return [(self._files[block.entry], block.offset) for block in blocks]

    def _note_read(self, entry: int, offset: int, length: int) -> None:
        starts = self._starts_by_end[entry]
        starts[offset + length] = starts.pop(offset, offset)

    def peek(self, entry: int, offset: int, length: int) -> memoryview:
        self._throttle.admit(length)
        if not read_at(self._files[entry], data := memoryview(bytearray(length)), offset):
            raise changed(self.tree.root)
        return data

    def _open(self, entry: int) -> int:
        return os.open(self.tree.entries[entry].under(self.tree.root), READ_PLAIN_FILE)

    def _forget(self, entry: int, descriptor: int) -> None:
        for end, start in self._starts_by_end.pop(entry, {}).items():
            drop_from_page_cache(descriptor, start, end - start)
