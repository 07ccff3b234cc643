"""`StorageWriter`: each rank writes its shard as a part, and the coordinator adds the metadata and commits."""

import dataclasses
import io
import os
import pickle
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from milepost.archive.write.memory_writer import MemoryFile, Written, write_memory_part
from milepost.codec.base import Backend
from milepost.codec.cpu import CpuBackend
from milepost.errors import Invalid
from milepost.format.checkpoint import is_good_name, new_token
from milepost.repository.transaction import begin
from milepost.tensorfiles.base import Extent
from milepost.tensorfiles.dcp import METADATA, SHARD_SUFFIX
from milepost.tensorfiles.image import Image, torch_zip
from milepost.torch.checkpoints import catalog_of, commit, directory_entry
from milepost.torch.devices import devices, wait_for_trainer
from milepost.torch.options import Optimizers, Options, StoreName, checked_name, checked_store
from milepost.torch.pickling import dtype_name, pickled
from milepost.torch.save_lock import save_lock
from milepost.torch.staging import StagedState
from milepost.torch.tensors import gpus_of, is_addressable, is_plain, span_of_tensor

_received = threading.local()


class _Ticket:
    """The checkpoint id and the time that the coordinator has chosen for one save.

    A ticket travels to the ranks inside their plans, but a planner that caches plans hands the writer those of an
    earlier save. So a ticket also stores itself in `_received`, in the thread that creates or unpickles it.
    """

    def __init__(self, checkpoint: str, mtime_ns: int) -> None:
        self.checkpoint, self.mtime_ns = checkpoint, mtime_ns
        _received.ticket = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ticket, (self.checkpoint, self.mtime_ns)


