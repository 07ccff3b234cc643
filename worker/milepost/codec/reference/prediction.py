"""Predicts a matrix of Adam's second moments from its rows and columns, so that only the errors are stored.

A gradient is an outer product, so its mean square is close to a row's factor times a column's. The top 16 bits of a
float are close to its logarithm, which makes that a sum of two integers. The profile has one for each row and column.
"""

import numpy as np
from numpy.typing import NDArray

Halves = NDArray[np.uint16]
_SAMPLED_COLUMNS, _SAMPLED_ROWS = 128, 64
# Centred on this, errors lie in the low 12 bits. The rotation moves the upper 8 of those into the exponent plane.
_CENTRE = 0x800
_ROTATION = 3
# A prediction has only three mantissa bits. More would gain nothing, and would fill the zero bits of rounded moments.
_PROFILE_MASK = ~15


class Prediction:
    """One segment's profile, and the conversion between its elements' top 16 bits and their prediction errors."""

    def __init__(self, profile: Halves, columns: int) -> None:
        self._rows, self._columns = profile[:-columns], profile[-columns:]

    def fit(self, halves: Halves) -> None:
        """Computes the profile from fp32 values, viewed as 16-bit halves. Zeros are ignored, since they stay zeros."""
        tops = halves[1::2].reshape(len(self._rows), -1)
        left = tops[:, :_SAMPLED_COLUMNS].astype(np.int32)
        rows = left.sum(1, np.int32) // np.maximum(1, (left != 0).sum(1, np.int32)) & _PROFILE_MASK
        used = np.flatnonzero(rows)
        used = used[:: 1 + len(used) // (_SAMPLED_ROWS + 1)]
        sample = tops[used].astype(np.int32)
        counts = sample != 0
        sample -= rows[used, None]
        sample *= counts
        self._rows[:] = rows - _CENTRE
        self._columns[:] = sample.sum(0, np.int32) // np.maximum(1, counts.sum(0, np.int32)) & _PROFILE_MASK

    def subtract(self, tops: Halves, start: int, scratch: Halves) -> None:
        """Turns top halves into errors, in place. `tops` is whole rows, beginning at element `start`."""
        self._predict(start, scratch)
        _swap_with_zero(tops, scratch)
        tops -= scratch
        _rotate_left(tops, _ROTATION, scratch)

    def add(self, errors: Halves, start: int, scratch: Halves) -> None:
        _rotate_left(errors, 16 - _ROTATION, scratch)
        self._predict(start, scratch)
        errors += scratch
        _swap_with_zero(errors, scratch)

    def _predict(self, start: int, out: Halves) -> None:
        matrix, first = out.reshape(-1, len(self._columns)), start // len(self._columns)
        np.add(self._rows[first : first + len(matrix), None].copy(), self._columns.copy(), matrix)


def _swap_with_zero(tops: Halves, predicted: Halves) -> None:
    """Swaps zero and the predicted value, so that a zero's error is zero and an unused row stays constant."""
    if not tops.min() or (tops == predicted).any():
        tops ^= predicted * ((tops == 0) | (tops == predicted))


def _rotate_left(values: Halves, bits: int, scratch: Halves) -> None:
    np.right_shift(values, np.uint16(16 - bits), scratch)
    values *= np.uint16(1 << bits)  # faster than the shift
    values |= scratch
