import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from milepost.errors import Invalid, Unavailable
from support.files import packs
from support.states import assert_same, blank, dense_state, normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def loaded(like, store, name=None, **options):
    dcp.load(found := blank(like), storage_reader=mt.StorageReader(store, name), **options)
    return found


def test_a_state_comes_back(cli, store):
    dcp.save(dense_state(), storage_writer=mt.StorageWriter(store, name="step-1000"))
    dcp.save(dense_state(seed=1), storage_writer=mt.StorageWriter(store), checkpoint_id="step-2000")
    assert [archive["step"] for archive in cli("list", store)] == [1000, 2000]
    assert_same(loaded(dense_state(), store), dense_state(seed=1))
    assert_same(loaded(dense_state(), store, checkpoint_id="step-1000"), dense_state())


def test_what_a_worker_archived_loads(cli, tmp_path):
    dcp.save(dense_state(), storage_writer=dcp.FileSystemWriter(tmp_path / "step-1/inner", thread_count=2))
    cli("archive", tmp_path / "step-1", tmp_path / "store", "--device", "cpu", "--threads", 1)
    dcp.load(found := blank(dense_state()), storage_reader=mt.StorageReader(tmp_path / "store", path="inner"))
    assert_same(found, dense_state())
    with pytest.raises(Invalid, match=r"has no \.metadata; it has inner/\.metadata"):
        mt.StorageReader(tmp_path / "store")


def test_targets_of_another_dtype_or_layout(tmp_path):
    dcp.save({"a": normal(30, 40), "b": normal(30, 40, seed=1)}, storage_writer=mt.StorageWriter(tmp_path, "step-1"))
    found = {"a": torch.zeros(30, 40, dtype=torch.bfloat16), "b": torch.zeros(40, 30).T}
    dcp.load(found, storage_reader=mt.StorageReader(tmp_path))
    assert_same(found, {"a": normal(30, 40).bfloat16(), "b": normal(30, 40, seed=1)})


def test_the_state_may_change_once_async_save_returns(tmp_path, gate):
    class Doubling(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            gate.wait()
            return value * 2 if item.index.fqn == "model.half" else super().transform_object(item, value)

    state, expected = dense_state() | {"seen": [1, 2]}, dense_state() | {"seen": [1, 2]}
    saving = dcp.async_save(state, storage_writer=mt.StorageWriter(tmp_path, "step-1"), planner=Doubling())
    for tensor in (*state["model"].values(), state["views"]["conjugated"], state["scalar"]):
        tensor.zero_()
    state["seen"].append(3)
    gate.opened.set()
    saving.result()
    expected["model"]["half"] *= 2
    assert_same(loaded(expected, tmp_path), expected)


def test_a_failed_save_leaves_nothing_and_does_not_hold_up_the_next(tmp_path, gate):
    class Failing(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            raise ValueError("no plan")

    state, writer = {"weight": normal(5000)}, mt.StorageWriter(tmp_path, "step-1")
    gate.error = Unavailable("the disk is full")
    gate.opened.set()
    for planner, message in ((Failing(), "no plan"), (None, "the disk is full")):
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.async_save(state, storage_writer=writer, planner=planner).result()
    assert mt.latest(tmp_path) is None and not packs(tmp_path)
    gate.error = None
    dcp.async_save(state, storage_writer=writer).result()
    assert_same(loaded(state, tmp_path), state)


def test_the_wrong_kind_of_checkpoint_names_the_right_call(tmp_path):
    mt.save({}, tmp_path, "step-1.pt")
    with pytest.raises(Invalid, match=r"use milepost\.torch\.load"):
        mt.StorageReader(tmp_path)
    dcp.save({"step": 2}, storage_writer=mt.StorageWriter(tmp_path, "step-2"))
    with pytest.raises(Invalid, match="use StorageReader"):
        mt.load(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="has no name"):
        dcp.save({"step": 3}, storage_writer=mt.StorageWriter(tmp_path))


def test_fsdp2_on_two_ranks_loads_on_one_and_on_three(cli, tmp_path):
    tests = Path(__file__).parents[2]
    path = os.pathsep.join([str(tests), str(tests.parent / "examples"), *sys.path])
    command = [sys.executable, "-B", "-W", "ignore", "-m", "support.ranks", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}, check=True, timeout=300)
    assert cli.names(tmp_path / "fsdp") == ["step-2", "step-4", "step-6"]
    assert [len(list(data.iterdir())) for data in sorted((tmp_path / "fsdp/data").iterdir())].count(3) == 2
    assert cli.names(tmp_path / "cached") == ["step-1", "step-2", "step-3"]
