"""One of two gloo ranks. It saves with DCP, or if it has been resumed, checks what it loads."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def state(seed):
    torch.manual_seed(seed)
    sharded = distribute_tensor(torch.randn(6000, 1000), init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None)
    return {"sharded": sharded, "replicated": torch.randn(100)}


home, rank, is_resumed = sys.argv[1], int(sys.argv[2]), bool(os.environ["MILEPOST_RESUME_PATH"])
dist.init_process_group("gloo", f"file://{home}/meeting-{is_resumed}", rank=rank, world_size=2)
if is_resumed:
    dcp.load(loaded := state(1), checkpoint_id=f"{home}/run/step-1")
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state(0).items())
else:
    dcp.save(state(0), checkpoint_id=f"{home}/run/step-1")
dist.barrier()
print("loaded" if is_resumed else "saved")
