"""Writes the tensors whose names match as one safetensors file, joining those that ranks saved in chunks."""

import math
import os
import posixpath
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from milepost.archive.read.memory_reader import MemoryReader, Wanted
from milepost.archive.read.reader import Archive
from milepost.archive.read.target import TargetFile
from milepost.codec.base import Backend, Move
from milepost.codec.memory import Span, span_of
from milepost.errors import Invalid, NotFound, Unsupported
from milepost.format.file_tree import Entry
from milepost.lanes import Advance
from milepost.stores.files import opened
from milepost.tensorfiles import dcp, numpy_save, safetensors, tensor_views, torch_save, zips
from milepost.tensorfiles.base import Budget, NotUnderstood, NotWhole, Window
from milepost.tensorfiles.tensor_views import Chunk, Shape, TensorView, in_order, views_of_extents, views_of_zip

_TENSOR_FILES = (".pt", ".pth", ".ckpt", ".npy", ".npz", ".safetensors")
# A view with a stride of 0 repeats its elements, and so can claim any size.
MAX_REPEATED_BYTES = 256 << 20
# The budget for parsing DCP's `.metadata`. It exceeds archiving's, since an export cannot do without the result.
MAX_METADATA_STEPS = 100_000_000


class _StoredPiece(NamedTuple):
    """A stored view, and the index in the whole tensor at which it begins."""

    path: str
    view: TensorView
    corner: Shape


class _ExportedTensor(NamedTuple):
    name: str
    shape: Shape
    origin: str
    pieces: list[_StoredPiece]

    @property
    def dtype(self) -> str:
        return self.pieces[0].view.dtype

    @property
    def width(self) -> int:
        return safetensors.element_bytes(self.dtype) or 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.width


def holds_tensors(archive: Archive, entry: Entry) -> bool:
    path = entry.path
    return entry.kind == "file" and (_is_dcp(path) or path.endswith(_TENSOR_FILES) or bool(archive.extents[path]))


