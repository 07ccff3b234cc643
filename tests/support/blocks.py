"""Drives a back end's lane directly."""

import zlib

import numpy as np

from milepost.codec.base import Stored
from milepost.codec.block import Segment
from support.files import weights


def sample_blocks():
    """Every transform, at odd offsets, and on both sides of each frame size; with every bit pattern of a float."""
    random = np.random.default_rng(1)

    def bf16(count):
        return (weights(count, count).view("<u4") >> 16).astype("<u2").tobytes()

    return [
        [(b"odd", 1), (bf16(300_001), 2), (b"x", 1), (weights(70_000).tobytes(), 4)],
        [(weights(1 << 20, 2).tobytes(), 4)],
        [(np.square(weights(200_000, 3)).tobytes(), 4), (bytes(300_000), 4), (weights(40_000, 4, "f8").tobytes(), 8)],
        [(np.arange(1 << 16, dtype="<u2").tobytes(), 2), (random.bytes(400_000), 4), (random.bytes(80_000), 8)],
        [(random.bytes(300_001), 1), (b'{"loss": 1.5}, ' * 9_000, 1)],
        [(bf16(count), 2) for count in (1, 2, 255, 256, 4095, 32_768, 65_535, 65_536, 65_537, 262_144, 262_145)],
        [(weights(1).tobytes(), 4), (weights(1, 1, "f8").tobytes(), 8), (weights(9_000, 5, "f2").tobytes(), 2)],
        [(b"!", 1)],
    ]


def original(block):
    return b"".join(data for data, _ in block)


def encode(backend, algorithm, block):
    lane, coding, data = backend.lane(0), backend.coding(algorithm), original(block)
    lane.buffer[: len(data)] = data
    encoded = lane.encode(coding, [[Segment(len(part), transform) for part, transform in block]])
    assert encoded.blocks == [(len(data), len(encoded.data), zlib.crc32(data), zlib.crc32(encoded.data))]
    return coding, bytes(encoded.data)


def decode(backend, coding, stored, expected):
    lane = backend.lane(0)
    lane.buffer[: len(stored)] = stored
    block = Stored(len(expected), len(stored), zlib.crc32(expected), zlib.crc32(stored))
    return bytes(lane.decode(coding, [block], want_data=True))