class StorageWriter(dcp.StorageWriter, AsyncStager):  # type: ignore[name-defined,misc]
    """A storage writer for `dcp.save` and `dcp.async_save`, with the options of `milepost.torch.async_save`.

    The name may instead come as DCP's `checkpoint_id`.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        store: StoreName,
        name: str | None = None,
        *,
        gpu_memory: int | None = None,
        optimizer: Optimizers = None,
        threads: int | None = None,
        deltas: bool = False,
    ) -> None:
        self._store, self._options = checked_store(store), Options(threads, gpu_memory, optimizer, deltas)
        self._name = name if name is None else checked_name(name)
        self._rank = 0
        self._staged: StagedState | None = None
        self._active: StagedState | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._name = checked_name(os.fspath(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_good_name(os.fspath(checkpoint_id))

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        staged = StagedState(self._options)
        state_dict = staged.stage(state_dict)
        self._staged = staged
        return state_dict

    def close(self) -> None:
        """Does nothing, since a snapshot is released when its save ends."""

    def storage_meta(self) -> StorageMeta:
        # This is DCP's first call to the writer in a save. It comes before the planner looks at any tensor.
        staged, self._staged = self._staged, None
        self._active = staged if staged and staged.take_over() else None
        self._give_way()
        return StorageMeta(checkpoint_id=self._name)

    def _give_way(self) -> None:
        """Every call from DCP ends with this, since DCP then plans or pickles for tens of milliseconds."""
        if self._active:
            self._active.snapshot.give_way()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._name is None:
            raise Invalid("the checkpoint has no name; give one to StorageWriter, or as checkpoint_id")
        if not kwargs.get("use_collectives", True):
            raise Invalid("the ranks must agree that a checkpoint is whole; leave use_collectives=True")
        self._rank, _received.ticket = kwargs.get("rank") or 0, None

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._give_way()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        catalog_of(self._store).initialise()
        ticket = _Ticket(new_token(), time.time_ns())
        self._give_way()
        return [dataclasses.replace(plan, storage_data=ticket) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        done = Future[list[WriteResult]]()
        self._give_way()
        done.set_result(self._write(plan, planner, _received.ticket) if plan.items else [])
        self._give_way()
        return done

    def _write(self, plan: SavePlan, planner: SavePlanner, ticket: _Ticket) -> list[WriteResult]:
        values = [planner.resolve_data(item) for item in plan.items]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        gpus = gpus_of(tensors)
        shard, results = _ShardFile(f"__{self._rank}_0{SHARD_SUFFIX}"), []
        with (
            self._coding(gpus, sum(tensor.nbytes for tensor in tensors if is_plain(tensor))) as (backend, usable_gpus),
            begin(catalog_of(self._store), ticket.checkpoint) as transaction,
        ):
            for item, value in zip(plan.items, values, strict=True):
                place = shard.add(item.index.fqn, value, usable_gpus)
                results.append(WriteResult(item.index, place.length, (place, None)))
            wait_for_trainer(gpus & usable_gpus)
            coding = (backend.for_deltas() if (deltas := self._options.deltas) else backend).coding("auto")
            written = write_memory_part(
                transaction, shard.file, ticket.mtime_ns, backend, coding, (), self._give_way, deltas, self._name
            )
            transaction.hand_over()
        # DCP takes the results to the coordinator, so the first one also carries what this rank has written.
        results[0] = dataclasses.replace(results[0], storage_data=(results[0].storage_data[0], written))
        return results

    @contextmanager
    def _coding(self, gpus: set[int], size: int) -> Iterator[tuple[Backend, set[int]]]:
        if self._active:
            yield self._active.snapshot.backend(), self._active.snapshot.usable_gpus
        else:
            with save_lock().held(), devices().coding_on(gpus, self._options.thread_count(), size) as found:
                yield found

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        ticket: _Ticket = _received.ticket
        self._give_way()
        metadata.version = CURRENT_DCP_VERSION
        metadata.storage_data = {result.index: result.storage_data[0] for of_rank in results for result in of_rank}
        metadata.storage_meta = StorageMeta(checkpoint_id=self._name, save_id=str(uuid.uuid4()))
        shards: list[Written] = [of_rank[0].storage_data[1] for of_rank in results if of_rank]
        image, backend = Image(), CpuBackend(1)
        image.add(pickle.dumps(metadata))
        coding = backend.coding(shards[0].part.algorithm if shards else "auto")
        with begin(catalog_of(self._store), ticket.checkpoint) as transaction:
            transaction.take_over(shard.part for shard in shards)
            file, root = MemoryFile(METADATA, image, [], []), directory_entry(ticket.mtime_ns)
            first = write_memory_part(transaction, file, ticket.mtime_ns, backend, coding, [root], self._give_way)
            device = shards[0].device if shards else backend.device
            commit(transaction, checked_name(self._name), [first, *shards], device)
        self._give_way()

    def __getstate__(self) -> dict[str, Any]:
        if staged := self._staged:
            self._staged = None
            staged.abandon()
            raise Invalid("a snapshot cannot go to another process; leave async_checkpointer_type as THREAD")
        return vars(self) | {"_options": Options(self._options.threads, deltas=self._options.deltas), "_active": None}


class _ShardFile:
    """One rank's file, laid out as by DCP's own writer: items end to end, with each tensor as a torch.save file."""

    def __init__(self, path: str) -> None:
        self.file = MemoryFile(path, Image(), [], [])
        self._owners: list[torch.Tensor] = []

    def add(self, name: str, value: torch.Tensor | io.BytesIO, usable_gpus: set[int]) -> _StorageInfo:
        image, start = self.file.image, self.file.image.size
        if isinstance(value, io.BytesIO):
            image.add(value.getbuffer())
        elif is_plain(value) or is_plain(value := value.detach().resolve_conj().resolve_neg()):
            tensor = _contiguous(value if is_addressable(value.device, usable_gpus) else value.detach().cpu())
            item, offset = _item(tensor.dtype, tensor.shape)
            image.extend(item)
            self.file.extents.append(
                Extent(start + offset, tensor.nbytes, dtype_name(tensor.dtype), name, tensor.shape)
            )
            if tensor.nbytes:
                self.file.spans.append(span_of_tensor(tensor))
                self._owners.append(tensor)
        else:
            torch.save(value.cpu(), whole := io.BytesIO())
            image.add(whole.getbuffer())
        return _StorageInfo(self.file.path, start, image.size - start)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the tensor contiguous on the host, since doing so on the GPU would take memory there."""
    if tensor.is_contiguous():
        return tensor
    flat = tensor.detach().as_strided((span_of_tensor(tensor).length // tensor.itemsize,), (1,))
    return flat.cpu().as_strided(tensor.shape, tensor.stride()).contiguous()


@lru_cache(1024)
def _item(dtype: torch.dtype, shape: torch.Size) -> tuple[Image, int]:
    """The zip for any tensor of this dtype and shape, and the offset of its bytes. The storage is never touched."""
    storage = torch.UntypedStorage(shape.numel() * dtype.itemsize)  # type: ignore[no-untyped-call]
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload]
    image, [offset] = torch_zip(pickled(tensor).data, [tensor.nbytes or b""])
    return image, offset
