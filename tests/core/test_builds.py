"""Other builds of the core: with AddressSanitizer and UBSan, with libFuzzer, for arm64, and with a fault."""

import os
import random
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from milepost import core
from milepost.codec import open_backend
from milepost.codec.block import DIFFERENCES, Transform
from milepost.codec.core.lane import CoreLane
from milepost.codec.core.self_test import working_core
from milepost.codec.frames import FrameCoder
from support.blocks import RESIDUAL, encode, sample_batches
from support.delta_checks import encode_against
from support.files import rounded, second_moments, weights

pytestmark = pytest.mark.slow
HERE, CORE = Path(__file__).parent, core.PATH.parent
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
DECODE_BLOCK, DECODE_FRAME, ROUND_TRIP = range(3)
ALGORITHMS = {"zstd": 1, "deflate": 2}


def build(compiler, output, *options):
    subprocess.run(
        [compiler, f"@{CORE}/compile_flags.txt", "-g", f"-I{CORE}", *options, *CORE.glob("*.c"), "-o", output],
        check=True,
    )
    return output


def harness_input(target, algorithm, frame_bytes, word, data):
    return struct.pack("<BBBI", target, ALGORITHMS[algorithm], frame_bytes.bit_length() - 13, word) + data


def small_inputs():
    masters, cpu = weights(3000), open_backend("cpu", 1)
    masters[1000:2000] = 0
    segments = [(masters.tobytes(), transform) for transform in (1, 2, 4, 8, RESIDUAL)]
    for algorithm in ALGORITHMS:
        for data, transform, *columns in [*segments, (second_moments(32, 40).tobytes(), 4, 40)]:
            base = [(rounded(masters).tobytes(), 2)]
            coding, (_, stored) = encode(cpu, algorithm, [base, [(data, transform, *columns)]])
            yield harness_input(DECODE_BLOCK, algorithm, coding.frame_bytes, 0, stored)
            yield harness_input(ROUND_TRIP, algorithm, 4096, transform | sum(columns) << 8, data)
        for transform in (Transform.DIFFERENCE16, Transform.DIFFERENCE32):
            data, coding = masters.tobytes(), cpu.coding(algorithm)
            stored, _ = encode_against(cpu, coding, data, np.roll(masters, 1).tobytes(), transform)
            yield harness_input(DECODE_BLOCK, algorithm, coding.frame_bytes, 0, stored)
            yield harness_input(ROUND_TRIP, algorithm, 4096, transform, data)
        for count, mask in [(300, 0xFF), (3000, 0xFF), (3000, 7), (3000, 1)]:
            plane = (weights(count).view("<u4") >> 23 & mask).astype("u1").data
            coded = FrameCoder().compress(algorithm, plane, has_repeats=False)
            yield harness_input(DECODE_FRAME, algorithm, 4096, count, coded)


def large_inputs():
    for data, transform, *columns in (segment for batch in sample_batches() for block in batch for segment in block):
        for frame_bytes in (256 << 10, 4 << 20):
            yield harness_input(ROUND_TRIP, "zstd", frame_bytes, transform | sum(columns) << 8, data)


def largest_differences():
    data = np.random.default_rng(0).bytes(4 << 20)
    return [harness_input(ROUND_TRIP, "zstd", 4096, transform, data) for transform in DIFFERENCES]


def damaged(inputs, count):
    generator = random.Random(0)
    for _ in range(count):
        data = bytearray(generator.choice(inputs))
        for _ in range(generator.randint(1, 3)):  # Headers are at the start, and Zstandard's streams start at the end.
            data[int(generator.choice([1, -1]) * generator.random() ** 4 * len(data))] ^= 1 << generator.randrange(8)
        yield bytes(data[: generator.randrange(len(data))] if generator.random() < 0.1 else data)


def digests(command, inputs):
    joined = b"".join(struct.pack("<I", len(data)) + data for data in inputs)
    found = [*map(int, subprocess.check_output(command, input=joined, timeout=200).split())]
    assert len(found) == len(inputs)
    return found


