"""Reads any ranges of a checkpoint's files from many threads, whether the files are on a disk or in an archive."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from queue import LifoQueue
from typing import NamedTuple

from milepost.archive.chunking import BlockPlan
from milepost.archive.read.memory_reader import MemoryReader, Wanted
from milepost.archive.read.reader import Archive
from milepost.archive.write.block_source import FileSource
from milepost.codec.base import Backend, Lane
from milepost.codec.memory import span_of
from milepost.format.file_tree import Entry
from milepost.tensorfiles.base import Extent, Window


class Read(NamedTuple):
    path: str
    offset: int
    target: memoryview


class RangeReader(ABC):
    entries: list[Entry]
    extents: dict[str, list[Extent]]
    """Of each file."""
    version: object
    """Equal for two processes only if they read the same."""

    @abstractmethod
    def fill(self, reads: Sequence[Read]) -> None: ...

    @abstractmethod
    def check_unchanged(self) -> None: ...

    def window(self, entry: Entry) -> Window:
        def read(count: int, offset: int) -> bytes:
            self.fill([Read(entry.path, offset, memoryview(data := bytearray(count)))])
            return bytes(data)

        return Window(read, 0, entry.size)


class DiskRangeReader(RangeReader):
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
    def __init__(self, archive: Archive, backend: Backend) -> None:
        """Nothing else may use the back end meanwhile, not even the writer of what is read."""
        self._reader, self.entries, self.version = MemoryReader(archive), archive.entries, archive.manifest.copy_id
        self.extents = {path: self._reader.extents(path) for path in self._reader.files}
        self._idle = LifoQueue[Backend]()
        for number in reversed(range(backend.lane_count)):
            self._idle.put(_OneLane(backend, number))

    def fill(self, reads: Sequence[Read]) -> None:
        lane = self._idle.get()
        try:
            self._reader.fill(lane, [Wanted(path, offset, span_of(target)) for path, offset, target in reads])
        finally:
            self._idle.put(lane)

    def check_unchanged(self) -> None:
        """Every block has been checked as it was read."""


class _OneLane(Backend):
    """Each `fill` of a reader begins with lane 0, so those that run side by side each need a back end."""

    lane_count = 1

    def __init__(self, backend: Backend, number: int) -> None:
        super().__init__()
        self._backend, self._number = backend, number
        self.device, self.description, self.batch_bytes = backend.device, backend.description, backend.batch_bytes

    def framing(self, algorithm: str) -> tuple[str, int]:
        return self._backend.framing(algorithm)

    def _new_lane(self, number: int) -> Lane:
        return self._backend.lane(self._number)
