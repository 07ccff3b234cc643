"""What keepCompact rounds in each format, and what it leaves exact. Real trainers are in tests/frameworks."""

import random
import re
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.range_readers import DiskRangeReader
from milepost.format.checkpoint import Checkpoint
from milepost.format.file_tree import scan
from milepost.layouts.compact import with_rounded_state
from milepost.layouts.optimizer_state import Inseparable
from support.optimizers import changed, check_crcs, compact_tier, forms, mantissa_bits, mixed_precision, state_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PLANNED = Checkpoint(
    id="0" * 16, name="step-1", step=1, original_bytes=0, fingerprints=[], inode_digest="", sample="", saved_at=0
)


def view_of(path, moment_bits=3, master_bits=15):
    return with_rounded_state(DiskRangeReader(FileSource(scan(path))), PLANNED.as_compact(moment_bits, master_bits))


def compacted(tmp_path, state, **bits):
    """Returns the state as it loads from a compact torch.save file, and the bits that the manifest would give."""
    torch.save(state, path := tmp_path / "step-1.pt")
    described, source = view_of(path, **bits)
    (path := tmp_path / "compact.pt").write_bytes(source.peek(0, 0, source.entries[0].size))
    assert check_crcs(path) == 1
    return torch.load(path), (described.precision.moment_bits, described.precision.master_bits)


def values(count=1000, dtype=torch.float32):
    return (torch.rand(count) + 0.01).to(dtype)


def with_masters(dtype, key="fp32_from_fp16_params", **more_weights):
    master = values()
    return {
        "model": {"w": master.to(dtype, copy=True), **more_weights},
        "optimizer": {key: master, "exp_avg": values()},
    }


@pytest.mark.parametrize(
    ("optimizer", "moments"),
    [
        (partial(torch.optim.AdamW, amsgrad=True), {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}),
        (partial(torch.optim.SGD, momentum=0.9), {"momentum_buffer"}),
        (partial(torch.optim.RMSprop, momentum=0.9), {"square_avg", "momentum_buffer"}),
        (partial(torch.optim.RMSprop, momentum=0.9, centered=True), {"momentum_buffer"}),
    ],
)
def test_only_moments_change_in_fp32_training(tmp_path, optimizer, moments):
    after, bits = compacted(tmp_path, state := state_of(1, optimizer=optimizer))
    assert {tuple(name.split(".")[::3]) for name in changed(state, after)} == {("optimizer", key) for key in moments}
    assert bits == (3, 23) and after["model"]["2.weight"].data_ptr() == after["model"]["0.weight"].data_ptr()


def test_scalars_averages_code_books_and_unknown_tensors_stay_exact(tmp_path):
    exact = {name: values() for name in ("absmax1", "qmap1", "z", "ax", "ema")}
    exact |= {"step": torch.tensor(1001.0), "momentum_buffer": torch.tensor([0.3]), "exp_inf": values(9, torch.float64)}
    exact |= {"state1": torch.arange(99, dtype=torch.uint8), "max_exp_avg_sq": {"scale": values(), "qmap": values()}}
    rounded = {"state2": values(), "exp_avg": values(dtype=torch.bfloat16), "exp_avg_sq": values(dtype=torch.float16)}
    state = {"model": {"w": values(), "exp_avg": values()}, "optimizer": exact | rounded}
    after, _ = compacted(tmp_path, state)
    assert changed(state, after) == {f"optimizer.{name}" for name in rounded}
    assert [mantissa_bits(after["optimizer"][name]) for name in rounded] == [3, 3, 3]
    assert changed(state, compacted(tmp_path, state, moment_bits=7)[0]) == {"optimizer.state2", "optimizer.exp_avg_sq"}


