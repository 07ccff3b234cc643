"""Saves and loads on several gloo ranks. They are forked from one process, which imports torch for all of them."""

import sys
import threading
from argparse import Namespace
from pathlib import Path

import fsdp2
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import milepost.torch as mt
from milepost.errors import Invalid, Unavailable
from milepost.stores.directory import DirectoryStore
from milepost.torch.lightning import CheckpointIO
from support.states import assert_same, normal

HOME = Path(sys.argv[1])
LARGE = (6000, 2000)


def whole(value):
    if isinstance(value, dict):
        return {key: whole(child) for key, child in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def spread(tensor, placement):
    return distribute_tensor(tensor, init_device_mesh("cpu", (dist.get_world_size(),)), [placement], src_data_rank=None)


def on_two():
    sharded = fsdp2.state_of(*fsdp2.train(HOME / "fsdp", 4, 2, "cpu"), 4)
    state = whole(sharded)
    if dist.get_rank() == 0:
        torch.save(state, HOME / "expected.pt")
    state = {"large": spread(normal(*LARGE), Shard(0)), "small": spread(normal(50, 70), Shard(1))}
    state["one_row"], state["common"] = spread(normal(1, 9), Shard(0)), spread(normal(8), Replicate())
    dcp.save(state, storage_writer=mt.StorageWriter(HOME / "large", "step-1"))
    shards_are_refused(sharded)
    whole_values_are_saved()
    each_rank_saves_its_own_shard()
    the_lightning_plug_in(sharded)
    cached_plans_and_sharded_tensors()
    one_rank_fails()


def shards_are_refused(fsdp):
    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    states = {
        r"model\.0\.0\.weight": fsdp,
        r"state\.0\.0\.weight\.exp_avg": fsdp["optimizer"],
        "a tensor": Namespace(hidden=torch.nn.Parameter(spread(normal(4, 4), Shard(1)))),
        "sum": {"sum": DTensor.from_local(normal(4), line, [Partial()])},
        "hybrid": {"hybrid": distribute_tensor(normal(4), grid, [Replicate(), Shard(0)])},
        "old": {"old": sharded_tensor.zeros(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 5)},
    }
    for what, state in states.items():
        for save in (mt.save, mt.async_save):
            with pytest.raises(Invalid, match=f"only rank {dist.get_rank()}'s part of {what},.*StorageWriter"):
                save(state, HOME / "gpu0/refused", "step-1.pt")
    with pytest.raises(Invalid, match="StorageWriter"):
        mt.save(fsdp, HOME / "gpu0/refused", f"step-1-rank{1 - dist.get_rank()}.pt")
    assert not (HOME / "gpu0").exists()


def whole_values_are_saved():
    state = {
        "replicated": spread(normal(8), Replicate()),
        "on_a_mesh_of_one": distribute_tensor(normal(8), init_device_mesh("cpu", (2, 1)), [Replicate(), Shard(0)]),
    }
    on_rank_0 = {
        "new": distribute_tensor(normal(8), DeviceMesh("cpu", [0]), [Shard(0)]),
        "old": sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 5),
    }
    if dist.get_rank() == 0:
        mt.async_save(state, HOME / "whole", "step-1.pt").result()
        mt.save(on_rank_0, HOME / "alone", "step-1.pt")
        found = mt.load(HOME / "alone", weights_only=False)
        assert found["new"].to_local().equal(normal(8)) and found["old"].local_tensor().equal(torch.ones(4, 5))
    else:
        for absent in on_rank_0.values():
            with pytest.raises(Invalid, match="StorageWriter"):
                mt.save(absent, HOME / "alone", "step-1.pt")
    dist.barrier()
    assert_same(whole(mt.load(HOME / "whole")), dict.fromkeys(state, normal(8)))


def each_rank_saves_its_own_shard():
    rank, shard = dist.get_rank(), spread(normal(50, 70), Shard(1))
    for store, name in (
        (f"rank-{rank}", "step-1.pt"),
        (f"own/{rank}", "step-1.pt"),
        ("named", f"step-1-rank{rank}.pt"),
    ):
        mt.save(shard, HOME / store, name)
        assert_same(whole(mt.load(HOME / store, name)), normal(50, 70))
    other = mt.load(HOME / "named", f"step-1-rank{1 - rank}.pt")
    assert_same(other.to_local(), normal(50, 70).chunk(2, 1)[1 - rank].contiguous())
    if rank == 0:
        mt.save({"weight": shard}, HOME / "only-one", "step-1-rank0.pt")
    dist.barrier()
    if rank == 1:
        with pytest.raises(Invalid, match="holds another rank's part of weight"):
            mt.load(HOME / "only-one")


