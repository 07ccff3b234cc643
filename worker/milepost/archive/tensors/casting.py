"""Converts between floating-point types as PyTorch does, on arrays of raw bits, since NumPy has no bfloat16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOATS = ("bfloat16", "float16", "float32", "float64")
_QUIET_NAN = 0x7FC0


def values_of(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The numbers that these bits stand for. A bfloat16 is the upper half of a float32."""
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32) if dtype == "bfloat16" else bits.view(dtype)


def bits_of(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Rounds to the nearest, ties to even. Raises FloatingPointError if a finite value is too large for float16."""
    with np.errstate(all="ignore"):
        values = values.astype("float64" if dtype == "float64" else "float32", copy=False)
    if dtype == "float16":
        with np.errstate(all="ignore", over="raise"):
            return values.astype(np.float16).view(np.uint16)
    bits = values.view(f"u{values.itemsize}")
    if dtype != "bfloat16":
        return bits
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    result: NDArray[Any] = rounded.astype(np.uint16)
    if (is_nan := np.isnan(values)).any():  # Rounding would turn some NaNs into infinities or zeros.
        result[is_nan] = _QUIET_NAN
    return result


def cast(bits: NDArray[Any], source: str, target: str) -> NDArray[Any]:
    return bits if source == target else bits_of(values_of(bits, source), target)
