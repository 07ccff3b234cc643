"""What keepWeights takes out of each format, and what it dares not. Real trainers are in tests/frameworks."""

import argparse
import collections
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import milepost.torch as mt
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.range_readers import DiskRangeReader
from milepost.format.file_tree import scan
from milepost.layouts.optimizer_state import Inseparable, optimizer_state
from milepost.layouts.weights import without_optimizer_state
from milepost.tensorfiles.base import Budget, Extent, NotUnderstood
from milepost.tensorfiles.pickle_graph import Graph
from support.optimizers import assert_same, held, mixed_precision, state_of, tier

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def aged(run, save, suffix=""):
    """Saves steps 1 and 2, and restores what is then left of step 1."""
    run.policy({"last": 1}, far=tier("far", {"last": 1}, {"last": 2}))
    for step in (1, 2):
        save(step, run.source / f"step-{step}{suffix}")
        warnings = run.sync()["warnings"]
    run.cli("restore", run.root / "far", run.root / "out", "--step=1")
    assert held(run, "far") == ([[1, 2], []] if warnings else [[2], [1]])
    return run.root / f"out/step-1{suffix}", warnings


@pytest.mark.slow
def test_mixed_precision_in_safetensors_shrinks_ninefold(run, cli):
    def save(step, path):
        path.mkdir()
        (path / "config.json").write_text("{}")
        (path / "empty").mkdir()
        tensors = mixed_precision(step, 1_200_000) | {"ema.w": torch.ones(3), "none": torch.ones(0)}
        safetensors.torch.save_file(tensors, path / "rank-0.safetensors", {"note": "kept"})

    path, _ = aged(run, save)
    assert sorted(found.name for found in path.iterdir()) == ["config.json", "empty", "rank-0.safetensors"]
    with safetensors.safe_open(path / "rank-0.safetensors", "pt") as file:
        assert (file.metadata(), set(file.keys())) == ({"note": "kept"}, {"model.w", "ema.w", "none"})
        assert_same(file.get_tensor("model.w"), mixed_precision(1, 1_200_000)["model.w"])
    weights, whole = cli("list", run.root / "far")
    assert whole["originalBytes"] / weights["storedBytes"] > 9


@pytest.mark.parametrize("protocol", [2, 5])
def test_torch_save_keeps_all_else_as_it_was(run, protocol):
    def state(step):
        return state_of(step) | {
            "ema": state_of(step + 9)["model"],
            "args": argparse.Namespace(betas=(0.9, 0.999), state="param_groups", text="x" * 70_000),
            "views": [*torch.arange(12.0).reshape(3, 4).t()],
            "fp8": torch.ones(5).to(torch.float8_e4m3fn).view(torch.uint8),
            "nothing": torch.ones(0),
        }

    path, _ = aged(run, lambda step, path: torch.save(state(step), path, pickle_protocol=protocol), ".pt")
    expected = {key: value for key, value in state(1).items() if key != "optimizer"}
    for mmap in (False, True):
        assert_same(loaded := torch.load(path, weights_only=False, mmap=mmap), expected)
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    assert loaded["model"]._metadata == expected["model"]._metadata and zipfile.ZipFile(path).testzip() is None


