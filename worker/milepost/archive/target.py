"""Writes restored bytes into a file from many threads at once."""

import ctypes
import mmap
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from milepost.archive.tree import Entry
from milepost.stores.files import opened, write_at

_LIBC = ctypes.CDLL(None, use_errno=True)  # Python's own madvise holds the GIL
_WRITE = os.O_WRONLY | os.O_NOFOLLOW
_MADV_POPULATE_WRITE = 23
# tmpfs, ext4 and XFS. On a network file system, a mapped page is fetched before it can be written.
_LOCAL_FILE_SYSTEMS = (0x01021994, 0xEF53, 0x58465342)
_MIN_MAPPED_BYTES = 256 << 20


class TargetFile:
    """A file system lets one `write` at a time into a file, but any number of page faults.

    So a thread that finds the file busy writes through a mapping, where that is safe and pays.
    """

    def __init__(self, root: Path, entry: Entry) -> None:
        self._path, self._entry, self._size = entry.under(root), entry, entry.size
        self._writing, self._setting_up = threading.Lock(), threading.Lock()
        self._exists = self._mappable = self.is_finished = False
        self._map: np.ndarray | None = None

    def create(self) -> None:
        """At its full size. What an interrupted restore wrote is kept."""
        with self._setting_up:
            if not self._exists:
                with suppress(FileNotFoundError):
                    os.chmod(self._path, 0o600)
                with opened(self._path, _WRITE | os.O_CREAT, 0o600) as descriptor:
                    os.ftruncate(descriptor, self._size)
                self._exists, self._mappable = True, self._size >= _MIN_MAPPED_BYTES and _is_local(self._path)

    def write(self, offset: int, data: memoryview) -> None:
        if len(data) == self._size:  # A small file is dealt with in one go.
            with opened(self._path, _WRITE | os.O_CREAT, 0o600) as descriptor:
                write_at(descriptor, data, 0)
                self._finish(descriptor)
            return
        self.create()
        if not self._writing.acquire(blocking=not self._mappable):
            if self._write_mapped(offset, data):
                return
            self._writing.acquire()
        try:
            with opened(self._path, _WRITE) as descriptor:
                write_at(descriptor, data, offset)
        finally:
            self._writing.release()

    def finish(self) -> None:
        """Make it durable, with its mode and time."""
        self.create()
        with opened(self._path, _WRITE) as descriptor:
            self._finish(descriptor)

    def _finish(self, descriptor: int) -> None:
        # Data first: on a network file system, writes that are flushed later would move the mtime again.
        os.fdatasync(descriptor)
        set_attributes(descriptor, self._entry)
        os.fsync(descriptor)
        self.is_finished = True

    def unmap(self) -> None:
        self._map = None

    def _write_mapped(self, offset: int, data: memoryview) -> bool:
        with self._setting_up:
            if self._map is None:
                with opened(self._path, os.O_RDWR | os.O_NOFOLLOW) as descriptor:
                    self._map = np.frombuffer(mmap.mmap(descriptor, self._size), np.uint8)
                _advise(self._map, 0, self._size, mmap.MADV_RANDOM)  # or each fault would read ahead
            pages = self._map
        # A full disk is an error here, where a plain fault would be SIGBUS. `write` then says what is wrong.
        if not _advise(pages, offset, len(data), _MADV_POPULATE_WRITE):
            self._mappable = False
            return False
        pages[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        _advise(pages, offset, len(data), mmap.MADV_DONTNEED)  # unmaps the pages; their data stays in the file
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


def _is_local(path: str) -> bool:
    status = (ctypes.c_long * 32)()
    return _LIBC.statfs(os.fsencode(path), status) == 0 and status[0] in _LOCAL_FILE_SYSTEMS
