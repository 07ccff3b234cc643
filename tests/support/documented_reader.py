"""Decodes a block as docs/format.md says, with none of Milepost's code."""

import io
import struct
import zlib

import numpy as np
import zstandard

_INFLATE = {"zstd": zstandard.decompress, "deflate": lambda frame: zlib.decompress(frame, -15)}


def read_block(stored, algorithm, frame_bytes, previous):
    """`previous` is the original bytes of the block before."""
    stream = io.BytesIO(stored)

    def words(count):
        return struct.unpack(f"<{count}I", stream.read(4 * count))

    segments = [(length, word & 255, word >> 8) for length, word in [words(2) for _ in range(*words(1))]]
    planes = [
        [min(frame_bytes, size - at) for at in range(0, size, frame_bytes)]
        for segment in segments
        for size in _plane_sizes(*segment)
    ]
    frame_words = iter(words(sum(map(len, planes))))

    def frame(size):
        left_out, stored_size = divmod(next(frame_words), 1 << 19)
        cells = size // 64
        squeezed = size - 64 * left_out + (left_out < cells) * -(-cells // 8) + 2 if left_out else size
        data = stream.read(stored_size)
        data = data if stored_size == squeezed else _INFLATE[algorithm](data)
        return _expanded(data, size, left_out) if left_out else data

    decoded = iter([b"".join(map(frame, sizes)) for sizes in planes])
    return b"".join(
        next(decoded) if transform == 1 else _joined(*(next(decoded) for _ in range(3)), transform, columns, previous)
        for _, transform, columns in segments
    )


def _plane_sizes(length, transform, columns):
    count = length // (transform & 15)
    profile = 2 * (count // columns + columns) if columns else 0
    return [length] if transform == 1 else [length - 2 * count + profile, count, count]


def _expanded(data, size, left_out):
    cells, tail = divmod(size, 64)
    stream, bitmap = io.BytesIO(data), data[64 * (cells - left_out) + tail : -2] or b"\xff" * cells
    whole = (data[-2:] * 32 if bitmap[n // 8] >> n % 8 & 1 else stream.read(64) for n in range(cells))
    return b"".join(whole) + stream.read(tail)


def _joined(low, rest, exponent, transform, columns, previous):
    count, width = len(rest), transform & 15
    rotated = np.frombuffer(exponent, "u1").astype("<u2") << 8 | np.frombuffer(rest, "u1")
    top = rotated >> 1 | rotated << 15
    if columns:
        profile = np.frombuffer(low[2 * count :], "<u2")
        predicted = (profile[:-columns, None] + profile[-columns:]).ravel()
        top = (top >> 3 | top << 13) + predicted
        top = np.where(top == predicted, 0, np.where(top == 0, predicted, top))
    others = np.frombuffer(low[: count * (width - 2)], "u1").reshape(count, width - 2)
    data = np.hstack([others, top.view("u1").reshape(count, 2)]).tobytes()
    if transform == 20:
        return (np.frombuffer(data, "<u4") + (np.frombuffer(previous, "<u2").astype("<u4") << 16) - 0x18000).tobytes()
    return data
