"""Reads any ranges of a checkpoint's files from many threads, whether the files are on a disk or in an archive."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from queue import LifoQueue
from typing import NamedTuple

from milepost.archive.chunking import BlockPlan
from milepost.archive.read.memory_reader import MemoryReader, Wanted
from milepost.archive.read.reader import Archive
from milepost.archive.write.block_source import FileSource
from milepost.codec.base import Backend
from milepost.codec.memory import span_of
from milepost.format.file_tree import Entry
from milepost.tensorfiles.base import Extent, Window

_SMALL_READ_BYTES, _PAGE_BYTES, _CACHED_PAGES = 64 << 10, 1 << 20, 32


class Read(NamedTuple):
    """A request to fill the target with the bytes of a file from this offset on."""

    path: str
    offset: int
    target: memoryview


class RangeReader(ABC):
    """Random access to a checkpoint from which a smaller one is being made, for `keepCompact` or `keepWeights`."""

    entries: list[Entry]
    extents: dict[str, list[Extent]]
    version: object
    """Equal in two processes only if they read the same bytes."""

    @abstractmethod
    def fill(self, reads: Sequence[Read]) -> None: ...

    def check_unchanged(self) -> None:  # noqa: B027  An archive's blocks are checked as they are read.
        """Raises SourceChanged if the bytes have changed since the reader was opened."""

    def window(self, entry: Entry) -> Window:
        def read(count: int, offset: int) -> bytes:
            self.fill([Read(entry.path, offset, memoryview(data := bytearray(count)))])
            return bytes(data)

        return Window(read, 0, entry.size)


class DiskRangeReader(RangeReader):
    """Reads a raw checkpoint."""

    def __init__(self, source: FileSource) -> None:
        tree, self._source = source.tree, source
        self.entries, self.extents = tree.entries, {path: found.extents for path, found in tree.parsed.items()}
        self.version = source.version
        self._numbers = {entry.path: number for number, entry in enumerate(tree.entries)}

    def fill(self, reads: Sequence[Read]) -> None:
        for path, offset, target in reads:
            with self._source.cursor() as cursor:
                cursor.read([BlockPlan(self._numbers[path], offset, len(target), [])], target)

    def check_unchanged(self) -> None:
        self._source.tree.check_unchanged()


class ArchiveRangeReader(RangeReader):
    """Reads an archive. It needs a back end to itself, which not even the writer of the new checkpoint may use."""

    def __init__(self, archive: Archive, backend: Backend) -> None:
        self.entries, self.extents, self.version = archive.entries, archive.extents, archive.manifest.copy_id
        self._reader, self._backend, self._idle_lanes = MemoryReader(archive), backend, LifoQueue[int]()
        for number in reversed(range(backend.lane_count)):
            self._idle_lanes.put(number)
        self._page = lru_cache(_CACHED_PAGES)(self._read_page)

    def fill(self, reads: Sequence[Read]) -> None:
        """A small read goes through a cache, since parsers and the search for repeats make many, close together."""
        if len(reads) == 1 and len((read := reads[0]).target) <= _SMALL_READ_BYTES:
            page, start = divmod(read.offset, _PAGE_BYTES)
            if start + len(read.target) <= min(_PAGE_BYTES, self._reader.files[read.path].size - page * _PAGE_BYTES):
                read.target[:] = self._page(read.path, page * _PAGE_BYTES)[start : start + len(read.target)]
                return
        self._decode(reads)

    def _read_page(self, path: str, offset: int) -> memoryview:
        page = memoryview(bytearray(min(_PAGE_BYTES, self._reader.files[path].size - offset)))
        self._decode([Read(path, offset, page)])
        return page

    def _decode(self, reads: Sequence[Read]) -> None:
        lane = self._idle_lanes.get()
        try:
            self._reader.fill(self._backend, [Wanted(path, at, span_of(target)) for path, at, target in reads], lane)
        finally:
            self._idle_lanes.put(lane)