def test_good_and_damaged_input_stays_inside_its_buffers(tmp_path):
    harness, small = build("gcc", tmp_path / "harness", "-O1", *SANITIZERS, HERE / "harness.c"), [*small_inputs()]
    found = digests([harness], [*small, *large_inputs(), *largest_differences(), *damaged(small, 5000)])
    assert zlib.crc32((weights(3000).view("<u4") >> 23).astype("u1")) in found


def test_the_comparisons_with_the_reference_pass_under_the_sanitizers(tmp_path):
    library = build("gcc", tmp_path / "core.so", "-O1", *SANITIZERS, "-shared", "-fPIC")
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    settings = {"MILEPOST_TEST_CORE": str(library), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    if not os.environ.get("MILEPOST_LONG"):
        settings["MILEPOST_EXAMPLES"] = "25"
    # Without the conftest, which would take the outer run's cluster down at the end.
    command = [sys.executable, "-m", "pytest", "--quiet", "--capture=sys", "--noconftest", "-pno:cacheprovider"]
    subprocess.run([*command, HERE / "test_against_reference.py"], env=os.environ | settings, check=True)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user and gcc-aarch64-linux-gnu")
def test_arm64_gives_the_same_bytes(tmp_path):
    arm = build("aarch64-linux-gnu-gcc", tmp_path / "arm", "-O3", "-static", HERE / "harness.c")
    native, small = build("gcc", tmp_path / "native", "-O3", HERE / "harness.c"), [*small_inputs()]
    inputs = [*small, *large_inputs(), *damaged(small, 2000)]
    assert digests(["qemu-aarch64", arm], inputs) == digests([native], inputs)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang and libclang-rt-dev")
def test_libfuzzer_finds_nothing(tmp_path):
    options = "-O2", *SANITIZERS, "-fsanitize=fuzzer", "-fno-sanitize-coverage=trace-cmp", "-DWITH_LIBFUZZER"
    fuzzer, seconds = (
        build("clang", tmp_path / "fuzzer", *options, HERE / "harness.c"),
        os.environ.get("MILEPOST_FUZZ_SECONDS", "300"),
    )
    (tmp_path / "corpus").mkdir()
    for number, data in enumerate(small_inputs()):
        (tmp_path / f"corpus/{number}").write_bytes(data)
    subprocess.run(
        [fuzzer, f"-max_total_time={seconds}", "-timeout=20", "-max_len=16384", "corpus"], cwd=tmp_path, check=True
    )


def test_a_core_that_was_built_wrongly_is_not_used(tmp_path, monkeypatch, caplog, request):
    sources = shutil.copytree(CORE, tmp_path / "core")
    (sources / "planes.c").write_text((sources / "planes.c").read_text().replace("0x18000", "0x8000"))
    subprocess.run(["gcc", "-shared", "-fPIC", *sources.glob("*.c"), "-o", tmp_path / "core.so"], check=True)
    assert isinstance(open_backend("cpu", 1).lane(0), CoreLane)
    faulty = core.load_core(tmp_path / "core.so")
    monkeypatch.setattr("milepost.codec.core.self_test.load_core", lambda: faulty)
    request.addfinalizer(working_core.cache_clear)
    working_core.cache_clear()
    assert not isinstance(open_backend("cpu", 1).lane(0), CoreLane) and "fails a self-test" in caplog.text


@pytest.mark.parametrize("kind", ["empty", "for another machine", "another library"])
def test_a_core_that_does_not_load_is_named_and_done_without(tmp_path, caplog, kind):
    real = core.PATH.read_bytes()
    contents = {
        "empty": b"",
        "for another machine": real[:18] + b"\x15" + real[19:],  # ELF's number for PowerPC
        "another library": real.replace(b"milepost_decode", b"milepost_recode"),
    }
    (tmp_path / "core.so").write_bytes(contents[kind])
    assert core.load_core(tmp_path / "core.so") is None and "is damaged" in caplog.text
