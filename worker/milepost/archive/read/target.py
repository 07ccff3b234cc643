"""Writes restored bytes into a file from many threads at once."""

import ctypes
import mmap
import os
import stat
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from milepost.archive.open_files import OpenFiles
from milepost.archive.read.holes import without_holes
from milepost.format.file_tree import Entry
from milepost.stores.files import Pieces, drop_from_page_cache, opened, write_at

_LIBC = ctypes.CDLL(None, use_errno=True)  # Python's own madvise holds the GIL
_WRITE = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_MADV_POPULATE_WRITE = 23
# tmpfs, ext4 and XFS. On a network file system, a mapped page is fetched before it can be written.
_LOCAL_FILE_SYSTEMS = (0x01021994, 0xEF53, 0x58465342)
_MIN_MAPPED_BYTES = 256 << 20
_QUEUE = 2
_FAULTING_THREADS = 4  # More only spin on the lock of the file's pages, and are slower.


class TargetFile:
    """A file system lets one `write` at a time into a file, but several page faults.

    So a thread that finds a queue for the file writes through a mapping, where that is safe and pays.
    """

    def __init__(self, root: Path, entry: Entry, is_local: bool) -> None:
        self._path, self._entry, self._size, self._is_local = entry.under(root), entry, entry.size, is_local
        self._writing, self._setting_up, self._queue = threading.Lock(), threading.Lock(), list[None]()
        self._faulting = threading.Semaphore(_FAULTING_THREADS)
        self._mappable = is_local and self._size >= _MIN_MAPPED_BYTES
        self._unwritten, self._has_its_size, self.is_finished = self._size, False, False
        self._map: np.ndarray | None = None

    def reopen(self) -> None:
        """Bring it to its full size, and keep what an interrupted restore wrote."""
        with suppress(FileNotFoundError):
            os.chmod(self._path, 0o600)
        with opened(self._path, _WRITE, 0o600) as descriptor:
            os.ftruncate(descriptor, self._size)
            drop_from_page_cache(descriptor)  # After a write error, the cache can hold bytes that the disk does not.

    def open(self) -> int:
        return os.open(self._path, _WRITE, 0o600)

    def write(self, descriptor: int, offset: int, data: Pieces) -> None:
        writes, length = without_holes(descriptor, offset, data), sum(map(len, data))
        if not self._has_its_size and sum(len(piece) for _, pieces in writes for piece in pieces) < length:
            # Now and not at the end, or XFS would fill the holes as it allocates ahead for a file that grows.
            os.ftruncate(descriptor, self._size)
            self._has_its_size = True
        for start, pieces in writes:
            self._write(descriptor, start, pieces)
        with self._setting_up:
            self._unwritten -= length
            is_whole = not self._unwritten
        if is_whole:
            self._finish(descriptor)

    def _write(self, descriptor: int, offset: int, data: Pieces) -> None:
        if not (self._mappable and len(self._queue) >= _QUEUE and self._write_mapped(descriptor, offset, data)):
            self._queue.append(None)
            try:
                with self._writing:
                    write_at(descriptor, data, offset)
            finally:
                self._queue.pop()

    def finish(self) -> None:
        """For one that is empty, or was written in part by an earlier restore."""
        with opened(self._path, _WRITE, 0o600) as descriptor:
            self._finish(descriptor)

    def _finish(self, descriptor: int) -> None:
        self.unmap()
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
            # A full disk is an error here, where a plain fault would be SIGBUS. `write` then says what is wrong.
            if not _advise(pages, offset, length, _MADV_POPULATE_WRITE):
                self._mappable = False
                return False
        np.concatenate([np.frombuffer(piece, np.uint8) for piece in data], out=pages[offset : offset + length])
        _advise(pages, offset, length, mmap.MADV_DONTNEED)  # unmaps the pages; their data stays in the file
        return True


class TargetCursor:
    """One thread's way into the files."""

    def __init__(self, files: Mapping[str, TargetFile]) -> None:
        self._files, self._open = files, OpenFiles[str](lambda path: files[path].open())
        self.close = self._open.close

    def write(self, path: str, offset: int, data: Pieces) -> None:
        self._files[path].write(self._open[path], offset, data)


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