def the_lightning_plug_in(sharded):
    """Lightning saves on rank 0 alone, and then lets every rank go on."""
    plugin, path = CheckpointIO(HOME / "lightning"), HOME / "raw/best.ckpt"
    writing, may_write = DirectoryStore.writing, threading.Event()
    if dist.get_rank() == 0:
        with pytest.raises(Invalid, match="StorageWriter"):
            plugin.save_checkpoint({"state_dict": sharded}, path)
        assert not path.exists()
        plugin.save_checkpoint({"step": 1}, path)
        plugin.teardown()
        DirectoryStore.writing = lambda store, key: may_write.wait() and writing(store, key)
        plugin.save_checkpoint({"step": 2}, path)
    dist.barrier()
    threading.Timer(0.3, may_write.set).start()
    assert torch.load(path) == {"step": 2}
    plugin.teardown()
    DirectoryStore.writing = writing


def cached_plans_and_sharded_tensors():
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    state = {"weight": sharded_tensor.zeros(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 40, 50)}
    local = state["weight"].local_tensor()
    for step in (1, 2, 3):
        local.fill_(step + dist.get_rank())
        saving = dcp.async_save(
            state, storage_writer=mt.StorageWriter(HOME / "cached", f"step-{step}"), planner=planner
        )
        local.zero_()
        saving.result()
    for step in (1, 3):
        dcp.load(state, storage_reader=mt.StorageReader(HOME / "cached", f"step-{step}"))
        assert local.eq(step + dist.get_rank()).all()
    with pytest.raises(dcp.CheckpointException, match="the ranks picked different checkpoints"):
        dcp.load(state, storage_reader=mt.StorageReader(HOME / "cached", f"step-{1 + dist.get_rank()}"))


def one_rank_fails():
    def refuse(*_):
        raise Unavailable("the disk is full")

    if dist.get_rank() == 1:
        DirectoryStore.writing = refuse
    with pytest.raises(dcp.CheckpointException, match="the disk is full"):
        dcp.save({"a": spread(normal(50, 70), Shard(0))}, storage_writer=mt.StorageWriter(HOME / "cached", "step-4"))


def resume():
    model, optimizer = fsdp2.build("cpu")
    step = fsdp2.resume(model, optimizer, HOME / "fsdp")
    assert_same(whole(fsdp2.state_of(model, optimizer, step)), torch.load(HOME / "expected.pt"))


def on_three():
    resume()
    fetched, reading = [], DirectoryStore.reading
    DirectoryStore.reading = lambda store, key, offset, length: (
        fetched.append(length) or reading(store, key, offset, length)
    )
    state = {"large": spread(torch.zeros(LARGE), Shard(0)), "small": spread(torch.zeros(50, 70), Shard(0))}
    state["one_row"], state["common"] = spread(torch.zeros(1, 9), Shard(1)), spread(torch.zeros(8), Shard(0))
    dcp.load(state, storage_reader=mt.StorageReader(HOME / "large"))
    expected = {"large": normal(*LARGE), "small": normal(50, 70), "one_row": normal(1, 9), "common": normal(8)}
    assert_same(whole(state), expected)
    # A third, and what else is in the blocks at its ends.
    assert sum(fetched) < 0.48 * sum(pack.stat().st_size for pack in HOME.glob("large/data/*/*/*.pack"))
    fsdp2.train(HOME / "fsdp", 6, 2, "cpu")


def as_rank(rank, ranks, work):
    dist.init_process_group("gloo", f"file://{HOME}/rendezvous-{ranks}", rank=rank, world_size=ranks)
    work()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.optim.AdamW([torch.zeros(1)])  # Its first use imports a great deal.
    for ranks, work in ((2, on_two), (1, resume), (3, on_three)):
        torch.multiprocessing.start_processes(as_rank, (ranks, work), ranks, start_method="fork")
