"""Writes a new file from many threads, in any order, and on a local disk past the page cache."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from milepost.archive.read.target import Medium, TargetFile, medium_of, set_attributes
from milepost.codec.block import BLOCK_BYTES
from milepost.codec.memory import allocate, copy_on_host, span_of
from milepost.format.file_tree import Entry
from milepost.stores.files import opened, write_at

# A direct write waits for the disk, so it pays only if writes are this long on average.
MIN_DIRECT_BYTES = 512 << 10
_PAGE = 4096


@contextmanager
def new_file(root: Path, entry: Entry, writes: int) -> Iterator[Callable[[int, memoryview], None]]:
    """Gives a function that writes bytes at an offset, about `writes` times. Once all are written, they are durable."""
    path, medium = entry.under(root), medium_of(root.parent)
    with ExitStack() as stack:
        descriptor = stack.enter_context(opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
        os.ftruncate(descriptor, entry.size)
        direct = None
        if medium == Medium.LOCAL_DISK and entry.size >= MIN_DIRECT_BYTES * writes:
            with suppress(OSError):
                direct = _DirectWriter(stack.enter_context(opened(path, os.O_WRONLY | os.O_DIRECT)), descriptor)
        if direct:
            yield direct.write
            direct.finish(entry)
        else:
            # On a disk, TargetFile would flush each write at once, and for short ones send the same pages many times.
            file = TargetFile(root, entry, Medium.OTHER if medium == Medium.LOCAL_DISK else medium)
            yield lambda offset, data: file.write(descriptor, offset, [data])


class _DirectWriter:
    """Writes whole pages with O_DIRECT. Filling the page cache would take longer than decoding, one thread at a time.

    The bytes in pages that a write only shares go through the cache at the end, so the two kinds of write never race.
    """

    def __init__(self, direct: int, buffered: int) -> None:
        self._direct, self._buffered = direct, buffered
        self._edges: list[tuple[int, bytes]] = []
        self._own = threading.local()

    def write(self, offset: int, data: memoryview) -> None:
        head = min(-offset % _PAGE, len(data))
        tail = len(data) - (len(data) - head) % _PAGE
        self._edges += [(offset, bytes(data[:head])), (offset + tail, bytes(data[tail:]))]
        if not hasattr(self._own, "buffer"):
            self._own.buffer = allocate(BLOCK_BYTES)  # The memory must be aligned as well.
        for start in range(head, tail, BLOCK_BYTES):
            aligned = self._own.buffer[: min(BLOCK_BYTES, tail - start)]
            copy_on_host(span_of(aligned).address, span_of(data).address + start, len(aligned))
            try:
                write_at(self._direct, aligned, offset + start)
            except OSError as error:
                if error.errno != errno.EINVAL:  # That one means that the device's blocks are larger than a page.
                    raise
                write_at(self._buffered, aligned, offset + start)

    def finish(self, entry: Entry) -> None:
        for offset, data in sorted(self._edges):
            write_at(self._buffered, memoryview(data), offset)
        set_attributes(self._buffered, entry)
        os.fsync(self._buffered)
