"""Keeps one rank's shard of a tensor from being taken for the whole tensor, or for another rank's shard.

`save` writes only what its own process holds. For a sharded tensor that is right only if each rank saves to a place of
its own, and since `save` does not talk to other ranks, the name or the store must show that.
"""

import os
import re
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor

from milepost.errors import Invalid
from milepost.layouts.names import ranks_in
from milepost.torch.tensors import tensors_in

DISTRIBUTED_TYPES = (DTensor, ShardedTensor)
_RANK = re.compile(r"rank[-_=./]?(\d+)", re.IGNORECASE)


def check_whole(state: object, distributed: Sequence[torch.Tensor], store: str, name: str) -> None:
    """Refuse to save a state with a shard in it, unless the name or the store has this rank's number."""
    shard = next((tensor for tensor in distributed if not _is_whole(tensor)), None)
    rank = dist.get_rank() if dist.is_initialized() else None
    if shard is None or rank is None or rank in _ranks_named(store, name):
        return
    path = next((path for path, tensor in tensors_in(state) if tensor is shard), "")
    raise Invalid(
        f"{name} would hold only rank {rank}'s part of {path or 'a tensor'}, a {type(shard).__name__}; "
        "save it on every rank with dcp.save(state, storage_writer=milepost.torch.StorageWriter(store, name)), "
        f"or gather it first, or put rank{rank} in the name if each rank is to save and load its own part"
    )


def check_own(state: object, store: str, asked_for: str, found: str) -> None:
    """Refuse a loaded state that has another rank's shard, unless the caller named that rank's checkpoint or store.

    A ShardedTensor makes this check itself when it is unpickled.
    """
    if not dist.is_initialized() or _ranks_named(store, asked_for) - {dist.get_rank()}:
        return
    for path, tensor in tensors_in(state):
        if isinstance(tensor, DTensor) and not _is_whole(tensor) and not _is_of_this_rank(tensor):
            raise Invalid(
                f"{found} holds another rank's part of {path or 'a tensor'}, and this is rank {dist.get_rank()}; "
                "load this rank's own checkpoint by its name, or save with StorageWriter and load with StorageReader"
            )


def _is_whole(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return len(tensor.local_shards()) == len(tensor.metadata().shards_metadata)
    assert isinstance(tensor, DTensor)
    return tensor.device_mesh.get_coordinate() is not None and not _split_dimensions(tensor)


def _split_dimensions(tensor: DTensor) -> list[int]:
    """The dimensions of its mesh along which ranks hold different values: shards, or the terms of a pending sum."""
    return [
        n for n, place in enumerate(tensor.placements) if not place.is_replicate() and tensor.device_mesh.size(n) > 1
    ]


def _is_of_this_rank(tensor: DTensor) -> bool:
    """Whether this rank's shard is the one that was saved. An unpickled mesh has the saving rank's coordinate."""
    saved_by = tensor.device_mesh.get_coordinate()
    try:
        here = (tensor.device_mesh.mesh == dist.get_rank()).nonzero().tolist()
    except RuntimeError:  # It is a slice of a mesh that this rank is not in.
        here = []
    if saved_by is None or not here:
        return saved_by is None and not here
    return all(saved_by[n] == here[0][n] for n in _split_dimensions(tensor))


def _ranks_named(store: str, name: str) -> set[int]:
    """The ranks in `step-3-rank1.pt`, `shard_1.pt`, `/run/rank1/store` or `/run/1`, but not in `/mnt/gpu1/store`."""
    directory = os.path.basename(store.rstrip("/"))
    words = [*_RANK.findall(f"{store} {name}"), *ranks_in(f"{directory} {name}"), directory * directory.isdecimal()]
    return {int(number[0]) for word in words if (number := re.search(r"\d+", word))}
