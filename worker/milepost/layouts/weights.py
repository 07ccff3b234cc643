"""Describes a checkpoint without its optimizer state: which files are dropped, and which are rewritten."""

import posixpath
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial

from milepost.archive.write.range_readers import RangeReader
from milepost.archive.write.splicing import SplicedSource
from milepost.layouts import optimizer_state as state
from milepost.layouts.optimizer_state import Inseparable
from milepost.tensorfiles.base import Extent, NotUnderstood, NotWhole
from milepost.tensorfiles.dcp import METADATA, SHARD_SUFFIX, Item, parse_metadata
from milepost.tensorfiles.stripping import SMALL_ITEM_BYTES, Piece, dcp_without, file_without

Changes = Iterator[tuple[str, Sequence[Piece]]]


def without_optimizer_state(original: RangeReader) -> SplicedSource:
    """Returns a view of the checkpoint without its optimizer state, reading only headers. Raises Inseparable."""
    return _WeightsExtractor(original).weights()


def check_names(original: RangeReader) -> None:
    """Raises Inseparable if the tensors' names alone rule out `without_optimizer_state`. It reads almost nothing."""
    _WeightsExtractor(original)


class NamedExtents:
    """A checkpoint's files and their extents, with names even in DCP's shards. Raises Inseparable."""

    def __init__(self, original: RangeReader) -> None:
        self._original, self.extents = original, dict(original.extents)
        self.files = {entry.path: entry for entry in original.entries if entry.kind == "file"}
        self._items: dict[str, dict[str, list[Item]]] = {}
        # The node that archived a shard may not have had its `.metadata`.
        for path in (p for p in self.files if p.endswith(SHARD_SUFFIX) and not all(e.name for e in self.extents[p])):
            if items := self._items_of(path):
                self.extents[path] = [e._replace(name=e.name or _name_of(e, items)) for e in self.extents[path]]

    def containers(self, path: str) -> list[tuple[int, int]]:
        """The (start, end) of each item of a DCP shard, in order, or of the whole of any other file."""
        if not path.endswith(SHARD_SUFFIX):
            return [(0, self.files[path].size)]
        return [*{item.offset: (item.offset, item.offset + item.length) for item in self._items_of(path)}.values()]

    def _items_of(self, shard: str) -> list[Item]:
        if (metadata := _metadata_of(shard)) not in self._items:
            try:
                if metadata not in self.files:
                    raise NotWhole
                self._items[metadata] = parse_metadata(self._original.window(self.files[metadata]))
            except (NotUnderstood, NotWhole):
                raise Inseparable(f"{metadata} is missing, too large, or of an unknown form") from None
        return sorted(self._items[metadata].get(posixpath.basename(shard), ()), key=lambda item: item.offset)


class _WeightsExtractor:
    def __init__(self, original: RangeReader) -> None:
        named = NamedExtents(original)
        self._original, self._extents, self._files = original, named.extents, named.files
        self._unwanted = state.optimizer_state(self._extents)

    def weights(self) -> SplicedSource:
        changes: dict[str, Sequence[Piece]] = {}
        # The shards of a DCP directory are rewritten together, under the path of its `.metadata`.
        for path in sorted({_metadata_of(p) if p.endswith(SHARD_SUFFIX) else p for p in self._unwanted}):
            try:
                changes.update(self._of_dcp(path) if posixpath.basename(path) == METADATA else self._of_file(path))
            except (NotUnderstood, NotWhole):
                raise Inseparable(f"{path or 'its file'} cannot be written without its optimizer state") from None
        self._check(weights := SplicedSource(self._original, changes))
        return weights

    def _wanted_in(self, path: str) -> set[int]:
        return {e.offset for e in self._extents[path] if e.length} - self._unwanted.get(path, set())

    def _of_file(self, path: str) -> Changes:
        if state.is_optimizer_file(path) and not self._wanted_in(path):
            yield path, []
            return
        window, extents = self._original.window(self._files[path]), self._extents[path]
        yield path, file_without(window, extents, self._unwanted[path], partial(state.may_be_optimizer_state, path))

    def _of_dcp(self, metadata: str) -> Changes:
        if metadata not in self._files:
            raise NotWhole
        directory, extents = posixpath.dirname(metadata), self._extents
        paths = [path for path in self._files if path.endswith(SHARD_SUFFIX) and _metadata_of(path) == metadata]
        wanted = {path: self._wanted_in(path) for path in paths}
        kept = {e.name for path in paths for e in extents[path] if e.offset in wanted[path]}
        is_understood = all(extents[path] or self._files[path].size <= SMALL_ITEM_BYTES for path in paths)
        if state.is_optimizer_file(directory) and is_understood and not kept:
            yield from ((path, []) for path in (metadata, *paths))
            return
        unwanted = {e.name for path in paths for e in extents[path] if e.offset in self._unwanted.get(path, ())}
        # Drop only keys that really hold optimizer state: a key such as `opt` may hold the trainer's options instead.
        optimizers = {state.optimizer_holding(directory, name or "") for name in unwanted} - {None}
        shards = {posixpath.basename(path): (self._files[path].size, extents[path]) for path in paths}

        def is_dropped(name: str) -> bool:
            return name not in kept and (name in unwanted or state.optimizer_holding(directory, name) in optimizers)

        rewritten, pieces = dcp_without(self._original.window(self._files[metadata]), shards, is_dropped)
        yield metadata, [rewritten]
        yield from ((posixpath.join(directory, name), of_shard) for name, of_shard in pieces.items())

    def _check(self, weights: SplicedSource) -> None:
        """Checks that the rewritten files keep every wanted tensor, and drop at least one unwanted tensor."""
        numbers, has_dropped_some = {entry.path: n for n, entry in enumerate(weights.entries)}, False
        for path in self._files:
            carried = {e.offset for e, _ in weights.carried_over(numbers[path])} if path in numbers else set()
            if not self._wanted_in(path) <= carried:
                raise Inseparable(f"{path or 'its file'} would lose more than its optimizer state")
            has_dropped_some = has_dropped_some or not self._unwanted.get(path, set()) <= carried
        if not has_dropped_some:
            raise Inseparable("its optimizer state is saved inside an object that Milepost does not know")


def _name_of(extent: Extent, items: list[Item]) -> str | None:
    item = items[bisect_right(items, extent.offset, key=lambda item: item.offset) - 1]
    return item.name if item.offset <= extent.offset <= item.offset + item.length - extent.length else None


def _metadata_of(shard: str) -> str:
    return posixpath.join(posixpath.dirname(shard), METADATA)
