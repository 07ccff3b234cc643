"""Reads a zip's directory, and finds its members' bytes. Compressed members are never inflated."""

import io
import struct
import zipfile
from collections.abc import Iterator

from milepost.tensorfiles.base import BeyondLimit, NotUnderstood, NotWhole, Window

ZIP_MAGIC = b"PK\x03\x04"
MAX_DIRECTORY_BYTES = 32 << 20
_DIRECTORY_BYTES_PER_STEP = 4
_ENTRY_BYTES, _HAS_DESCRIPTOR, _UTF8_NAME = 46, 0x8, 0x800


class _DirectoryReader(io.RawIOBase):
    """A window as a file for `zipfile`, which takes the directory in one read. Refuses one that is too large."""

    def __init__(self, window: Window) -> None:
        self._window, self._position = window, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._window.size)[whence])
        return self._position

    def read(self, count: int = -1) -> bytes:
        left = self._window.size - self._position
        count = max(0, left if count < 0 else min(count, left))
        if count > MAX_DIRECTORY_BYTES:
            raise BeyondLimit
        self._window.budget.spend(count // _DIRECTORY_BYTES_PER_STEP)
        data = self._window.read_at(self._position, count)
        self._position += len(data)
        return data


def members_of(window: Window) -> list[zipfile.ZipInfo]:
    return _opened(window).infolist()


def members_in_directory(window: Window) -> Iterator[tuple[zipfile.ZipInfo, int]]:
    """Each member, with the offset of its entry in the directory."""
    offset = (opened := _opened(window)).start_dir
    for member in opened.infolist():
        yield member, offset
        name = member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437")
        offset += _ENTRY_BYTES + len(name) + len(member.extra) + len(member.comment)


def crc_offsets(member: zipfile.ZipInfo, entry: int, payload: int) -> tuple[int, int]:
    """Where a member's CRC-32 is: in its local header or the descriptor after it, and in its directory entry."""
    in_descriptor = payload + member.file_size + 4
    return in_descriptor if member.flag_bits & _HAS_DESCRIPTOR else member.header_offset + 14, entry + 16


def _opened(window: Window) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(_DirectoryReader(window))
    except zipfile.BadZipFile as error:
        raise NotWhole("it is cut short: the zip directory at its end is missing") from error
    except (ValueError, NotImplementedError, struct.error) as error:
        raise NotUnderstood from error


def payload_offset(window: Window, member: zipfile.ZipInfo) -> int:
    local = window.read_at(member.header_offset, 30)
    if member.compress_type != zipfile.ZIP_STORED:
        raise NotUnderstood
    if len(local) < 30 or not local.startswith(ZIP_MAGIC):
        raise NotWhole("one of its zip entries is missing")
    name_length, extra_length = struct.unpack_from("<HH", local, 26)
    return int(member.header_offset + 30 + name_length + extra_length)


def read_member(window: Window, member: zipfile.ZipInfo) -> bytes:
    return window.read_at(payload_offset(window, member), member.file_size)
