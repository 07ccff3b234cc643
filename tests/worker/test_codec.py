import struct
import zlib

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.codec import open_backend, usable_cpus
from milepost.codec.block import read_header
from milepost.codec.cuda.geometry import Geometry
from milepost.errors import Corrupt, Invalid
from support.blocks import decode, encode, original, sample_blocks
from support.files import weights

CPU = open_backend("cpu", 1)


@pytest.mark.parametrize("algorithm", ["zstd", "deflate", "none"])
def test_blocks_round_trip(algorithm):
    for block in sample_blocks():
        coding, stored = encode(CPU, algorithm, block)
        assert decode(CPU, coding, stored, original(block)) == original(block)


@pytest.mark.parametrize("algorithm", ["zstd", "deflate"])
def test_a_reader_written_from_the_format_document_agrees(algorithm):
    """No code of Milepost's reads here, only zlib and libzstd."""
    inflate = zstandard.decompress if algorithm == "zstd" else lambda frame: zlib.decompress(frame, -15)
    for block in sample_blocks():
        coding, stored = encode(CPU, algorithm, block)
        [count] = struct.unpack_from("<I", stored)
        segments = list(struct.iter_unpack("<II", stored[4 : 4 + 8 * count]))
        planes = [[n] if w == 1 else [n // w * (w - 2), n // w, n // w] for n, w in segments]
        step = coding.frame_bytes
        plain_sizes = [min(step, size - at) for sizes in planes for size in sizes for at in range(0, size, step)]
        offset, split = 4 + 8 * count + 4 * len(plain_sizes), b""
        for plain, size in zip(
            plain_sizes, struct.unpack_from(f"<{len(plain_sizes)}I", stored, 4 + 8 * count), strict=True
        ):
            frame, offset = stored[offset : offset + size], offset + size
            split += frame if size == plain else inflate(frame)
        result = b""
        for length, width in segments:
            data, split = np.frombuffer(split[:length], "u1"), split[length:]
            if width > 1:
                n = length // width
                rotated = data[-n:].astype("<u2") << 8 | data[-2 * n : -n]
                top = (rotated >> 1 | rotated << 15).view("u1").reshape(n, 2)
                data = np.hstack([data[: -2 * n].reshape(n, width - 2), top])
            result += data.tobytes()
        assert result == original(block)


def test_planes_beat_plain_zstd_and_noise_does_not_grow():
    bf16 = (weights(2 << 20).view("<u4") >> 16).astype("<u2").tobytes()
    assert len(encode(CPU, "zstd", [(bf16, 2)])[1]) < 0.88 * len(zstandard.compress(bf16, 3))
    noise = np.random.default_rng(0).bytes(4 << 20)
    for transform in (1, 2, 4):
        assert len(noise) < len(encode(CPU, "zstd", [(noise, transform)])[1]) < 1.0001 * len(noise)


def test_the_sign_plane_of_second_moments_is_coded_too():
    squares = np.square(weights(1 << 20))
    signed = squares * np.random.default_rng(0).choice(np.float32([-1, 1]), len(squares))
    sizes = [len(encode(CPU, "zstd", [(values.tobytes(), 4)])[1]) for values in (squares, signed)]
    assert sizes[1] - sizes[0] > 0.9 * len(squares) / 8


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from(["zstd", "deflate"]), st.integers(0, 3000), st.integers(1, 255))
def test_a_malformed_block_with_a_right_checksum_is_refused(algorithm, offset, mask):
    block = [(b"abc" * 500, 1), (weights(3000).tobytes(), 2)]
    coding, stored = encode(CPU, algorithm, block)
    damaged = bytearray(stored)
    damaged[offset % 60 if mask % 2 else -offset] ^= mask
    try:
        assert decode(CPU, coding, damaged, original(block)) == original(block)
    except Corrupt as error:
        assert "block" in str(error) or "frame" in str(error)


def test_the_gpu_geometry_finds_the_frames_that_the_cpu_wrote():
    blocks = sample_blocks()
    stored = [encode(CPU, "none", block) for block in blocks]
    frame_bytes = stored[0][0].frame_bytes
    headers = [
        read_header(memoryview(s), len(original(b)), frame_bytes) for b, (_, s) in zip(blocks, stored, strict=True)
    ]
    shape = Geometry([header.segments for header in headers], frame_bytes, 16)
    assert shape.frame_sizes.tolist() == [size for header in headers for size in header.frame_sizes]
    assert not (shape.frame_offsets % 16).any()
    offsets = shape.stored_offsets(shape.frame_sizes)
    assert offsets[-1] + shape.frame_sizes[-1] == sum(len(data) for _, data in stored)


def test_ans_is_refused_on_a_cpu():
    with pytest.raises(Invalid, match="only on a GPU"):
        CPU.coding("ans")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "350000 100000"}, 4),
        ({"cpu.max": "max 100000"}, 224),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 224),
        ({}, 224),
    ],
)
def test_threads_follow_the_containers_limit(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(224))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == expected