def test_an_average_that_the_optimizer_holds_stays(run):
    def state(step):
        found = state_of(step)
        inside = {"opt": found["optimizer"], "ema": [torch.rand(40)], "decay": 0.9}  # as NeMo's EMAOptimizer has it
        return {"state_dict": found["model"], "optimizer_states": [inside]}

    path, _ = aged(run, lambda step, path: torch.save(state(step), path), ".pt")
    expected = state(1)
    del expected["optimizer_states"][0]["opt"]
    assert_same(torch.load(path), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_dcp_loads_the_weights_and_knows_of_no_optimizer(run, threads):
    def save(step, path):
        dcp.save(state_of(step), storage_writer=dcp.FileSystemWriter(path, thread_count=threads), no_dist=True)

    path, _ = aged(run, save)
    for reader in (dcp.FileSystemReader(path), mt.StorageReader(run.root / "far", "step-1")):
        dcp.load(into := {"model": state_of(5)["model"], "step": 0}, storage_reader=reader, no_dist=True)
        assert_same(into, {"model": state_of(1)["model"], "step": 1})
    assert b"optimizer" not in (path / ".metadata").read_bytes()
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(state_of(5), checkpoint_id=path, no_dist=True)


def test_dcp_keeps_options_that_are_named_like_an_optimizer(run):
    options = {"opt": {"width": 16, "activation": "gelu"}}
    path, _ = aged(run, lambda step, path: dcp.save(state_of(step) | options, checkpoint_id=path, no_dist=True))
    dcp.load(into := {"opt": {"width": 0, "activation": ""}}, checkpoint_id=path, no_dist=True)
    assert into == options and b"param_groups" not in (path / ".metadata").read_bytes()


@pytest.mark.parametrize("is_dcp", [False, True])
def test_archives_that_a_trainer_saved_itself(run, is_dcp):
    run.policy(spec={"source": None}, far=tier("far", {"last": 1}, {"last": 2}))
    for step in (1, 2):
        if is_dcp:
            dcp.save(state_of(step), storage_writer=mt.StorageWriter(run.root / "far", f"step-{step}"), no_dist=True)
        else:
            mt.save(state_of(step), run.root / "far", f"step-{step}.pt")
    run.sync()
    assert held(run, "far") == [[2], [1]] and mt.latest(run.root / "far").startswith("step-2")
    run.cli("restore", run.root / "far", out := run.root / "out", "--step=1")
    if is_dcp:
        dcp.load(loaded := {"model": state_of(5)["model"], "step": 0}, checkpoint_id=out / "step-1", no_dist=True)
    assert_same(loaded if is_dcp else torch.load(out / "step-1.pt"), {"model": state_of(1)["model"], "step": 1})


def legacy(step, path):
    torch.save(state_of(step), path, _use_new_zipfile_serialization=False)


def in_an_object(step, path):
    torch.save(argparse.Namespace(**state_of(step)), path)


def arrays(step, path):
    np.savez(path, **{name: tensor.float().numpy() for name, tensor in mixed_precision(step).items()})


def with_a_mask(step, path):
    state = state_of(step)
    state["optimizer"]["state"][0]["mask"] = torch.ones(1500, 1500, dtype=torch.bool)
    torch.save(state, path)


def dcp_of_safetensors(step, path):
    writer = dcp.FileSystemWriter(path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    dcp.save(mixed_precision(step), storage_writer=writer, no_dist=True)


@pytest.mark.parametrize(
    ("save", "suffix", "why"),
    [
        (legacy, ".pt", "cannot be written without"),
        (in_an_object, ".pt", "inside an object"),
        (with_a_mask, ".pt", "optimizer.state.0.mask is no known optimizer state"),
        (arrays, ".npz", "cannot be written without"),
        (dcp_of_safetensors, "", "cannot be written without"),
        (lambda step, path: torch.save(state_of(step)["model"], path), ".pt", "no optimizer state was found"),
        (lambda step, path: path.write_bytes(b"%d" % step * 99), ".bin", "cannot be found"),
    ],
)
def test_what_cannot_be_taken_apart_stays_whole(run, save, suffix, why):
    _, [warning] = aged(run, save, suffix)
    assert why in warning


def names_that_go(**files):
    """Each file is {name: elements}. What a model holds is bf16."""
    extents = {
        path: [
            Extent(10**9 * n, count * (2 if is_half else 4), "bfloat16" if is_half else "float32", name)
            for n, (name, count) in enumerate(tensors.items())
            for is_half in [name.startswith(("model.", "module.", "decoder."))]
        ]
        for path, tensors in files.items()
    }
    unwanted = optimizer_state(extents)
    return {e.name for path, offsets in unwanted.items() for e in extents[path] if e.offset in offsets}


MOMENT, ZERO_3 = "optimizer_state_dict.optimizer_state_dict.state.0.exp_avg", "optimizer_state_dict.fp32_flat_groups.0"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(
            {
                "zero_model_states.pt": {"frozen_param_fragments.a": 9000},
                "zero_optim_states.pt": {ZERO_3: 900, MOMENT: 900},
            },
            {MOMENT},
            id="frozen parameters are no copy of ZeRO-3's masters",
        ),
        pytest.param(
            {"model.safetensors": {"model.a": 800}, "zero_optim_states.pt": {ZERO_3: 900, MOMENT: 900}},
            {MOMENT},
            id="nor are too few gathered ones",
        ),
        pytest.param(
            {"": {"model.a": 90, "exp_avg.a": 90, "master.a": 90, "master.b": 90, "exp_avg.c": 9}},
            {"exp_avg.a", "master.a"},
            id="a master without a copy",
        ),
        pytest.param(
            {"": {"model.optimizer.exp_avg": 9, "opt_proj.weight": 9, "optim.state.0.exp_avg": 9}},
            {"optim.state.0.exp_avg"},
            id="a model's own names",
        ),
        pytest.param(
            {"mp_rank_00/model_optim_rng.pt": {"model.a": 900}, "mp_rank_00/distrib_optim.pt": {"0.param": 900}},
            {"0.param"},
            id="Megatron's legacy files",
        ),
        pytest.param(
            {
                "__0_0.distcp": {
                    "decoder.a": 900,
                    "chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.param": 960,
                }
            },
            {"chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.param"},
            id="Megatron's padded buckets",
        ),
        pytest.param(
            {"": {"state.model.a": 9, "state.optimizers.DecoupledAdamW.state.a.exp_avg_sq": 9}},
            {"state.optimizers.DecoupledAdamW.state.a.exp_avg_sq"},
            id="Composer",
        ),
    ],
)
def test_only_what_is_known_goes(files, expected):
    assert names_that_go(**files) == expected


