"""Checks that an HDF5 file, as Keras writes it, is whole. Only its superblock is read, which has the file's length."""

from milepost.tensorfiles.base import Extent, NotUnderstood, NotWhole, Window

MAGIC = b"\x89HDF\r\n\x1a\n"
# For each version of the superblock: the offset of its size of an address, and the offset of its first address.
_SUPERBLOCKS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
_LONGEST_SUPERBLOCK, _OPEN_FOR_WRITING = 96, 1


def check_length(window: Window) -> list[Extent]:
    head = window.read_at(0, _LONGEST_SUPERBLOCK)
    if len(head) < _LONGEST_SUPERBLOCK:
        raise NotWhole("it is cut short inside its HDF5 superblock")
    if head[8] not in _SUPERBLOCKS:
        raise NotUnderstood
    size_at, addresses_at = _SUPERBLOCKS[head[8]]
    size = head[size_at]
    length = int.from_bytes(head[addresses_at + 2 * size : addresses_at + 3 * size], "little")  # the third address
    if window.size < length:
        raise NotWhole(f"it is cut short: it has {window.size:,} of {length:,} bytes")
    # The library writes the superblock first, and brings it up to date only when it closes the file.
    if head[11 if head[8] >= 2 else 20] & _OPEN_FOR_WRITING:
        raise NotWhole("its writer has not closed it")
    return []
