"""Tells from a few elements whether two runs of a checkpoint hold the same values, or one the other's roundings.

Elements are unsigned integers of their width. A wrong answer can only cost bytes: the writer does not rely on it.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Elements = NDArray[np.unsignedinteger[Any]]
KEY_ELEMENTS = 64
WIDTHS = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


def are_comparable(dtype: str, other: str) -> bool:
    return dtype == other or {dtype, other} == {"bfloat16", "float32"}


def key_of(head: Elements) -> int | None:
    """The signs, which no kind of rounding changes; where they say too little, the values. None for a constant."""
    signs = int.from_bytes(np.packbits(_signs(head), bitorder="little").tobytes(), "little")
    if 8 <= signs.bit_count() <= KEY_ELEMENTS - 8:
        return signs
    if (head == head[0]).all():
        return None
    if head.itemsize == 4:
        head = (head + (0x7FFF + (head >> 16 & 1)) >> 16).astype("<u2")
    return 1 << KEY_ELEMENTS | zlib.crc32(head.tobytes())


def keys_in(window: Elements) -> NDArray[np.uint64]:
    """The key of the signs at every position that has one."""
    signs, keys = _signs(window), np.empty(len(window) - KEY_ELEMENTS + 1, "<u8")
    for shift in range(min(8, len(keys))):
        packed = np.packbits(signs[shift:], bitorder="little")
        keys[shift::8] = np.ndarray(len(keys[shift::8]), "<u8", packed, strides=1)
    return keys


def agreeing(one: Elements, other: Elements) -> int:
    """How many elements agree from the start on. A lone exception, such as a NaN, does not end that."""
    if one.itemsize == other.itemsize:
        differs = one != other
    else:
        master, rounded = (one, other) if one.itemsize == 4 else (other, one)
        differs = rounded - (master >> 16) > 1
    differs[:-1] &= differs[1:]
    first = int(differs.argmax())
    return first if differs[first] else len(differs)


def _signs(elements: Elements) -> NDArray[np.bool_]:
    return elements.view(f"<i{elements.itemsize}") < 0
