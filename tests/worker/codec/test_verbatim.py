"""Untyped blocks that would not compress bypass the lanes. All others are coded."""

import threading
import time

import numpy as np
import pytest
import zstandard

from milepost.archive.write import file_encoder
from milepost.codec.block import BLOCK_BYTES
from milepost.codec.core.lane import CoreLane
from milepost.codec.cpu import CpuBackend
from support.files import flip_bit, packs, save_weights, snapshot, weights

ONE_CORE = "--device=cpu", "--threads=1"


def noise(length, seed=0):
    return np.random.default_rng(seed).bytes(length)


@pytest.fixture
def round_trip(cli, tmp_path):
    def stored_share(data, *options, store="store"):
        (tmp_path / "step-1").write_bytes(data)
        archived = cli("archive", tmp_path / "step-1", tmp_path / store, *ONE_CORE, *options)
        cli("restore", tmp_path / store, tmp_path / f"from-{store}", *ONE_CORE)
        assert snapshot(tmp_path / f"from-{store}/step-1") == snapshot(tmp_path / "step-1")
        return archived["storedBytes"] / len(data)

    return stored_share


@pytest.mark.parametrize("algorithm", ["zstd", "deflate", "none"])
def test_compressed_floats_are_stored_as_a_lane_would_without_one(round_trip, tmp_path, monkeypatch, algorithm):
    data = zstandard.compress(weights(3_000_001).tobytes(), 1)  # as Orbax does
    with monkeypatch.context() as patch:
        for verb in ("encode", "decode"):
            patch.setattr(CoreLane, verb, lambda *_: pytest.fail("a lane was used"))
        assert round_trip(data, f"--algorithm={algorithm}") < 1.001
    monkeypatch.setattr(file_encoder.verbatim, "may_gain", lambda *_: True)
    round_trip(data, f"--algorithm={algorithm}", store="by-lane")
    direct, by_lane = ([pack.read_bytes() for pack in packs(tmp_path / store)] for store in ("store", "by-lane"))
    assert direct and direct == by_lane


@pytest.mark.parametrize(
    ("data", "most"),
    [
        pytest.param(noise(30_001) * 139, 0.2, id="repeats"),
        pytest.param(noise(BLOCK_BYTES - (256 << 10)) + bytes(256 << 10), 0.95, id="zeros at the end"),
        pytest.param(weights(1 << 20).tobytes(), 0.95, id="floats of no known format"),
    ],
)
def test_what_compresses_is_still_coded(round_trip, data, most):
    assert round_trip(data) < most


def test_one_batch_can_hold_both_kinds(round_trip, monkeypatch):
    monkeypatch.setattr(CpuBackend, "batch_bytes", 64 << 20)  # as on a GPU
    monkeypatch.setattr(file_encoder, "RAMP_UP_PACKS", 1)
    text = b"ab" * (BLOCK_BYTES // 2)
    assert 0.6 < round_trip(noise(2 * BLOCK_BYTES) + text + noise(BLOCK_BYTES, 1) + text[::-1] + noise(999, 2)) < 0.61


@pytest.mark.parametrize("offset", [0, 14, 1000, -1])
def test_damage_is_found_in_the_header_and_in_the_bytes(cli, round_trip, tmp_path, offset):
    round_trip(noise(BLOCK_BYTES))
    flip_bit(packs(tmp_path / "store")[0], offset)
    cli.attempt("restore", tmp_path / "store", tmp_path / "again").fails_with("fails its checksum")
    assert not (tmp_path / "again/step-1").exists()


@pytest.mark.slow
def test_verbatim_blocks_pass_through_shares_a_copy_to_s3_and_a_partial_restore(cli, run, bucket, tmp_path):
    run.policy(fast=None, far={"s3": {"bucket": bucket}})
    checkpoint = save_weights(run.source / "step-1/model.safetensors").parent
    (checkpoint / "packed.bin").write_bytes(data := noise(5 * BLOCK_BYTES + 1_500_001))
    for number in range(2):
        run("sync", f"--share={number}/2", "--stage=compress", *ONE_CORE)
    run("sync", *ONE_CORE)
    for number in range(3):
        cli("restore", f"s3://{bucket}", tmp_path / "whole", f"--share={number}/3", "--crew=a", *ONE_CORE)
    assert snapshot(tmp_path / "whole/step-1") == snapshot(checkpoint)
    cli("restore", f"s3://{bucket}", tmp_path / "part", "--include=packed.bin", *ONE_CORE)
    assert (tmp_path / "part/step-1/packed.bin").read_bytes() == data


@pytest.mark.slow
def test_no_more_lanes_copy_verbatim_blocks_than_there_are_cores(cli, tmp_path, monkeypatch):
    inside, most, crc32 = [], [], file_encoder.verbatim.crc32

    def slowly(data):
        inside.append(None)
        time.sleep(0.02)
        most.append(len(inside))
        inside.pop()
        return crc32(data)

    monkeypatch.setattr(file_encoder.verbatim, "crc32", slowly)
    monkeypatch.setattr(CpuBackend, "cpu_slot", threading.Semaphore(1))  # as on a GPU
    (tmp_path / "step-1").write_bytes(noise(6 * BLOCK_BYTES))
    cli("archive", tmp_path / "step-1", tmp_path / "store", "--device=cpu", "--threads=3")
    cli("restore", tmp_path / "store", tmp_path / "out", "--device=cpu", "--threads=3")
    assert len(most) >= 12 and max(most) == 1
