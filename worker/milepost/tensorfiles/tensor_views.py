"""Finds a checkpoint's tensors by name: as views of its files, in one piece or in the chunks of many ranks."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from milepost.tensorfiles import dcp, torch_save
from milepost.tensorfiles.base import Budget, Extent, NotUnderstood, Window, is_shape
from milepost.tensorfiles.pickles import Global, PickleNode, walk
from milepost.tensorfiles.zips import read_member

Shape = tuple[int, ...]


class TensorView(NamedTuple):
    """A tensor as a view of a storage. `start` and `strides` count elements; no strides means row-major order."""

    storage: Extent
    dtype: str
    shape: Shape
    start: int = 0
    strides: Shape | None = None


class Chunk(NamedTuple):
    """One rank's piece of a DCP tensor: the item that holds it, and the index of its first element in the whole."""

    path: str
    offset: int
    length: int
    corner: Shape


def in_order(shape: Shape) -> Shape:
    """The strides of a row-major tensor of this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def views_of_extents(extents: Sequence[Extent]) -> Iterator[tuple[str, TensorView]]:
    return ((e.name, TensorView(e, e.dtype, tuple(e.shape))) for e in extents if e.name and e.shape is not None)


def views_of_zip(window: Window, extents: Sequence[Extent]) -> Iterator[tuple[str, TensorView]]:
    """The tensors of a torch.save zip whose storages are these extents. Reads only its pickle and its directory."""
    members, offsets = torch_save.zip_members(window), [extent.offset for extent in extents]
    if "data.pkl" not in members:
        return
    pickled, budget = read_member(window, members["data.pkl"]), window.budget
    for name, arguments in torch_save.tensors_in(walk(io.BytesIO(pickled), budget).root, budget, every_name=True):
        reference, start, shape, strides, *rest = arguments
        match reference.id:
            case ("storage", _, str(key), *_) if f"data/{key}" in members and type(start) is int:
                header = window.start + members[f"data/{key}"].header_offset
            case _:
                raise NotUnderstood
        after = bisect_right(offsets, header)
        if after == len(offsets) or offsets[after] > header + torch_save.LONGEST_HEADER:
            raise NotUnderstood
        own = [value.name for value in rest[2:3] if isinstance(value, Global)]
        # A later argument may flag the view as conjugated or negated, which its bytes do not show.
        is_lazy = any(isinstance(value, PickleNode) and value.pairs for value in rest[2:])
        dtype = "a conjugated or negated view" if is_lazy else (*own, extents[after].dtype)[0]
        yield name, TensorView(extents[after], dtype, _shape(shape, budget), start, _shape(strides, budget))


def chunks_of_dcp(window: Window) -> dict[str, tuple[Shape, list[Chunk]]]:
    """Each tensor's whole shape and its chunks, from a DCP `.metadata`."""
    budget, tensors = window.budget, dict[str, tuple[Shape, list[Chunk]]]()
    root = walk(io.BytesIO(window.read_at(0, window.size)), budget).root
    described = root.attributes(budget).get("state_dict_metadata") if isinstance(root, PickleNode) else None
    if not isinstance(described, PickleNode):
        raise NotUnderstood
    for name, node in described.pairs:
        # Hashing anything but a string could go on for ever, or overflow the C stack.
        if not (isinstance(name, str) and isinstance(node, PickleNode)):
            raise NotUnderstood
        if "size" in (fields := node.attributes(budget)):
            tensors[name] = _shape(fields["size"], budget), []
    for path, item, corner in dcp.items_in(root, budget):
        if item.name in tensors:
            tensors[item.name][1].append(Chunk(path, item.offset, item.length, _shape(corner or (), budget)))
    return tensors


def _shape(value: Any, budget: Budget) -> Shape:
    if isinstance(value, PickleNode) and value.called == "Size" and type(value.arguments) is tuple and value.arguments:
        value = value.arguments[0]
    if not is_shape(value):
        raise NotUnderstood
    budget.spend(len(value))
    return tuple(value)
