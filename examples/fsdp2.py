"""Trains a small model with FSDP2, saves it without stopping, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py /tmp/store --steps 20
torchrun --standalone --nproc-per-node 3 examples/fsdp2.py /tmp/store --steps 40
milepost list /tmp/store
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import milepost.torch as mt

WIDTH = 512


def build(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4))).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), 1e-3)


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model, optimizer, store):
    """Returns the number of steps that have been done."""
    if mt.latest(store) is None:
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, storage_reader=mt.StorageReader(store))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state["step"]


def train(store, steps, every, device):
    model, optimizer = build(device)
    # Saves talk in the background, so they need a group of their own beside the one that training uses.
    group, saving = dist.new_group(backend="gloo"), None
    gc.freeze()  # or DCP's plans would set off a full collection at most saves
    for step in range(resume(model, optimizer, store) + 1, steps + 1):
        batch = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(step * 1000 + dist.get_rank()))
        loss = (model(batch.to(device)) - batch.to(device).relu()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % every == 0:
            if saving:
                saving.result()  # raises if that save failed
            # With `optimizer`, the copy overlaps the next forward and backward pass, and its step waits for it.
            writer = mt.StorageWriter(store, name=f"step-{step}", optimizer=optimizer)
            saving = dcp.async_save(state_of(model, optimizer, step), storage_writer=writer, process_group=group)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if saving:
        saving.result()
    return model, optimizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="a directory that every rank sees, or s3://bucket/prefix")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=10)
    options = parser.parse_args()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options.store, options.steps, options.every, "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()
