"""Splits floats into planes with NumPy, and joins them again.

The top 16 bits of each float are rotated left by one, which puts the whole exponent of bf16 and fp32 into one byte.
Every step is a contiguous cast or shift, since those are the loops that NumPy vectorises, on a tile that stays in
the core's own cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.codec.block import Transform

Bytes = NDArray[np.uint8]
Halves = NDArray[np.uint16]
_TILE_ELEMENTS = 128 << 10
_1, _7, _8, _15, _16 = np.uint16(1), np.uint16(7), np.uint16(8), np.uint16(15), np.uint32(16)


class Planes(NamedTuple):
    low: Bytes
    rest: Bytes
    exponent: Bytes


class Splitter:
    def __init__(self) -> None:
        self._a, self._b = np.empty((2, _TILE_ELEMENTS), "<u2")
        self._wide = np.empty(_TILE_ELEMENTS, "<u4")

    def split(self, whole: Bytes, transform: int, planes: Planes) -> None:
        for data, low, rest, exponent, a, b in self._tiles(whole, transform, planes):
            top = data
            if transform == Transform.FLOAT32:
                low[:] = data.view("<u4")
                # Read one half further on, each element's top half is where the cast takes it from.
                a[:-1], a[-1], top = data[1:-1].view("<u4"), data[-1], a
            elif transform == Transform.FLOAT64:
                low.reshape(-1, 3)[:] = data.reshape(-1, 4)[:, :3]
                a[:], top = data[3::4], a
            np.right_shift(top, _7, b)
            exponent[:] = b
            b >>= _8
            b += top
            b += top
            rest[:] = b

    def join(self, planes: Planes, transform: int, whole: Bytes) -> None:
        for data, low, rest, exponent, a, b in self._tiles(whole, transform, planes):
            a[:], b[:] = exponent, rest
            a <<= _8
            a |= b
            a >>= _1
            b <<= _15
            np.bitwise_or(a, b, data if transform == Transform.FLOAT16 else a)
            if transform == Transform.FLOAT32:
                words, wide = data.view("<u4"), self._wide[: len(a)]
                wide[:], words[:] = a, low
                wide <<= _16
                words |= wide
            elif transform == Transform.FLOAT64:
                data.reshape(-1, 4)[:, :3], data[3::4] = low.reshape(-1, 3), a

    def _tiles(
        self, whole: Bytes, width: int, planes: Planes
    ) -> Iterator[tuple[Halves, Halves, Bytes, Bytes, Halves, Halves]]:
        data, low, halves = whole.view("<u2"), planes.low.view("<u2"), width // 2
        for start in range(0, len(planes.rest), _TILE_ELEMENTS):
            end = min(start + _TILE_ELEMENTS, len(planes.rest))
            yield (
                data[start * halves : end * halves],
                low[start * (halves - 1) : end * (halves - 1)],
                planes.rest[start:end],
                planes.exponent[start:end],
                self._a[: end - start],
                self._b[: end - start],
            )