@pytest.mark.parametrize("name", ["state.0.z", "state.0.slow_param", "state.0.master_param", "weight"])
def test_an_optimizer_that_may_hold_weights_makes_it_uncertain(name):
    with pytest.raises(Inseparable, match=f"{name} in optimizer.pt"):
        names_that_go(**{"model.pt": {"model.a": 9}, "optimizer.pt": {"state.0.exp_avg_sq": 9, name: 9}})


LEAVES = st.none() | st.integers() | st.text() | st.binary() | st.dates()
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner, inner, inner)
        | st.frozensets(st.integers())
        | st.dictionaries(st.text(), inner).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(VALUES, VALUES, st.integers(2, 5), st.integers(0, 500))
@pytest.mark.slow
def test_a_cut_pickle_is_the_rest_even_where_that_refers_into_the_cut(shared, other, protocol, position):
    data = pickle.dumps({"cut": [other, shared], "a": shared, "b": {"cut": shared}}, protocol)
    graph = Graph(data, Budget(len(data)))
    graph.root.cut(lambda key, _: key.plain == "cut")
    assert (rest := pickle.loads(graph.dump())) == {"a": shared, "b": {"cut": shared}}
    assert rest["a"] is rest["b"]["cut"] or isinstance(shared, int)
    with pytest.raises(NotUnderstood):
        Graph(data[: position % len(data)], Budget(len(data)))


@pytest.mark.parametrize("name", ["state.pt", "state.safetensors", ".metadata"])
def test_damaged_headers_end_in_a_refusal_or_in_files(tmp_path, name):
    if name == ".metadata":
        dcp.save(state_of(1, width=2), checkpoint_id=tmp_path, no_dist=True)
    else:
        (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(mixed_precision(1, 4), tmp_path / name)
    sound, generator, outcomes = (tmp_path / name).read_bytes(), random.Random(name), collections.Counter()
    for _ in range(int(os.environ.get("MILEPOST_MUTATIONS", 60))):
        data = bytearray(sound)
        data[generator.randrange(len(data))] = generator.choice([*b"(tuhq0K}R", generator.randrange(256)])
        (tmp_path / name).write_bytes(data)
        try:
            outcomes[bool(without_optimizer_state(DiskRangeReader(FileSource(scan(tmp_path)))).entries)] += 1
        except Inseparable:
            outcomes["refused"] += 1
    assert outcomes.keys() == {True, "refused"}
