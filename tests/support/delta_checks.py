"""Checks of archives with deltas, which the tests run on CPUs and on a GPU."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest

from milepost.codec.block import Segment, Transform
from milepost.codec.deltas import NO_BASE, Comparison, delta_lane
from milepost.codec.statistics import Measurement
from milepost.stores.buffers import fill_from_mirror, mirror_of, on_host
from support.files import rounded, second_moments, snapshot, weights
from support.mixed_precision import save_tensors


def moved(values, distance, seed):
    """fp32 weights after some training. They are about 0.02 in size."""
    return values + np.random.default_rng(seed).standard_normal(values.shape, np.float32) * np.float32(distance)


def _fill(lane, data):
    mirror_of(lane.buffer)[: len(data)] = data
    fill_from_mirror(lane.buffer[: len(data)])


def _load(backend, coding, base):
    """Puts the bytes at offset 1 of the lane's area for bases."""
    lane = delta_lane(backend, 0)
    _fill(lane, b"x" + base)
    data, stored = lane.encode(coding, [[Segment(1 + len(base), Transform.BYTES)]], Measurement())
    _fill(lane, bytes(on_host(data)))
    lane.load_bases(coding, stored, [NO_BASE], 0)
    return lane


def encode_against(backend, coding, data, base, transform):
    lane = _load(backend, coding, base)
    _fill(lane, b"xyz" + data)
    coded, stored = lane.encode_deltas(coding, [[Segment(len(data), transform)]], [3], [1], Measurement())
    return bytes(on_host(coded)), stored


def decode_against(backend, coding, coded, stored, base):
    lane = _load(backend, coding, base)
    _fill(lane, coded)
    return bytes(on_host(lane.decode_deltas(coding, stored, [1], True)))


def compare(backend, data, base, width):
    lane = _load(backend, backend.coding("auto"), base)
    _fill(lane, data)
    return lane.compare([Comparison(0, 1, len(data), width)])[0]


class Series:
    """Archives one checkpoint after another with deltas, and restores each."""

    def __init__(self, cli, directory, store=None, device="cpu"):
        self.cli, self.directory, self.device = cli, directory, device
        self.store, self.expected = store or directory / "store", {}

    def save(self, files):
        """`files` has the tensors of each safetensors file, or its bytes."""
        step = len(self.expected) + 1
        (root := self.directory / f"step-{step}").mkdir(parents=True)
        for name, content in files.items():
            (root / name).write_bytes(content) if isinstance(content, bytes) else save_tensors(root / name, content)
            os.utime(root / name, (1.7e9 + step, 1.7e9 + step))
        self.expected[step] = snapshot(root)
        return root

    def add(self, files, *options):
        """Returns the original and the stored bytes of each method. `all` has the index too."""
        root = self.save(files)
        archived = self.cli("archive", root, self.store, "--deltas", "--device", self.device, "--threads=2", *options)
        self.check(len(self.expected))
        original, stored = Counter(), Counter(all=archived["storedBytes"])
        for row in self.cli("inspect", self.store, "--step", len(self.expected))["methods"]:
            original[row["method"]], stored[row["method"]] = row["originalBytes"], row["storedBytes"]
        return original, stored

    def check(self, step, device=None):
        shutil.rmtree(out := self.directory / "out", ignore_errors=True)
        self.cli("restore", self.store, out, "--step", step, "--device", device or self.device, "--threads=2")
        assert snapshot(out / f"step-{step}") == self.expected[step]

    def alone(self):
        """What the last checkpoint takes without deltas."""
        shutil.rmtree(store := self.directory / "alone", ignore_errors=True)
        root = self.directory / f"step-{len(self.expected)}"
        return self.cli("archive", root, store, "--device", self.device)["storedBytes"]


def layers(sizes, seed=0):
    return {f"layers.{number}.weight": weights(size, seed + number) for number, size in enumerate(sizes)}


