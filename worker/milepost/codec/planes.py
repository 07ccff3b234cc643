"""Splits floats into planes with NumPy, and joins them again.

The top 16 bits of each float are rotated left by one, which puts the whole exponent of bf16 and fp32 into one byte.
Every step is a contiguous cast or shift, since those are the loops that NumPy vectorises; a strided copy is a tenth
as fast.
"""

import numpy as np
from numpy.typing import NDArray

from milepost.codec.block import Transform

Bytes = NDArray[np.uint8]


class Planes:
    """Scratch memory for segments up to a given size."""

    def __init__(self, capacity: int) -> None:
        self._scratch = np.empty((2, capacity), np.uint8)

    def split(self, data: Bytes, transform: int, low: Bytes, rest: Bytes, exponent: Bytes) -> None:
        a, b = self._scratch[:, : 2 * len(rest)].view("<u2")
        top = data.view("<u2")
        if transform == Transform.FLOAT32:
            np.copyto(low.view("<u2"), data.view("<u4"), casting="unsafe")
            # Read two bytes further on, each element's top half is where the cast takes it from.
            np.copyto(a[:-1], data[2:-2].view("<u4"), casting="unsafe")
            a[-1], top = top[-1], a
        elif transform == Transform.FLOAT64:
            low.view("<u2").reshape(-1, 3)[:] = top.reshape(-1, 4)[:, :3]
            a[:], top = top[3::4], a
        np.right_shift(top, 7, out=b)
        np.copyto(exponent, b, casting="unsafe")
        np.right_shift(b, 8, out=b)
        b += top
        b += top
        np.copyto(rest, b, casting="unsafe")

    def join(self, low: Bytes, rest: Bytes, exponent: Bytes, transform: int, data: Bytes) -> None:
        a, b = self._scratch[:, : 2 * len(rest)].view("<u2")
        top = data.view("<u2") if transform == Transform.FLOAT16 else a
        np.copyto(top, exponent)
        top <<= 8
        np.copyto(b, rest)
        top |= b
        top >>= 1
        b <<= 15
        top |= b
        if transform == Transform.FLOAT32:
            words, wide = data.view("<u4"), self._scratch[1, : len(data)].view("<u4")
            np.copyto(words, top)
            words <<= 16
            np.copyto(wide, low.view("<u2"))
            words |= wide
        elif transform == Transform.FLOAT64:
            halves = data.view("<u2").reshape(-1, 4)
            halves[:, :3], halves[:, 3] = low.view("<u2").reshape(-1, 3), top
