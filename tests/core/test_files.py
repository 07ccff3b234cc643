"""The compiled core reads and writes files itself, with the same results as through Python."""

import os
import resource
import signal
from contextlib import contextmanager

import pytest

from milepost.archive.chunking import SMALL_BLOCK_BYTES
from milepost.codec.core.lane import CoreLane
from support.delta_checks import layers, mixed_precision
from support.files import flip_bit, packs, snapshot, transfer_in_python
from support.mixed_precision import save_tensors


@pytest.fixture
def checkpoint(tmp_path):
    files = mixed_precision(layers([2_200_001, 50_000]), 1)
    del files["model.safetensors"]["tied.weight"]
    for name, tensors in files.items():
        save_tensors(tmp_path / "step-1" / name, tensors)
    return tmp_path / "step-1"


@pytest.fixture
def decoded_in_python(monkeypatch):
    """Collects the length of each block that is not left to the core."""
    lengths, decode = [], CoreLane.decode
    monkeypatch.setattr(
        CoreLane, "decode", lambda *call, **more: lengths.extend(b.length for b in call[2]) or decode(*call, **more)
    )
    return lengths


@contextmanager
def files_limited_to(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_each_way_restores_what_the_other_has_archived(cli, checkpoint, tmp_path, monkeypatch, decoded_in_python):
    def restore(store):
        decoded_in_python.clear()
        cli("restore", tmp_path / store, out := tmp_path / f"out-{len(os.listdir(tmp_path))}", "--threads=1")
        assert snapshot(out / "step-1") == snapshot(checkpoint)
        return max(decoded_in_python, default=0)

    in_core = cli("archive", checkpoint, tmp_path / "core", "--threads=1")
    with monkeypatch.context() as patch:
        transfer_in_python(patch)
        in_python = cli("archive", checkpoint, tmp_path / "python", "--threads=1")
        assert restore("core") == SMALL_BLOCK_BYTES
    assert restore("python") == restore("core") == 0
    assert in_core["storedBytes"] == pytest.approx(in_python["storedBytes"], rel=0.001)
    tensors = [cli("inspect", tmp_path / store)["components"] for store in ("core", "python")]
    assert [row["originalBytes"] for row in tensors[0]] == [row["originalBytes"] for row in tensors[1]]


@pytest.mark.parametrize("where", [0.001, 0.3, 0.999])
def test_damage_is_reported(cli, checkpoint, tmp_path, where):
    cli("archive", checkpoint, store := tmp_path / "store", "--threads=1")
    [pack] = packs(store)
    flip_bit(pack, int(where * pack.stat().st_size))
    cli.attempt("restore", store, tmp_path / "out", "--threads=1").fails_with("is damaged", "fails its checksum")
    os.truncate(pack, 1000)
    assert cli.attempt("verify", store, "--threads=1").code


def test_a_write_that_fails_is_reported(cli, checkpoint, tmp_path):
    cli("archive", checkpoint, tmp_path / "store", "--threads=1")
    with files_limited_to(3_000_000):
        cli.attempt("archive", checkpoint, tmp_path / "other", "--threads=1").fails_with("File too large")
        cli.attempt("restore", tmp_path / "store", tmp_path / "out", "--threads=1").fails_with("File too large")
    assert not packs(tmp_path / "other") and not (tmp_path / "out/step-1").exists()