@pytest.mark.parametrize(("dtype", "asked", "kept"), [(torch.bfloat16, 15, 15), (torch.float16, 7, 10)])
def test_masters_are_rounded_beside_16_bit_weights(tmp_path, dtype, asked, kept):
    after, bits = compacted(tmp_path, state := with_masters(dtype), master_bits=asked)
    master = after["optimizer"]["fp32_from_fp16_params"]
    assert (mantissa_bits(master), bits) == (kept, (3, kept))
    assert torch.equal(master.to(dtype), state["model"]["w"]) and not changed(state["model"], after["model"])


@pytest.mark.parametrize(
    "state",
    [
        pytest.param(with_masters(torch.float32), id="fp32 weights"),
        pytest.param(with_masters(torch.bfloat16, router=values(8)), id="some fp32 weights"),
        pytest.param(with_masters(torch.bfloat16, "fp32_flat_groups"), id="ZeRO-3"),
        pytest.param(with_masters(torch.bfloat16) | {"model": {"buffer": values(8, torch.bfloat16)}}, id="no weights"),
    ],
)
def test_masters_that_may_be_the_only_weights_stay_exact(tmp_path, state):
    after, bits = compacted(tmp_path, state)
    assert (changed(state, after), bits) == ({"optimizer.exp_avg"}, (3, 23))


def test_a_moment_that_shares_its_memory_with_anything_else_stays_exact(tmp_path):
    shared, counted, flat = values(), values(), values()
    moments = [{"exp_avg": shared[:500]}, {"exp_avg": counted[1:], "step": counted[0]}]
    state = {"optimizer": [*moments, {"exp_avg": flat[:9], "exp_avg_sq": flat[9:]}], "model": {"w": shared[500:]}}
    assert changed(state, compacted(tmp_path, state)[0]) == {"optimizer.2.exp_avg", "optimizer.2.exp_avg_sq"}


@pytest.mark.parametrize("writer", ["torch.save", "dcp"])
def test_the_bytes_are_the_same_however_they_are_read(tmp_path, writer):
    """Workers read different ranges in any order, and a range may end inside a value or a checksum."""
    (root := tmp_path / "step-1").mkdir()
    if writer == "dcp":
        dcp.save(state_of(1), checkpoint_id=root, no_dist=True)
    else:
        torch.save(state_of(1), root / "état.pt")
    size, draw = (source := view_of(root)[1]).entries[-1].size, random.Random(0)
    last, cuts = len(source.entries) - 1, [0, *sorted(draw.sample(range(1, size), 2000)), size]
    pieces = {
        start: bytes(source.peek(last, start, end - start)) for start, end in draw.sample([*pairwise(cuts)], 2001)
    }
    whole = bytes(view_of(root)[1].peek(last, 0, size))
    assert b"".join(pieces[start] for start in cuts[:-1]) == whole != (root / source.entries[-1].path).read_bytes()
    (root / source.entries[-1].path).write_bytes(whole)
    assert check_crcs(root)


def aged(run, save, suffix="", **bits):
    """Saves steps 1 and 2, and restores what is then left of step 1."""
    run.policy({"last": 1}, far=compact_tier("far", {"last": 1}, {"last": 2}, **bits))
    for step in (1, 2):
        save(step, run.source / f"step-{step}{suffix}")
        warnings = run.sync()["warnings"]
    run.cli("restore", run.root / "far", run.root / "out", "--step=1")
    assert forms(run, "far") == ([[1, 2], [], []] if warnings else [[2], [1], []])
    return run.root / f"out/step-1{suffix}", warnings


@pytest.mark.slow
def test_mixed_precision_in_safetensors_needs_under_half_its_bytes(run, cli):
    def save(step, path):
        safetensors.torch.save_file(mixed_precision(step, 1_200_000), path)

    path, _ = aged(run, save, ".safetensors", masterBits=15)
    after = safetensors.torch.load_file(path)
    assert changed(mixed_precision(1, 1_200_000), after) == {"master.w", "exp_avg.w", "exp_avg_sq.w"}
    assert [mantissa_bits(after[f"{kind}.w"]) for kind in ("master", "exp_avg", "exp_avg_sq")] == [15, 7, 7]
    compact, whole = cli("list", run.root / "far")
    assert compact["originalBytes"] == whole["originalBytes"] > 2.5 * compact["storedBytes"]


