"""Stores floats as their differences from a base, and estimates what that would save.

The arithmetic is on the bits and wraps around, so any values come back exactly. A difference is zigzagged, so that 0,
-1, 1, -2 become 0, 1, 2, 3. Only the top halves that are not zero are stored, and a bitmap says which those are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.codec.block import Bytes
from milepost.codec.deltas import Likeness
from milepost.codec.reference.planes import Planes

_SAMPLES = 4096


def split(original: Bytes, base: Bytes, width: int, planes: Planes) -> None:
    halves = _zigzagged(original.view(f"<u{width}"), base.view(f"<u{width}"))
    tops, low_bytes = halves[:, -1], len(original) - 2 * len(halves)
    changed, bitmap = tops[tops != 0], np.packbits(tops != 0, bitorder="little")
    for plane in planes:
        plane[:] = 0
    planes.low[:low_bytes].view("<u2")[:] = halves[:, :-1].ravel()
    planes.low[low_bytes : low_bytes + len(bitmap)] = bitmap
    planes.rest[: len(changed)], planes.exponent[: len(changed)] = changed, changed >> 8


def join(planes: Planes, base: Bytes, width: int, original: Bytes) -> None:
    count = len(original) // width
    halves, low_bytes = np.zeros((count, width // 2), "<u2"), len(original) - 2 * count
    changed = np.flatnonzero(np.unpackbits(planes.low[low_bytes:], count=count, bitorder="little"))
    halves[:, :-1] = planes.low[:low_bytes].view("<u2").reshape(count, width // 2 - 1)
    halves[changed, -1] = planes.exponent[: len(changed)].astype("<u2") << 8 | planes.rest[: len(changed)]
    words = halves.ravel().view(f"<u{width}")
    original.view(f"<u{width}")[:] = base.view(f"<u{width}") + (words >> 1 ^ -(words & 1))


def compare(original: Bytes, base: Bytes, width: int) -> Likeness:
    if (is_same := np.array_equal(original, base)) or not width:
        return Likeness(float(not is_same), 0, 0)
    new, old = (data.view(f"<u{width}")[:: len(original) // width // _SAMPLES | 1] for data in (original, base))
    tops, differences = new >> 8 * width - 16, _zigzagged(new, old)[:, -1]
    changed = differences[differences != 0]
    plain = _coded_bits(tops << 1 | tops >> 15) + _coded_bits(tops >> 7)
    difference = _entropy(differences != 0) + _coded_bits(changed) + _coded_bits(changed >> 8)
    return Likeness(1, plain / len(new), difference / len(new))


def _zigzagged(new: NDArray[Any], old: NDArray[Any]) -> NDArray[np.uint16]:
    """A row for each element, with the 16-bit halves of its zigzagged difference."""
    difference = new - old
    zigzagged: NDArray[Any] = difference << 1 ^ -(difference >> 8 * new.itemsize - 1)
    return zigzagged.view("<u2").reshape(len(new), -1)


def _entropy(values: NDArray[Any]) -> float:
    """The information in the values' low bytes, in bits."""
    counts = np.bincount(values.astype(np.uint8))
    return float((counts[counts > 0] * np.log2(len(values) / counts[counts > 0])).sum())


def _coded_bits(values: NDArray[Any]) -> float:
    """A Huffman code spends at least a bit on each byte, unless all are the same."""
    return (bits := _entropy(values)) and max(bits, len(values))
