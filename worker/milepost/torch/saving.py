"""`save` and `async_save`: they archive a state as one file in the format of `torch.save`."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import SupportsIndex

from torch import UntypedStorage

from milepost.archive.write.memory_writer import write_memory_part
from milepost.codec.base import Backend
from milepost.codec.memory import Span
from milepost.format.checkpoint import new_token
from milepost.layouts.base import SaveInfo
from milepost.repository.transaction import begin
from milepost.torch.checkpoints import Saved, catalog_of, commit
from milepost.torch.devices import devices, wait_for_trainer
from milepost.torch.options import (
    Metrics,
    Optimizers,
    Options,
    StoreName,
    checked_metrics,
    checked_name,
    checked_step,
    checked_store,
)
from milepost.torch.pickling import Pickled, named_storages, pickled
from milepost.torch.save_lock import save_lock
from milepost.torch.shards import check_whole
from milepost.torch.snapshot import Snapshot
from milepost.torch.tensors import gpus_of, is_addressable, span_of_storage

# Tensors that only pickling finds, as inside a module, are cloned up to this total. Beyond it, the snapshot restarts.
_MAX_CLONED_BYTES = 16 << 20


@dataclass(frozen=True)
class SaveTarget:
    """The archive that a save is to become."""

    store: str
    name: str
    scores: SaveInfo | None = None
    step: int | None = None
    """The step, if it is not to be read from the name."""
    id: str = field(default_factory=new_token)
    """Random, and not derived from the contents, since no other process can be writing the same save."""


def save(
    state: object,
    store: StoreName,
    name: str | None = None,
    *,
    step: SupportsIndex | None = None,
    metrics: Metrics = None,
    threads: int | None = None,
    deltas: bool = False,
) -> Saved:
    """Save whatever `torch.save` takes as a new checkpoint, and return once it is durable.

    Give a name such as `step-1000.pt`, a `step`, or both. `metrics` are for `keep.best` and `--best`. A state that is
    sharded over ranks needs `StorageWriter`.
    """
    return save_now(state, _target(store, name, step, metrics), Options(threads, deltas=deltas))


def _target(store: StoreName, name: str | None, step: SupportsIndex | None, metrics: Metrics) -> SaveTarget:
    if (number := checked_step(step)) is not None and name is None:
        name = f"step-{number}.pt"
    return SaveTarget(checked_store(store), checked_name(name), checked_metrics(metrics), number)


def save_now(state: object, target: SaveTarget, options: Options) -> Saved:
    contents = pickled(state, named_storages(state))
    check_whole(state, contents.distributed, target.store, target.name)
    gpus, size = gpus_of(contents.storages), sum(storage.nbytes() for storage in contents.storages)
    with save_lock().held(), devices().coding_on(gpus, options.thread_count(), size) as (backend, usable_gpus):
        storages = _addressable(contents.storages, usable_gpus)
        wait_for_trainer(usable_gpus)
        return _write(target, time.time_ns(), contents, [*map(span_of_storage, storages)], backend, options.deltas)


def async_save(
    state: object,
    store: StoreName,
    name: str | None = None,
    *,
    step: SupportsIndex | None = None,
    metrics: Metrics = None,
    gpu_memory: int | None = None,
    optimizer: Optimizers = None,
    threads: int | None = None,
    deltas: bool = False,
) -> Future[Saved]:
    """Like `save`, but return once the state has been copied. It first waits for the save before it.

    `gpu_memory` limits the bytes taken on each GPU; what does not fit goes to pinned host memory. With `optimizer`, its
    parameters and state are copied during the next forward and backward pass, and its next step waits for that.
    """
    target = _target(store, name, step, metrics)
    return save_in_background(state, target, Options(threads, gpu_memory, optimizer, deltas))


def save_in_background(state: object, target: SaveTarget, options: Options) -> Future[Saved]:
    if save_lock().is_exiting:
        (done := Future[Saved]()).set_result(save_now(state, target, options))
        return done
    snapshot, named = Snapshot(options), named_storages(state)
    with save_lock().held_for_background(undo=snapshot.release):
        mtime_ns = time.time_ns()
        # The copy runs while the state is pickled, which may find more storages.
        copies = _copy(snapshot, [found.storage for found in named.values()])
        contents = pickled(state, named)
        check_whole(state, contents.distributed, target.store, target.name)
        hidden = {storage._cdata: storage for storage in contents.storages if storage._cdata not in copies}
        if sum(storage.nbytes() for storage in hidden.values()) > _MAX_CLONED_BYTES:
            snapshot.release()
            copies, hidden = _copy(snapshot, contents.storages), {}
        clones = {key: s.clone() if s.device.type == "cpu" else s.cpu() for key, s in hidden.items()}  # type: ignore[no-untyped-call]
        spans = [copies.get(s._cdata) or span_of_storage(clones[s._cdata]) for s in contents.storages]
        contents.storages, contents.distributed = list(clones.values()), []
        snapshot.protect()

    def finish() -> Saved:
        try:
            snapshot.wait()
            return _write(target, mtime_ns, contents, spans, snapshot.backend(), options.deltas, snapshot.give_way)
        finally:
            snapshot.release()

    return save_lock().finish_in_background(f"the save of {target.name}", finish)


def _copy(snapshot: Snapshot, storages: list[UntypedStorage]) -> dict[int, Span]:
    """Starts to copy the storages into the snapshot. Returns where each copy will be, by the storage's identity."""
    reachable = _addressable(storages, {gpu for gpu in gpus_of(storages) if devices().get(gpu)})
    sources = [*map(span_of_storage, reachable)]
    snapshot.take(sources, [source.address for source in sources], owners=(storages, reachable))
    return {storage._cdata: copy for storage, copy in zip(storages, snapshot.copies, strict=True)}


def _addressable(storages: list[UntypedStorage], gpus: set[int]) -> list[UntypedStorage]:
    return [s if is_addressable(s.device, gpus) else s.cpu() for s in storages]  # type: ignore[no-untyped-call]


def _write(
    target: SaveTarget,
    mtime_ns: int,
    contents: Pickled,
    spans: Sequence[Span],
    backend: Backend,
    deltas: bool,
    give_way: Callable[[], None] = lambda: None,
) -> Saved:
    give_way()
    catalog = catalog_of(target.store)
    catalog.initialise()
    with begin(catalog, target.id) as transaction:
        file, coding = contents.as_file(spans), (backend.for_deltas() if deltas else backend).coding("auto")
        written = write_memory_part(transaction, file, mtime_ns, backend, coding, (), give_way, deltas, target.name)
        return commit(transaction, target.name, [written], written.device, target.scores, target.step)