class TensorExport:
    """The tensors whose names match the patterns, found in these files or, if none is given, in all files."""

    def __init__(self, archive: Archive, backend: Backend, files: Collection[str], patterns: Sequence[str]) -> None:
        self._reader, self._backend, self._patterns = MemoryReader(archive), backend, patterns
        self._checkpoint, self._extents, self._names = archive.manifest.checkpoint.name, archive.extents, set[str]()
        self._tensors: dict[str, _ExportedTensor] = {}
        files = files or self._reader.files
        directories = {posixpath.dirname(path) for path in files if _is_dcp(path)}
        plain = (self._of_file(path) for path in sorted(files) if not _is_dcp(path))
        for tensor in chain(*plain, *map(self._of_dcp, sorted(directories))):
            self._add(tensor)
        for pattern in patterns:
            if not any(_matches(name, pattern) for name in self._tensors):
                kinds = sorted({name.partition(".")[0] + ".*" * ("." in name) for name in self._names})
                raise NotFound(
                    f"{self._checkpoint} has no tensor like {pattern!r}; it has {', '.join(kinds[:8]) or 'none'}"
                )

    def write(self, root: Path, entry: Entry, advance: Advance) -> None:
        """Durably writes the tensors as a new file. The widest dtypes come first, so that every tensor is aligned."""

        def write_batch(moves: list[Move], data: memoryview) -> None:
            for start, offset, length in moves:
                file.write(descriptor, offset, [data[start : start + length]])
                advance(length)

        tensors = sorted(self._tensors.values(), key=lambda tensor: -tensor.width)
        header = safetensors.header_for((t.name, t.dtype, t.shape, t.size) for t in tensors)
        file = TargetFile(root, entry._replace(size=len(header) + sum(tensor.size for tensor in tensors)))
        with opened(entry.under(root), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) as descriptor:
            file.write(descriptor, 0, [memoryview(header)])
            offset, ranges = len(header), []  # The "address" of each range is its offset in the new file.
            for tensor in filter(lambda tensor: tensor.size, tensors):
                if all(_is_one_range(piece, tensor) for piece in tensor.pieces):
                    for path, view, corner in tensor.pieces:
                        source = view.storage.offset + view.start * tensor.width
                        place = offset + int(np.dot(corner, in_order(tensor.shape))) * tensor.width
                        ranges.append(Wanted(path, source, Span(None, place, math.prod(view.shape) * tensor.width)))
                else:
                    file.write(descriptor, offset, [self._assemble(tensor)])
                offset += tensor.size
            self._reader.fill(self._backend, [found for found in ranges if found.target.length], move=write_batch)

    def _assemble(self, tensor: _ExportedTensor) -> memoryview:
        """Joins in memory a tensor whose pieces are strided, or are cut along any axis but the first."""
        whole = np.zeros(tensor.shape, f"u{tensor.width}")
        for path, view, corner in filter(lambda piece: _elements_spanned(piece.view), tensor.pieces):
            elements = np.empty(_elements_spanned(view), whole.dtype)
            offset = view.storage.offset + view.start * tensor.width
            self._reader.fill(self._backend, [Wanted(path, offset, span_of(elements.view(np.uint8).data))])
            steps = zip(view.shape, view.strides or in_order(view.shape), strict=True)
            strides = [stride * tensor.width * (length > 1) for length, stride in steps]
            place = tuple(slice(start, start + length) for start, length in zip(corner, view.shape, strict=True))
            whole[place] = np.lib.stride_tricks.as_strided(elements, view.shape, strides)
        return whole.reshape(-1).view(np.uint8).data

    def _add(self, tensor: _ExportedTensor) -> None:
        what = f"the tensor {tensor.name} of {self._checkpoint}"
        if twin := self._tensors.get(tensor.name):
            raise Invalid(f"{what} is in both {twin.origin} and {tensor.origin}; choose its file with --include")
        if not tensor.width:
            raise Unsupported(f"{what} is {tensor.dtype}, which safetensors cannot hold; leave it out")
        if not (all(_fits(piece, tensor) for piece in tensor.pieces) and _covers(tensor)):
            raise Unsupported(f"the pieces of {what} do not make up its shape {tensor.shape}; restore its files")
        stored = sum({(p.path, p.view.storage.offset): p.view.storage.length for p in tensor.pieces}.values())
        if tensor.size > stored + MAX_REPEATED_BYTES:
            raise Unsupported(f"{what} repeats its elements too often to be written out; restore its files")
        if tensor.name == "__metadata__":
            raise Unsupported(f"{what} has a name that safetensors keeps for itself; leave it out")
        self._tensors[tensor.name] = tensor

    def _is_wanted(self, name: str) -> bool:
        self._names.add(name)
        return any(_matches(name, pattern) for pattern in self._patterns)

    def _of_file(self, path: str) -> Iterator[_ExportedTensor]:
        extents, label = self._extents[path], path or self._checkpoint
        may_be_torch = bool(extents) and not label.endswith(".safetensors")
        is_zip = may_be_torch and self._window(path).read_at(0, 4) == zips.ZIP_MAGIC
        try:
            views = [*(views_of_zip(self._window(path), extents) if is_zip else ())] or [*views_of_extents(extents)]
            arrays = numpy_save.arrays_in(self._window(path)) if label.endswith(".npz") else {}
        except (NotUnderstood, NotWhole):
            raise Unsupported(f"the tensors in {label} cannot be found; leave it out with --include") from None
        for name in sorted(arrays.keys() - {extent.name for extent in extents}):
            if self._is_wanted(name):
                raise Unsupported(f"{name} in {label} is compressed, big-endian or not numbers; restore the file")
        if may_be_torch:
            is_legacy = torch_save.is_legacy(self._window(path).read_at(0, 32))
            found = {name for name, _ in views}
            # For a legacy file, or an extent without a view, the index has the storage but not the tensor's layout.
            for extent in extents:
                if extent.name and (is_legacy or extent.name not in found) and self._is_wanted(extent.name):
                    raise Unsupported(f"{extent.name} in {label} is in a legacy or transposed form; restore the file")
        for name, view in views:
            if self._is_wanted(name := name or "tensor"):
                yield _ExportedTensor(name, view.shape, label, [_StoredPiece(path, view, (0,) * len(view.shape))])

    def _of_dcp(self, directory: str) -> Iterator[_ExportedTensor]:
        found: dict[str, tuple[Shape, dict[Shape, Chunk]]] = {}
        try:
            # A save without collectives has a metadata file for each rank, and each lists the replicated tensors.
            for path in self._reader.files:
                if posixpath.dirname(path) == directory and path.endswith(dcp.METADATA):
                    window = self._window(path)
                    window.budget = Budget(window.size, MAX_METADATA_STEPS)
                    for name, (shape, chunks) in tensor_views.chunks_of_dcp(window).items():
                        found.setdefault(name, (shape, {}))[1].update({chunk.corner: chunk for chunk in chunks})
            for name, (shape, by_corner) in found.items():
                if self._is_wanted(name) and by_corner:
                    pieces = [self._piece(directory, name, chunk) for chunk in by_corner.values()]
                    yield _ExportedTensor(name, shape, directory or self._checkpoint, pieces)
        except (NotUnderstood, NotWhole):
            where = posixpath.join(self._checkpoint, directory)
            raise Unsupported(
                f"the tensors in {where} cannot be found, as with DCP's extensions; restore its files"
            ) from None

    def _piece(self, directory: str, name: str, chunk: Chunk) -> _StoredPiece:
        if (path := posixpath.join(directory, chunk.path)) not in self._reader.files:
            raise NotWhole
        extents = self._extents[path]
        after = range(bisect_left(extents, chunk.offset, key=lambda extent: extent.offset), len(extents))
        # In DCP's safetensors form, one item holds all the file's tensors.
        named = ([extents[number]] for number in after if extents[number].name == name)
        # Extents have no names if `.metadata` was too large to parse when the checkpoint was archived.
        is_unnamed = after and not (first := extents[after[0]]).name and first.offset < chunk.offset + chunk.length
        own = [first._replace(name=name)] if is_unnamed else next(named, [])
        views = [*views_of_extents(own)] or [*views_of_zip(self._window(path).within(chunk.offset, chunk.length), own)]
        if not views:
            raise NotUnderstood
        return _StoredPiece(path, views[0][1], chunk.corner)

    def _window(self, path: str) -> Window:
        return self._reader.window(self._backend, path)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _is_dcp(path: str) -> bool:
    return path.endswith((dcp.METADATA, dcp.SHARD_SUFFIX))


