"""Squeezes constant cells out of a frame, since an entropy coder would still spend a bit on each of their bytes.

What is left is the other cells, the bytes after the last whole cell, a bitmap of the cells that were left out, and the
two bytes that fill those. If all were left out there is no bitmap.
"""

import numpy as np
from numpy.typing import NDArray

from milepost.codec.block import CELL_BYTES, max_coded_size, squeezed_size
from milepost.errors import Corrupt

Bytes = NDArray[np.uint8]
_CELL = np.dtype((np.void, CELL_BYTES))
_SAMPLED_CELLS = 64
_LONGEST_STRIDE = 61  # a prime, so that it does not keep step with a tensor's rows
_FOUR_TIMES = 0x0001_0001_0001_0001


def may_have_constants(plane: Bytes) -> bool:
    sample = _sample(plane)
    return bool(np.count_nonzero(sample[:, 0] == sample[:, -1]))


def squeeze(frame: Bytes) -> tuple[Bytes, int]:
    """What is left, and how many cells were left out: the frame itself and none, if that would not pay."""
    sample = _sample(frame)
    candidates = sample[:, 0][sample[:, 0] == sample[:, -1]]
    if 32 * len(candidates) <= len(sample):
        return frame, 0
    # The least, because that is zero if there is any.
    fill, words = int(candidates.min()) & 0xFFFF, _words(frame)
    is_constant = (words != np.uint64(fill * _FOUR_TIMES)).view("<u8").ravel() == 0
    left_out = int(np.count_nonzero(is_constant))
    if squeezed_size(len(frame), left_out) > max_coded_size(len(frame)):
        return frame, 0
    kept = frame[: words.nbytes].view(_CELL)[~is_constant].view(np.uint8)
    bitmap = np.packbits(is_constant[: len(words) * (left_out < len(words))], bitorder="little")
    return np.concatenate([kept, frame[words.nbytes :], bitmap, np.array([fill], "<u2").view(np.uint8)]), left_out


def expand(squeezed: Bytes, left_out: int, frame: Bytes) -> None:
    count, tail = divmod(len(frame), CELL_BYTES)
    cells, kept_bytes = frame[: count * CELL_BYTES], (count - left_out) * CELL_BYTES
    low, high = squeezed[-2:].tolist()
    if low == high:  # A plain memset is fast at any address.
        cells[:] = low
    else:
        cells.view("<u2")[:] = high << 8 | low
    frame[len(cells) :] = squeezed[kept_bytes : kept_bytes + tail]
    if kept_bytes:
        kept = np.flatnonzero(np.unpackbits(~squeezed[kept_bytes + tail : -2], count=count, bitorder="little"))
        if len(kept) != count - left_out:
            raise Corrupt("a frame's bitmap does not fit its size")
        cells.view(_CELL)[kept] = squeezed[:kept_bytes].view(_CELL)


def _words(data: Bytes) -> NDArray[np.uint64]:
    """A row for each whole cell."""
    return data[: len(data) - len(data) % CELL_BYTES].view("<u8").reshape(-1, CELL_BYTES // 8)


def _sample(data: Bytes) -> NDArray[np.uint64]:
    return _words(data)[:: min(_LONGEST_STRIDE, len(data) // (CELL_BYTES * _SAMPLED_CELLS) | 1)]
