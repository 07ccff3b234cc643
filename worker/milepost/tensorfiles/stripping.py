"""Strips tensors from a file, by describing the new file as new headers and ranges of the old one.

The result is an ordinary file of its format. Each function raises NotUnderstood if it cannot be sure of that.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from milepost.tensorfiles import safetensors, torch_save, zips
from milepost.tensorfiles.base import MAX_NAME_LENGTH, Extent, NotUnderstood, Window, is_size
from milepost.tensorfiles.dcp import MAX_METADATA_BYTES
from milepost.tensorfiles.image import torch_zip
from milepost.tensorfiles.pickle_graph import Graph, Value, literal

_TORCH_RECORDS = {"data.pkl", "byteorder", "version", ".data/serialization_id", ".format_version", ".storage_alignment"}
# A DCP item that is no tensor is removed only up to this size. Megatron's ranks add such items to the optimizer's.
SMALL_ITEM_BYTES = 256 << 10


class KeptRange(NamedTuple):
    """A range of the old file that is copied into the new one."""

    offset: int
    length: int


Piece = bytes | KeptRange
IsRemovable = Callable[[str], bool]
"""Whether the entry with this dotted name may be removed together with the tensors in it."""


def length_of(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.length


def file_without(
    window: Window, extents: Sequence[Extent], unwanted: Collection[int], is_removable: IsRemovable
) -> list[Piece]:
    """The pieces of a torch.save or safetensors file without the extents whose offsets are in `unwanted`."""
    head = window.read_at(0, 32)
    if head.startswith(zips.ZIP_MAGIC):
        return _TorchFile(window, extents, unwanted, is_removable).pieces()
    if safetensors.looks_like(head):
        return _safetensors_without(window, {e.name for e in extents if e.offset in unwanted and e.length})
    raise NotUnderstood


def _safetensors_without(window: Window, names: Collection[str | None]) -> list[Piece]:
    kept = sorted((e for e in safetensors.parse(window) if e.name not in names), key=lambda extent: extent[:2])
    if any(sum(before[:2]) > after.offset for before, after in pairwise(kept)):
        raise NotUnderstood
    old = json.loads(window.read_at(8, int.from_bytes(window.read_at(0, 8), "little")))
    header, offset = {key: old[key] for key in ("__metadata__",) if key in old}, 0
    for extent in kept:
        header[str(extent.name)] = old[extent.name] | {"data_offsets": [offset, offset + extent.length]}
        offset += extent.length
    return [safetensors.framed(header), *(KeptRange(extent.offset, extent.length) for extent in kept)]


class _TorchFile:
    def __init__(
        self, window: Window, extents: Sequence[Extent], unwanted: Collection[int], is_removable: IsRemovable
    ) -> None:
        self._window, self._members, self._may_go = window, torch_save.zip_members(window), is_removable
        others = {name for name in self._members if not name.startswith("data/")}
        if "data.pkl" not in others or others - _TORCH_RECORDS or self._read("byteorder") not in (b"", b"little"):
            raise NotUnderstood
        self._storages = torch_save.extents_of_members(self._members, extents)
        self._unwanted = {key for key, extent in self._storages.items() if extent.offset in unwanted}
        # A storage first named outside the removable entries, such as the mesh that DTensors share, blocks no removal.
        others = {key for key, extent in self._storages.items() if not extent.name or is_removable(extent.name)}
        self._wanted = others - self._unwanted
        self._graph = Graph(self._read("data.pkl"), window.budget)

    def pieces(self) -> list[Piece]:
        try:
            self._cut(self._graph.root, "")
        except RecursionError:
            raise NotUnderstood from None
        numbers: dict[str, int] = {}

        def renumber(reference: Value) -> None:
            key, old = literal(str(numbers.setdefault(self._key_of(reference), len(numbers)))), reference.operands[0]
            reference.operands = [Value(old.code, None, [*old.operands[:2], key, *old.operands[3:]], old.is_marked)]

        pickled = self._graph.dump(renumber)
        members = [self._members[f"data/{key}"] for key in numbers]
        image, _ = torch_zip(pickled, [member.file_size or b"" for member in members])
        image.seal([member.CRC for member in members if member.file_size])
        storages = [self._storages[key] for key in numbers if key in self._storages]
        pieces: dict[int, Piece] = {at: bytes(image.known[i : i + length]) for at, i, length in image.known_ranges()}
        pieces |= {hole.offset: KeptRange(*extent[:2]) for hole, extent in zip(image.holes, storages, strict=True)}
        return [pieces[offset] for offset in sorted(pieces)]

    def _read(self, name: str) -> bytes:
        return zips.read_member(self._window, self._members[name]) if name in self._members else b""

    def _key_of(self, reference: Value) -> str:
        fields = [field.plain for field in reference.operands[0].operands[:6]]
        if len(fields) != 5 or fields[0] != "storage" or f"data/{fields[2]}" not in self._members:
            raise NotUnderstood
        return str(fields[2])

    def _cut(self, value: Value, path: str) -> None:
        """Removes each dict entry below `value` that is removable, and holds an unwanted storage but no wanted one."""

        def is_removed(key: Value, entry: Value) -> bool:
            keys, name = self._keys_in(entry), f"{path}{key.plain}"[:MAX_NAME_LENGTH]
            if keys.isdisjoint(self._unwanted):
                return False
            if keys.isdisjoint(self._wanted) and self._may_go(name):
                return True
            self._cut(entry, f"{name}.")
            return False

        self._window.budget.spend(1 + len(value.changes))
        value.cut(is_removed)
        for number, item in enumerate(value.items()):
            self._cut(item, f"{path}{number}.")

    def _keys_in(self, value: Value) -> set[str]:
        keys, seen, pending = set(), {value}, [value]
        while pending:
            if (current := pending.pop()).is_persistent:
                keys.add(self._key_of(current))
                continue
            children = list(current.children())
            self._window.budget.spend(1 + (len(children) + len(current.changes)) // 8)
            new = [child for child in children if (child.operands or child.changes) and child not in seen]
            seen.update(new)
            pending += new
        return keys


def dcp_without(
    metadata: Window, shards: Mapping[str, tuple[int, Sequence[Extent]]], is_removable: IsRemovable
) -> tuple[bytes, dict[str, list[Piece]]]:
    """Strips a DCP checkpoint. Returns the new `.metadata` and each shard's pieces, given their sizes and extents."""
    if metadata.size > MAX_METADATA_BYTES:
        raise NotUnderstood
    graph = Graph(metadata.read_at(0, metadata.size), metadata.budget)
    items: dict[str, list[tuple[KeptRange, Value]]] = {}
    storage, understood = graph.root.field("storage_data"), {e.name for _, found in shards.values() for e in found}
    unwanted: set[Value] = set()
    for index, place in storage.pairs():
        name = index.field("fqn").plain
        path, offset, length = (place.field(field).plain for field in ("relative_path", "offset", "length"))
        if not (isinstance(name, str) and path in shards and is_size(offset) and is_size(length)):
            raise NotUnderstood
        items.setdefault(str(path), []).append((KeptRange(offset, length), place))
        if is_removable(name):
            if name not in understood and length > SMALL_ITEM_BYTES:
                raise NotUnderstood
            unwanted.add(place)
    pieces: dict[str, list[Piece]] = {}
    for path, in_shard in items.items():
        in_shard.sort(key=lambda item: item[0])
        # The items must fill the shard. In DCP's safetensors form they share a header, so they cannot be moved singly.
        edges = [KeptRange(0, 0), *(found for found, _ in in_shard), KeptRange(shards[path][0], 0)]
        if any(before.offset + before.length != after.offset for before, after in pairwise(edges)):
            raise NotUnderstood
        pieces[path], offset = [], 0
        for found, place in in_shard:
            if place not in unwanted:
                place.set_field("offset", literal(offset))
                pieces[path].append(found)
                offset += found.length
    storage.cut(lambda _, place: place in unwanted)
    for table in filter(graph.root.has_field, ("state_dict_metadata", "planner_data", "mcore_data")):
        graph.root.field(table).cut(lambda key, _: isinstance(key.plain, str) and is_removable(key.plain))
    return graph.dump(), pieces
