"""Lays out torch.save zips without copying the tensors: it builds the headers, and leaves holes for the tensors."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from isal.isal_zlib import crc32

_ALIGNMENT = 64  # so that torch.load(mmap=True) gives aligned tensors
_TOO_LARGE = 0xFFFFFFFF
_VERSION, _UTF8, _EPOCH = 45, 0x800, 0x21
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4sQ2H2I4Q" + "4sIQI" + "4s4H2IH")  # zip64's end record, its locator, and the old end record
_LOCAL_CRC, _CENTRAL_CRC = 14, 16


class Hole(NamedTuple):
    """A range of an image that a tensor will fill. Its CRC-32 belongs at `crc_positions` in `Image.known`."""

    offset: int
    length: int
    crc_positions: tuple[int, int]


class Image:
    """A file that is not yet written: its known bytes end to end, and the holes between them."""

    def __init__(self) -> None:
        self.size = 0
        self.known = bytearray()
        self.holes: list[Hole] = []

    def add(self, data: bytes | bytearray | memoryview) -> None:
        self.known += data
        self.size += len(data)

    def extend(self, other: "Image") -> None:
        shift = len(self.known)
        for offset, length, (local, central) in other.holes:
            self.holes.append(Hole(self.size + offset, length, (shift + local, shift + central)))
        self.known += other.known
        self.size += other.size

    def seal(self, checksums: Sequence[int]) -> None:
        """Record the CRC-32 of what fills each hole."""
        for hole, checksum in zip(self.holes, checksums, strict=True):
            for position in hole.crc_positions:
                struct.pack_into("<I", self.known, position, checksum)

    def known_ranges(self) -> Iterator[tuple[int, int, int]]:
        """Each range of known bytes: its offset in the file, its position in `known`, and its length."""
        offset = position = 0
        for start, length, _ in (*self.holes, Hole(self.size, 0, (0, 0))):
            if start > offset:
                yield offset, position, start - offset
            offset, position = start + length, position + start - offset


def torch_zip(pickled: bytes, storages: Iterable[bytes | int]) -> tuple[Image, list[int]]:
    """The image of a torch.save zip, and each storage's offset. A storage is its bytes, or the length of a hole."""
    records: list[tuple[str, bytes | int]] = [("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")]
    fixed = len(records)
    records += [(f"data/{key}", storage) for key, storage in enumerate(storages)]
    image, directory, offsets, holes = Image(), bytearray(), [], []
    for record, content in records:
        name, start, local = f"archive/{record}".encode(), image.size, len(image.known)
        length, crc = (content, 0) if isinstance(content, int) else (len(content), crc32(content))
        sizes = [length, length] * (length >= _TOO_LARGE)
        fields = _VERSION, _UTF8, 0, 0, _EPOCH, crc, min(length, _TOO_LARGE), min(length, _TOO_LARGE), len(name)
        extra = _zip64(sizes)
        padding = -(start + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        image.add(_LOCAL.pack(b"PK\x03\x04", *fields, len(extra)) + name + extra)
        offsets.append(image.size)
        if isinstance(content, int):
            holes.append((image.size, length, local + _LOCAL_CRC, len(directory) + _CENTRAL_CRC))
            image.size += length
        else:
            image.add(content)
        extra = _zip64(sizes + [start] * (start >= _TOO_LARGE))
        directory += _CENTRAL.pack(b"PK\x01\x02", _VERSION, *fields, len(extra), 0, 0, 0, 0, min(start, _TOO_LARGE))
        directory += name + extra
    image.holes = [Hole(offset, length, (a, len(image.known) + b)) for offset, length, a, b in holes]
    image.add(directory + _end(len(records), len(directory), image.size))
    return image, offsets[fixed:]


def _zip64(values: list[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _end(count: int, size: int, offset: int) -> bytes:
    few = min(count, 0xFFFF)
    return _END.pack(
        *(b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, offset),
        *(b"PK\x06\x07", 0, offset + size, 1),
        *(b"PK\x05\x06", 0, 0, few, few, min(size, _TOO_LARGE), min(offset, _TOO_LARGE), 0),
    )
