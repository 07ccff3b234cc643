"""Tells from a few elements whether two ranges hold the same values, or fp32 values and their bf16 roundings.

Elements are read as unsigned integers. A wrong answer only costs space, since the writer loses no data by it.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Elements = NDArray[np.unsignedinteger[Any]]
KEY_ELEMENTS = 64
_WHOLE_KEY = (1 << KEY_ELEMENTS) - 1
_SIGN_DIGITS = b"0" * 128 + b"1" * 128
WIDTHS = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


def are_comparable(dtype: str, other: str) -> bool:
    return dtype == other or {dtype, other} == {"bfloat16", "float32"}


def key_of(head: Elements) -> int | None:
    """A fingerprint of `KEY_ELEMENTS` elements that is the same for fp32 values and their bf16 roundings.

    It is their sign bits, or a checksum of the values if nearly all signs are equal. Constant values have no key.
    """
    signs = int(head.tobytes()[:: -head.itemsize].translate(_SIGN_DIGITS), 2)  # NumPy takes several times as long
    if 8 <= signs.bit_count() <= KEY_ELEMENTS - 8:
        return signs
    if (head == head[0]).all():
        return None
    if head.itemsize == 4:
        head = (head + (0x7FFF + (head >> 16 & 1)) >> 16).astype("<u2")
    return 1 << KEY_ELEMENTS | zlib.crc32(head.tobytes())


class KeyFilter:
    """Finds known keys of sign bits at any position in a window, with one table look-up for every eight elements.

    The window's signs are packed into bytes, and a key can begin at any bit. So each key is entered at eight shifts.
    """

    _MASK = (1 << 22) - 1

    def __init__(self) -> None:
        self._shifts = bytearray(self._MASK + 1)

    def add(self, key: int) -> None:
        for shift in range(8):
            self._shifts[key >> shift & self._MASK] |= 1 << shift

    def candidates(self, window: Elements) -> list[tuple[int, int]]:
        """The (position, key) of each place in the window that may hold a known key, in order."""
        signs = np.packbits(window.view(f"<i{window.itemsize}") < 0, bitorder="little").tobytes()
        words = np.ndarray(len(signs) - 3, "<u4", signs, strides=1)
        shifts = np.frombuffer(self._shifts, np.uint8).take(words & self._MASK)
        hits = np.flatnonzero(shifts)
        rows, columns = np.nonzero(np.unpackbits(shifts[hits, None], axis=1))
        return [
            (start, int.from_bytes(signs[start // 8 : start // 8 + 9], "little") >> start % 8 & _WHOLE_KEY)
            for start in (8 * hits[rows] - 7 + columns).tolist()
            if 0 <= start <= len(window) - KEY_ELEMENTS
        ]


def agreeing(one: Elements, other: Elements) -> int:
    """How many elements agree from the start on. A single mismatch, such as a NaN, is ignored."""
    if one.itemsize == other.itemsize:
        differs = one != other
    else:
        master, rounded = (one, other) if one.itemsize == 4 else (other, one)
        differs = rounded - (master >> 16) > 1
    differs[:-1] &= differs[1:]
    first = int(differs.argmax())
    return first if differs[first] else len(differs)
