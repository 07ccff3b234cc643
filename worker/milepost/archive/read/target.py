"""Writes restored bytes into a file from many threads at once."""

import ctypes
import mmap
import os
import stat
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from milepost.archive.read.holes import without_holes
from milepost.format.file_tree import Entry
from milepost.stores.files import Pieces, drop_from_page_cache, opened, write_at

_LIBC = ctypes.CDLL(None, use_errno=True)  # Python's own madvise holds the GIL
_WRITE = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_MADV_POPULATE_WRITE = 23
# tmpfs, ext4 and XFS. On a network file system, a mapped page is fetched before it can be written.
_LOCAL_FILE_SYSTEMS = (0x01021994, 0xEF53, 0x58465342)
MIN_MAPPED_BYTES = 256 << 20  # A smaller file is never mapped.
MAPPING_QUEUE_LENGTH = 2  # A thread uses the mapping if it finds this many others in `write` or waiting for it.
_FAULTING_THREADS = 4  # More only spin on the lock of the file's pages, and are slower.


class TargetFile:
    """A file that is being restored. It is flushed as soon as its last wanted byte has been written.

    A file system lets one `write` at a time into a file, but several page faults. So a thread that would have to queue
    for a large local file writes through a mapping instead.
    """

    def __init__(
        self, root: Path, entry: Entry, is_local: bool = False, ranges: Sequence[tuple[int, int]] | None = None
    ) -> None:
        """With `ranges`, only those bytes are written, and the mode and time are left for `finish_ranges` to set."""
        self._path, self._entry, self._size, self._is_local = entry.under(root), entry, entry.size, is_local
        self._is_whole, self.ranges = ranges is None, [(0, entry.size)] if ranges is None else ranges
        self._writing = threading.Lock() if self._is_whole else nullcontext()
        self._setting_up, self._queue = threading.Lock(), list[None]()
        self._faulting = threading.Semaphore(_FAULTING_THREADS)
        self._mappable = is_local and self._size >= MIN_MAPPED_BYTES
        self._unwritten = sum(end - start for start, end in self.ranges)
        self._has_its_size = self.is_finished = False
        self._map: np.ndarray | None = None

    def prepare(self, drop_cache: bool = True) -> None:
        """Gives the file its full size and makes it writable, keeping whatever has been written to it."""
        with suppress(FileNotFoundError):
            os.chmod(self._path, 0o600)
        with opened(self._path, _WRITE, 0o600) as descriptor:
            os.ftruncate(descriptor, self._size)
            self._has_its_size = True
            if drop_cache:  # After a write error, the page cache can hold bytes that the disk does not.
                drop_from_page_cache(descriptor)

    def open(self) -> int:
        return os.open(self._path, _WRITE, 0o600)

    def wanted_in(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The parts of this range that lie in the file's `ranges`."""
        number = bisect_right(self.ranges, start, key=lambda found: found[1])
        while number < len(self.ranges) and self.ranges[number][0] < end:
            yield max(self.ranges[number][0], start), min(self.ranges[number][1], end)
            number += 1

    def write(self, descriptor: int, offset: int, data: Pieces) -> None:
        """Writes those of the bytes that are wanted. The descriptor must be open for reading too, as from `open`."""
        if self._is_whole:
            self._write_sparse(descriptor, offset, data)
            return
        offsets = [*accumulate(map(len, data), initial=offset)]
        for start, end in self.wanted_in(offset, offsets[-1]):
            clipped = [piece[max(start - at, 0) : max(end - at, 0)] for piece, at in zip(data, offsets, strict=False)]
            self._write_sparse(descriptor, start, clipped)

    def _write_sparse(self, descriptor: int, offset: int, data: Pieces) -> None:
        writes, length = without_holes(descriptor, offset, data), sum(map(len, data))
        if not self._has_its_size and sum(len(piece) for _, pieces in writes for piece in pieces) < length:
            # Now and not at the end, or XFS would fill the holes as it allocates ahead for a file that grows.
            os.ftruncate(descriptor, self._size)
            self._has_its_size = True
        for start, pieces in writes:
            self._write(descriptor, start, pieces)
        with self._setting_up:
            self._unwritten -= length
            was_last = not self._unwritten
        if was_last:
            self._finish(descriptor)

    def _write(self, descriptor: int, offset: int, data: Pieces) -> None:
        is_crowded = self._mappable and len(self._queue) >= MAPPING_QUEUE_LENGTH
        if not (is_crowded and self._write_mapped(descriptor, offset, data)):
            self._queue.append(None)
            try:
                with self._writing:
                    write_at(descriptor, data, offset)
            finally:
                self._queue.pop()

    def finish(self) -> None:
        """Finishes a file that `write` has not: an empty one, or one that an earlier restore wrote part of."""
        with opened(self._path, _WRITE, 0o600) as descriptor:
            self._finish(descriptor)

    def _finish(self, descriptor: int) -> None:
        self.unmap()
        if self._is_whole:
            if not self._is_local:  # Writes that are flushed later would move the mtime again.
                os.fdatasync(descriptor)
            set_attributes(descriptor, self._entry)
        os.fsync(descriptor)
        self.is_finished = True

    def unmap(self) -> None:
        self._map = None

    def _write_mapped(self, descriptor: int, offset: int, data: Pieces) -> bool:
        with self._setting_up:
            if self._map is None:
                os.ftruncate(descriptor, self._size)
                self._map = np.frombuffer(mmap.mmap(descriptor, self._size), np.uint8)
                _advise(self._map, 0, self._size, mmap.MADV_RANDOM)  # or each fault would read ahead
            pages, length = self._map, sum(map(len, data))
        with self._faulting:
            # On a full disk this fails, where a page fault would be SIGBUS. A plain `write` then reports why.
            if not _advise(pages, offset, length, _MADV_POPULATE_WRITE):
                self._mappable = False
                return False
        np.concatenate([np.frombuffer(piece, np.uint8) for piece in data], out=pages[offset : offset + length])
        _advise(pages, offset, length, mmap.MADV_DONTNEED)  # unmaps the pages; their data stays in the file
        return True


def set_attributes(target: Path | int, entry: Entry) -> None:
    # The owner is whoever restores, so set-user-ID files would grant that user's rights.
    unsafe = stat.S_ISUID | stat.S_ISGID if entry.kind == "file" else 0
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns))
    os.chmod(target, entry.mode & 0o7777 & ~unsafe)


def _advise(pages: np.ndarray, offset: int, length: int, advice: int) -> bool:
    slack = offset % mmap.PAGESIZE
    address = ctypes.c_void_p(pages.ctypes.data + offset - slack)
    return bool(_LIBC.madvise(address, ctypes.c_size_t(length + slack), advice) == 0)


def is_local(path: Path) -> bool:
    status = (ctypes.c_long * 32)()
    return _LIBC.statfs(os.fsencode(path), status) == 0 and status[0] in _LOCAL_FILE_SYSTEMS
