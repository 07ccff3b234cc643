"""The directory of a zip, and where its members' bytes lie. Nothing is ever inflated."""

import struct
import zipfile
from typing import cast

from milepost.tensorfiles.base import BeyondLimit, NotUnderstood, NotWhole, Window

ZIP_MAGIC = b"PK\x03\x04"
MAX_DIRECTORY_BYTES = 32 << 20
_DIRECTORY_BYTES_PER_STEP = 4


class _Directory:
    """What `zipfile` reads through. It takes the whole directory in one read, which is the time to refuse it."""

    def __init__(self, window: Window) -> None:
        self._window, self.seek, self.tell, self.seekable = window, window.seek, window.tell, window.seekable

    def read(self, count: int = -1) -> bytes:
        left = self._window.size - self.tell()
        count = max(0, left if count < 0 else min(count, left))
        if count > MAX_DIRECTORY_BYTES:
            raise BeyondLimit
        self._window.budget.spend(count // _DIRECTORY_BYTES_PER_STEP)
        return self._window.read(count)


def members_of(window: Window) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(cast(Window, _Directory(window))).infolist()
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