def in_bf16(tensors):
    return {name: rounded(tensor) for name, tensor in tensors.items()}


def check_unchanged_tensors_are_stored_once(series):
    """Tensors of every size stay the same, while they are reordered, renamed, and moved to other files."""
    frozen = in_bf16(layers([3_000_001, 70_000, *[9000] * 300, 1_200_000]))
    size, names = sum(tensor.nbytes for tensor in frozen.values()), [*frozen]
    tokenizer = np.random.default_rng(0).bytes(300_000)
    series.add({"model.safetensors": frozen, "tokenizer.model": tokenizer})
    shuffled = [names[number] for number in np.random.default_rng(1).permutation(len(names))]
    for files in [
        {"model.safetensors": frozen},
        {"model.safetensors": {"new": weights(33), **frozen}},
        {f"model-{n}.safetensors": {name: frozen[name] for name in shuffled[n::2]} for n in range(2)},
        {"model.safetensors": {f"_orig_mod.{name}": tensor for name, tensor in frozen.items()}},
    ]:
        original, stored = series.add(files | {"tokenizer.model": tokenizer})
        assert original["unchanged"] >= size + len(tokenizer) and stored["all"] < size / 100


def check_differences(series, distance, ratio):
    before = layers([2_500_000, 300_001])
    series.add({"model.safetensors": in_bf16(before)})
    after = {name: moved(tensor, distance, 99) for name, tensor in before.items()}
    original, stored = series.add({"model.safetensors": in_bf16(after)})
    assert original["difference"] == 2 * 2_800_001 and original["difference"] / stored["all"] > ratio
    # Weights that then stop changing cost nothing, although what they repeat is a difference.
    original, stored = series.add({"model.safetensors": in_bf16(after)})
    assert original["unchanged"] >= 2 * 2_800_001 and stored["all"] < 2000


def mixed_precision(masters, seed):
    moments = {
        f"exp_avg.{name}": weights(tensor.size, [seed, n, 1]) for n, (name, tensor) in enumerate(masters.items())
    }
    return {
        "model.safetensors": in_bf16(masters) | {"tied.weight": rounded(masters["layers.0.weight"])},
        "optimizer.safetensors": {f"master.{name}": tensor for name, tensor in masters.items()}
        | moments
        | {"exp_avg_sq": second_moments(300 + seed, 512)[:300]},
    }


def check_mixed_precision(series):
    masters = layers([2_200_000, 50_000])
    count = sum(tensor.size for tensor in masters.values())
    original, stored = series.add(mixed_precision(masters, 1))
    assert original["residual"] == 4 * count and stored["all"] < 1.001 * series.alone()
    masters = {name: moved(tensor, 1e-4, 99) for name, tensor in masters.items()}
    original, stored = series.add(files := mixed_precision(masters, 2))
    assert (original["difference"], original["residual"]) == (2 * count, 4 * count)
    assert original["duplicate"] == 2 * 2_200_000, original
    assert stored["residual"] == pytest.approx(2 * count, rel=0.02), stored
    original, stored = series.add(files)
    assert stored["all"] < 4000


def check_nothing_grows(series):
    """Each tensor changes in a way for which a difference from its base would be larger."""
    before = layers([400_000] * 4 + [3000] * 200)
    series.add({"model.safetensors": in_bf16(before), "full.safetensors": {"weight": weights(400_000, 7)}})
    after = layers([400_000] * 4 + [3000] * 200, seed=1000)
    after["layers.1.weight"] = np.zeros(400_000, np.float32)
    after["layers.2.weight"] = np.where(np.random.default_rng(0).random(400_000) < 0.9, 0, before["layers.2.weight"])
    original, stored = series.add(
        {"model.safetensors": in_bf16(after), "full.safetensors": {"weight": weights(400_000, 8)}}
    )
    assert not original["difference"] and stored["all"] < 1.002 * series.alone()
