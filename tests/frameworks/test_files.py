"""NumPy's formats, zips beyond 4 GiB, and the values in a torch.save."""

import argparse
import os
import random

import numpy as np
import pytest
import torch

from milepost.format.file_tree import scan
from milepost.tensorfiles.torch_values import read_values
from support.files import snapshot, weights

pytestmark = pytest.mark.slow


def parsed(path):
    return scan(path).parsed[""]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int64", "uint8", "bool"])
def test_npy(tmp_path, dtype, version):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    with (path := tmp_path / "any name").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    [extent] = parsed(path).extents
    assert (extent.dtype, extent.shape, path.read_bytes()[extent.offset :]) == (dtype, (2, 3), array.tobytes())


def test_an_npz_is_compressed_by_its_arrays_and_odd_ones_stay_bytes(cli, tmp_path):
    arrays = {"a/b": weights(99_999), "scalar": np.float64(1), "columns": np.ones((2, 3), order="F")}
    odd = {"objects": np.array([{}]), "text": np.array(["é"]), "big": np.ones(3, ">f4"), "records": np.ones(2, "f4,i2")}
    np.savez(path := tmp_path / "step-1.npz", **arrays, **odd)
    assert [(e.name, e.shape) for e in parsed(path).extents] == [("a/b", (99_999,)), ("scalar", ()), ("columns", None)]
    archive = cli("archive", path, tmp_path / "store")
    cli("restore", tmp_path / "store", tmp_path / "out")
    assert archive["originalBytes"] > 1.15 * archive["storedBytes"]
    assert snapshot(tmp_path / "out" / path.name) == snapshot(path)


@pytest.mark.parametrize(("write", "dtype"), [(np.savez, ">f4"), (np.savez_compressed, "<f4")])
def test_an_array_that_cannot_be_exported_is_not_left_out_in_silence(cli, tmp_path, write, dtype):
    write(tmp_path / "step-1.npz", a=np.ones(3, dtype), b=np.ones(3))
    cli("archive", tmp_path / "step-1.npz", tmp_path / "store")
    attempt = cli.attempt("restore", tmp_path / "store", tmp_path / "out", "--tensors=*")
    attempt.fails_with("a of step-1.npz is compressed, big-endian")


@pytest.mark.parametrize(("write", "name"), [(np.save, "a.npy"), (np.savez, "a.npz"), (np.savez_compressed, "a.npz")])
def test_arrays_cut_short_anywhere_are_a_flaw(tmp_path, write, name):
    write(path := tmp_path / name, weights(5))
    assert parsed(path).flaw is None
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert parsed(path).flaw, size


def test_a_valid_npz_from_an_interrupted_save_is_a_flaw(tmp_path, monkeypatch):
    def interrupted(file, array, **_):
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        raise KeyboardInterrupt

    monkeypatch.setattr(np.lib.format, "write_array", interrupted)
    with pytest.raises(KeyboardInterrupt):
        np.savez(tmp_path / "a.npz", weight=weights(5))
    assert parsed(tmp_path / "a.npz").flaw == "the save was interrupted in weight.npy"


def test_a_torch_zip_beyond_four_gibibytes(tmp_path):
    """torch's own writer lays it out, and leaves a hole for each tensor's bytes."""
    state = {"large": torch.empty(2**31 + 9, dtype=torch.bfloat16), "after": torch.empty(5), "global_step": 7}
    with torch.serialization.skip_data():
        torch.save(state, path := tmp_path / "step-7.pt")
    large, after = parsed(path).extents
    assert (large.dtype, large.length, after.name) == ("bfloat16", 2**32 + 18, "after") and after.offset > 2**32
    with path.open("r+b") as file:
        file.seek(after.offset)
        file.write(weights(5).tobytes())
    assert torch.load(path, mmap=True)["after"].numpy().tobytes() == weights(5).tobytes()
    assert read_values(path, "global_step") == {"global_step": 7}
    os.truncate(path, 2**32)
    assert "cut short" in parsed(path).flaw


def test_values_are_read_without_unpickling(tmp_path):
    scores = {
        name: torch.tensor([9, 3], dtype=getattr(torch, name))[1] for name in ("bfloat16", "half", "double", "int")
    }
    loop = {"long": torch.ones(2)}
    loop["loop"] = loop
    torch.save({"scores": scores, "args": argparse.Namespace(size=2), "loop": loop, "other": 1}, tmp_path / "a.pt")
    values = read_values(tmp_path / "a.pt", "scores", "args", "loop", "absent")
    assert values.pop("loop")["loop"]["long"] is None
    assert values == {"scores": dict.fromkeys(scores, 3), "args": {"size": 2}}


def test_damaged_files_never_crash_a_reader(tmp_path):
    torch.save({"a": {"b": torch.tensor(1.0)}}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", weights(3))
    np.save(tmp_path / "a.npy", weights(3))
    chance = random.Random(0)
    for original in list(tmp_path.iterdir()):
        for attempt in range(200):
            data = bytearray(original.read_bytes())
            data[chance.randrange(len(data))] = chance.randrange(256)
            (path := original.with_stem(str(attempt))).write_bytes(data)
            assert all(extent.offset + extent.length <= len(data) for extent in parsed(path).extents)
            assert read_values(path, "a").keys() <= {"a"}