def _elements_spanned(view: TensorView) -> int:
    """The number of the storage's elements from the view's first to its last."""
    steps = zip(view.shape, view.strides or in_order(view.shape), strict=True)
    return math.prod(view.shape) and 1 + sum((length - 1) * stride for length, stride in steps)


def _fits(piece: _StoredPiece, tensor: _ExportedTensor) -> bool:
    _, view, corner = piece
    if not len(corner) == len(view.shape) == len(view.strides or view.shape) == len(tensor.shape):
        return False
    inside = all(start + length <= size for start, length, size in zip(corner, view.shape, tensor.shape, strict=True))
    spanned = _elements_spanned(view)
    is_stored = not spanned or 0 <= view.start <= view.storage.length // tensor.width - spanned
    return inside and is_stored and view.dtype == tensor.dtype


def _covers(tensor: _ExportedTensor) -> bool:
    """Whether each element is in exactly one piece. Volumes alone would let an overlap hide a gap."""

    def volume(corner: Shape, shape: Shape, mapping: Callable[[tuple[int, int]], int]) -> int:
        sides = enumerate(zip(corner, shape, strict=True))
        return math.prod(mapping((axis, start + length)) - mapping((axis, start)) for axis, (start, length) in sides)

    # The volumes of a true tiling add up under any mapping of the coordinates. Under a hash, others do not.
    return all(
        sum(volume(piece.corner, piece.view.shape, mapping) for piece in tensor.pieces)
        == volume((0,) * len(tensor.shape), tensor.shape, mapping)
        for mapping in (itemgetter(1), hash)
    )


def _is_one_range(piece: _StoredPiece, tensor: _ExportedTensor) -> bool:
    view = piece.view
    return view.strides in (None, in_order(view.shape)) and view.shape[1:] == tensor.shape[1:]
