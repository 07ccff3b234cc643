"""Whole reads, whole writes and durability on a POSIX file system."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A link or a pipe may have taken the file's place since it was listed. Neither is followed or waited for.
READ_PLAIN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_LARGEST_FOLIO = 2 << 20


@contextmanager
def opened(path: Path | str, flags: int, mode: int = 0o666) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> bool:
    """Fill the buffer; False if the file ends first."""
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            return False
        buffer, offset = buffer[count:], offset + count
    return True


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def forget(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Drop a range from the page cache, where it would push out the trainer's data. Length 0 is to the end."""
    if hasattr(os, "posix_fadvise"):
        # The cache drops only whole folios, which can be this large.
        before = offset % _LARGEST_FOLIO
        after = -(offset + length) % _LARGEST_FOLIO
        os.posix_fadvise(descriptor, offset - before, length and before + length + after, os.POSIX_FADV_DONTNEED)


def sync_directory(path: Path) -> None:
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems commit names at once, and refuse the call.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


def names_in(directory: Path) -> set[str]:
    """Empty if it cannot be listed."""
    with suppress(OSError):
        return set(os.listdir(directory))
    return set()


def make_directories(path: Path) -> None:
    """`mkdir -p`, durably."""
    if not path.is_dir():
        make_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)