@pytest.mark.parametrize("form", ["torch_save", "safetensors"])
def test_dcp(run, form):
    def save(step, path):
        kind = dcp.filesystem.SerializationFormat(form)
        del (state := state_of(step))["model"]["2.weight"]  # safetensors has no tied weights.
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, serialization_format=kind), no_dist=True)

    path, warnings = aged(run, save)
    if form == "torch_save":
        dcp.load(after := {"optimizer": state_of(5)["optimizer"]}, checkpoint_id=path, no_dist=True)
        assert check_crcs(path)
        after = after["optimizer"]["state"][0]
    else:
        loaded = safetensors.torch.load((path / "__0_0.distcp").read_bytes()[_image_in(path) :])
        after = {key: loaded[f"optimizer.state.0.{key}"] for key in ("step", "exp_avg", "exp_avg_sq")}
    assert not warnings and changed(state_of(1)["optimizer"]["state"][0], after) == {"exp_avg", "exp_avg_sq"}


def _image_in(path):
    items = dcp.FileSystemReader(path).read_metadata().storage_data
    return next(item.offset for index, item in items.items() if index.fqn == "model.0.weight")


@pytest.mark.parametrize("writer", ["save", "StorageWriter"])
def test_what_milepost_torch_has_saved(run, cli, writer):
    store = run.root / "far"
    for step in (1, 2):
        if writer == "save":
            mt.save(state_of(step), store, f"step-{step}.pt")
        else:
            dcp.save(state_of(step), storage_writer=mt.StorageWriter(store, f"step-{step}"), no_dist=True)
    run.policy(spec={"source": None}, far=compact_tier("far", {"last": 1}, {"last": 2}))
    run.sync()
    with pytest.warns(UserWarning, match="step-1.* is compact, not exact: .* moments rounded to 7"):
        if writer == "save":
            after = mt.load(store, "step-1.pt")
        else:
            dcp.load(after := state_of(5), storage_reader=mt.StorageReader(store, "step-1"), no_dist=True)
    assert {name.rpartition(".")[2] for name in changed(state_of(1), after)} == {"exp_avg", "exp_avg_sq"}
    assert check_crcs(run.root / cli("restore", store, run.root / "out", "--step=1")["path"])


def with_a_list_of_checksums(path):
    torch.save(state_of(1), path / "state.pt")
    (path / "SHA256SUMS").write_text("")


@pytest.mark.parametrize(
    ("save", "why"),
    [
        (lambda path: torch.save(state_of(1)["model"], path / "a.pt"), "no optimizer state that can be rounded"),
        (
            lambda path: torch.save(state_of(1), path / "a.pt", _use_new_zipfile_serialization=False),
            "cannot be changed",
        ),
        (lambda path: np.savez(path / "optimizer.npz", exp_avg=values()), "cannot be changed"),
        (lambda path: torch.save({"exp_avg": values(9, torch.bfloat16)}, path / "optim.pt"), "no more mantissa bits"),
        (lambda path: (path / "state.zst").write_bytes(b"opaque"), "tensors in its files cannot be found"),
        (with_a_list_of_checksums, "SHA256SUMS may hold checksums"),
    ],
)
def test_what_it_cannot_round(tmp_path, save, why):
    save(tmp_path)
    with pytest.raises(Inseparable, match=why):
        view_of(tmp_path, 7, 23)


def test_a_zip_with_its_checksums_elsewhere_stays_whole(run):
    def save(step, path):
        torch.save(state_of(step), path)
        path.write_bytes(re.sub(rb"(?s)PK\x07\x08....", bytes(8), path.read_bytes()))

    _, warnings = aged(run, save, ".pt")
    assert warnings == ["keepCompact keeps all of step-1.pt: the checksums inside its files cannot be found"]
