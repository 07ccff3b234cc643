"""Parses NumPy's files: `.npy` is a header and one array, and `.npz` is a zip of those."""

import math
import re
import zipfile

from milepost.tensorfiles.base import Extent, NotUnderstood, NotWhole, Window
from milepost.tensorfiles.zips import members_of, payload_offset

MAGIC = b"\x93NUMPY"
_HEADER = re.compile(
    rb"\{'descr': '([<>|])([biufc])(\d{1,2})', 'fortran_order': (True|False), "
    rb"'shape': \(((?:\d{1,18}, ?){0,63}(?:\d{1,18},?)?)\)"
)
_LONGEST_HEADER = 2048  # No header that _HEADER matches is longer.
_KINDS = {b"i": "int", b"u": "uint", b"f": "float", b"c": "complex"}


def parse_array(window: Window, name: str | None = None) -> list[Extent]:
    width = 2 if window.read_at(len(MAGIC), 1) == b"\x01" else 4
    header_start = len(MAGIC) + 2 + width
    start = header_start + int.from_bytes(window.read_at(header_start - width, width), "little")
    if start > window.size:
        raise NotWhole("its header is missing or cut short")
    # Records, strings and pickled objects do not match, and are archived as plain bytes.
    if not (header := _HEADER.match(window.read_at(header_start, min(start - header_start, _LONGEST_HEADER)))):
        raise NotUnderstood
    order, kind, size, fortran, dimensions = header.groups()
    shape = tuple(map(int, re.findall(rb"\d+", dimensions)))
    length = math.prod(shape) * int(size)
    if (missing := start + length - window.size) > 0:
        raise NotWhole(f"its last {missing} bytes are missing")
    if order == b">":
        return []
    dtype = "bool" if kind == b"b" else f"{_KINDS[kind]}{8 * int(size)}"
    return [Extent(window.start + start, length, dtype, name, None if fortran == b"True" else shape)]


def arrays_in(window: Window) -> dict[str, zipfile.ZipInfo]:
    """The members of an `.npz`, by the name of their array."""
    members = members_of(window)
    return {member.filename.removesuffix(".npy"): member for member in members if member.filename.endswith(".npy")}


def parse_zip(window: Window) -> list[Extent]:
    extents = []
    for name, member in arrays_in(window).items():
        try:
            extents += parse_array(window.within(payload_offset(window, member), member.file_size), name)
        except NotUnderstood:
            continue
        except NotWhole as flaw:
            # NumPy closes the zip properly even when a save is interrupted.
            raise NotWhole(f"the save was interrupted in {member.filename}") from flaw
    return extents
