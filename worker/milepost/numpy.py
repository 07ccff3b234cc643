"""Reads a checkpoint's tensors from a store into NumPy arrays, without torch. docs/export.md describes this API."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import index as as_index
from types import TracebackType
from typing import Any, Self

import ml_dtypes  # noqa: F401  It gives NumPy bfloat16 and the float8 types.
import numpy as np
from numpy.typing import NDArray

from milepost.archive import damage
from milepost.archive.tensors.files import ArchiveTensors, TensorSet
from milepost.archive.tensors.reading import read_boxes
from milepost.archive.tensors.stored import StoredTensor
from milepost.archive.tensors.zero import with_zero, zero_weights
from milepost.codec import default_threads, open_backend
from milepost.errors import Invalid, MilepostError, NotFound
from milepost.export.options import ExportOptions
from milepost.export.weights import find_weights
from milepost.format.annotations import annotated
from milepost.inventory.selection import Selector
from milepost.policy.metrics import parse_best
from milepost.repository.catalog import Catalog
from milepost.stores import open_store, parse_location

__all__ = ["CheckpointReader", "LazyTensor", "MilepostError", "NotFound", "open"]


def open(
    store: str | os.PathLike[str],
    name: str | None = None,
    *,
    step: int | None = None,
    id: str | None = None,
    best: str | None = None,
    path: str | None = None,
) -> "CheckpointReader":
    """Opens the latest checkpoint of a store, or the one that the arguments pick, as the command line's options do.

    `path` is the file or directory in the checkpoint whose tensors to read. By default it is the one with the model.
    """
    if step is not None and type(step) is not int:
        raise Invalid(f"step must be a whole number, not {step!r:.60}")
    selector = Selector(name, id, step, best=parse_best(best), needs_only_weights=True)
    return CheckpointReader(Catalog(open_store(parse_location(os.fsdecode(store)))), selector, path)


class CheckpointReader(Mapping[str, "LazyTensor"]):
    """A checkpoint's tensors by their saved names. It is not pruned until it is closed. Threads may share it."""

    def __init__(self, catalog: Catalog, selector: Selector, path: str | None) -> None:
        catalog.require()
        manifest = selector.pick_copy(contents := catalog.scan(), catalog.store.url).manifest
        [checkpoint] = annotated([manifest.checkpoint], contents.annotations)
        self.id, self.name, self.step, self.metrics = (
            checkpoint.id,
            checkpoint.name,
            checkpoint.step,
            checkpoint.metrics,
        )
        self.exact = checkpoint.exact
        """False for a compact checkpoint, whose optimizer state is rounded."""
        with ExitStack() as stack:
            archive = stack.enter_context(damage.opened(catalog, manifest))
            source = ArchiveTensors(archive, open_backend("auto" if manifest.needs_gpu else "cpu", default_threads()))
            sets = with_zero(source.sets())
            self.paths = [found.label for found in sets]
            """The values that `path` may have, besides the name of any single file."""
            files = _choose(source, sets, path)
            is_zero = files.kind == "zero"
            tensors = zero_weights(source, files).tensors if is_zero else source.tensors(files, lambda _: True)
            self._lease = stack.pop_all()
        self._source = _OpenSource(source)
        self._tensors = {t.name: LazyTensor(t.name, t.dtype, t.shape, t, self._source) for t in tensors}
        weakref.finalize(self._source, self._lease.close)

    def __getitem__(self, name: str) -> "LazyTensor":
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._source.lock:
            self._source.is_closed = True
            self._lease.__exit__(kind, error, traceback)  # It records the copy as damaged if that is the error.


@dataclass(eq=False)
class _OpenSource:
    tensors: ArchiveTensors
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Lets one read at a time use the decoder's buffers. A read uses all cores anyway."""
    is_closed: bool = False


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that has not been read. Indexing it as an array reads the rows that are needed; `[...]` reads all."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    _stored: StoredTensor = field(repr=False)
    _source: _OpenSource = field(repr=False)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if not self.shape or isinstance(first, bool) or not isinstance(first, slice | int | np.integer):
            return self._rows(range(self.shape[0] if self.shape else 1))[index]
        if not isinstance(first, slice) and not -len(self) <= first < len(self):
            raise IndexError(f"{self.name} has {len(self)} rows, so it has no row {first}")
        rows = range(self.shape[0])[first if isinstance(first, slice) else as_index(first)]
        if isinstance(rows, int):
            return self._rows(range(rows, rows + 1))[(0, *rest)]
        low, high = sorted((rows[0], rows[-1])) if rows else (0, -1)
        return self._rows(range(low, high + 1))[(slice(None, None, rows.step), *rest)]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name} is a scalar, which has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # As for any handle. Otherwise `if checkpoint.get(name)` would ask for the length.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def _rows(self, rows: range) -> NDArray[Any]:
        stored, archive, rest = self._stored, self._source.tensors, self.shape[1:]
        stored.check(archive.checkpoint.name)
        length = int(np.prod(rest))
        box = (range(rows.start * length, rows.stop * length),) if stored.is_flat else (rows, *map(range, rest))
        with self._source.lock:
            if self._source.is_closed:
                raise Invalid(f"{archive.checkpoint.name} has been closed; read its tensors inside the `with` block")
            [bits] = read_boxes(archive, [(stored, box[: len(stored.tiled_shape)])])
        return bits.view(self.dtype).reshape((len(rows), *rest) if self.shape else ())


def _choose(source: ArchiveTensors, sets: list[TensorSet], path: str | None) -> TensorSet:
    listed = ", ".join(repr(found.label) for found in sets[:8]) or "none"
    if path is None:
        try:
            return sets[0] if len(sets) == 1 else find_weights(source, ExportOptions()).files
        except MilepostError as error:
            if error.reason not in ("Invalid", "Unsupported"):
                raise
            raise Invalid(f"give the path in {source.checkpoint.name} to read; it has {listed}") from error
    for found in (*sets, *source.sets([path] if path in source.paths else [])):
        if path.rstrip("/") == found.label or found.paths == [path]:
            return found
    raise NotFound(f"{source.checkpoint.name} has no tensors at {path!r}; it has {listed}")
