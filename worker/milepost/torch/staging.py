"""Copies a state dict for `dcp.async_save`, with its tensors in a snapshot."""

import copy
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from milepost.torch.devices import devices
from milepost.torch.options import Options
from milepost.torch.save_lock import save_lock
from milepost.torch.snapshot import Snapshot
from milepost.torch.tensors import gpu_of, is_addressable, is_plain, leaves_of, span_of_tensor

_DCP_THREAD = "AsyncCheckpointExecutor"
_DCP_START_TIMEOUT_SECONDS = 60


class StagedState:
    """The snapshot of one save. DCP tells writers of no failure, so this holds the save lock until its thread ends."""

    def __init__(self, options: Options) -> None:
        self.snapshot = Snapshot(options)
        self._saver = Future[threading.Thread | None]()

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        with save_lock().held_for_background(undo=self.snapshot.release):
            staged = _copy(state_dict, self.snapshot)
            self.snapshot.protect()
        save_lock().finish_in_background("the release of a snapshot", self._hold)
        return staged

    def take_over(self) -> bool:
        """Waits for the copy, and returns whether the calling thread, which saves, may use the held save lock."""
        thread = threading.current_thread()
        is_dcp = thread.name.startswith(_DCP_THREAD)  # Any other thread may live on after the save.
        self.snapshot.wait()
        return self._set_saver(thread if is_dcp else None) and is_dcp

    def abandon(self) -> None:
        self._set_saver(None)

    def _set_saver(self, saver: threading.Thread | None) -> bool:
        with suppress(InvalidStateError):
            self._saver.set_result(saver)
            return True
        return False

    def _hold(self) -> None:
        with suppress(TimeoutError):
            self._saver.result(_DCP_START_TIMEOUT_SECONDS)
        self.abandon()
        if saver := self._saver.result():
            saver.join()
        self.snapshot.release(is_unused=saver is not None)


def _copy(state_dict: dict[str, Any], snapshot: Snapshot) -> dict[str, Any]:
    tensors = {id(tensor): tensor for tensor in _tensors_in(state_dict)}
    leaves = {id(leaf): leaf for tensor in tensors.values() for leaf in _leaves(tensor)}
    gpus = {gpu_of(device) for device in {leaf.device for leaf in leaves.values()}}
    usable_gpus = {gpu for gpu in gpus if gpu is not None and devices().get(gpu)}
    copies: dict[int, Any] = {}
    plain = []
    for key, leaf in leaves.items():
        if is_plain(leaf) and is_addressable(leaf.device, usable_gpus):
            plain.append(leaf)
        else:
            copies[key] = leaf if leaf.is_meta else leaf.detach().to("cpu", copy=True)
    snapshot.take([*map(span_of_tensor, plain)], [leaf.untyped_storage().data_ptr() for leaf in plain], owners=plain)
    typed: dict[tuple[int | None, torch.dtype], torch.Tensor] = {}
    for leaf, (gpu, address, length) in zip(plain, snapshot.copies, strict=True):
        if not length:
            copies[id(leaf)] = torch.empty_like(leaf, device="cpu")
            continue
        if (gpu, leaf.dtype) not in typed:
            typed[gpu, leaf.dtype] = snapshot.arenas[gpu].view(leaf.dtype)
        arena = typed[gpu, leaf.dtype]
        copies[id(leaf)] = arena.as_strided(leaf.shape, leaf.stride(), (address - arena.data_ptr()) // arena.itemsize)
    # With the copies as its memo, deepcopy skips the tensors and copies everything around them.
    return copy.deepcopy(state_dict, {key: _rebuilt(tensor, copies) for key, tensor in tensors.items()})


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(child)


def _leaves(tensor: Any) -> Iterator[torch.Tensor]:
    if isinstance(tensor, ShardedTensor):
        yield from (shard.tensor for shard in tensor.local_shards())
    else:
        yield from leaves_of(tensor)


def _rebuilt(tensor: Any, copies: dict[int, Any]) -> Any:
    """The same DTensor or other wrapper, around the copies of its local tensors."""
    if isinstance(tensor, ShardedTensor):
        properties = {"dtype": tensor.dtype, "layout": tensor.layout, "pin_memory": False, "requires_grad": False}
        sharded = ShardedTensor.__new__(type(tensor), tensor.sharding_spec(), tensor.size(), **properties)
        shards = [copy.copy(shard) for shard in tensor.local_shards()]
        for shard in shards:
            shard.tensor = copies[id(shard.tensor)]
        vars(sharded).update(vars(tensor), _local_shards=shards)
        return sharded
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: _rebuilt(getattr(tensor, name), copies) for name in names}
        return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    return copies.get(id(tensor), tensor)
