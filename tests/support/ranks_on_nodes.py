"""Two gloo ranks with a directory each. They save with DCP, and after a line on standard input load from two others."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

HOME = Path(sys.argv[1])


def state(seed):
    torch.manual_seed(seed)
    sharded = distribute_tensor(torch.randn(6000, 1000), init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None)
    return {"sharded": sharded, **{f"replicated-{n}": torch.randn(100) for n in range(4)}}


def save(rank):
    dcp.save(state(0), checkpoint_id=HOME / f"disk-{rank}/run/step-1")


def load(rank):
    dcp.load(loaded := state(1), checkpoint_id=HOME / f"new-{rank}/run/step-1")
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state(0).items())


def as_rank(rank, work):
    dist.init_process_group("gloo", f"file://{HOME}/{work.__name__}.meeting", rank=rank, world_size=2)
    work(rank)
    dist.barrier()


torch.optim.AdamW([torch.zeros(1)])  # It imports torch._dynamo, as each rank otherwise would.
for work in (save, load):
    torch.multiprocessing.start_processes(as_rank, (work,), nprocs=2, start_method="fork")
    print(work.__name__, flush=True)
    sys.stdin.readline()
