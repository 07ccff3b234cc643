"""Finds a checkpoint's tensors by name: as views of its files, in one piece or in the chunks of many ranks."""

import io
import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from milepost.tensorfiles import dcp, torch_save
from milepost.tensorfiles.base import MAX_DIMENSIONS, Budget, Extent, NotUnderstood, Window, is_shape, is_size
from milepost.tensorfiles.pickles import Global, PickleNode, walk
from milepost.tensorfiles.zips import read_member

Shape = tuple[int, ...]
_OWN_SHARE = re.compile(r"(^|\.)(_local_tensor|tensor)(\.|$)")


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


class ChunkedTensor(NamedTuple):
    """A tensor of a DCP checkpoint. `containers` is as in `NamedView`."""

    shape: Shape
    containers: tuple[str, ...]
    chunks: list[Chunk]


class RankShare(NamedTuple):
    """Where one rank's tensor lies in a whole one: at `corner`, or where its `coordinate` in a device mesh puts it.

    With neither, the tensor is laid out in a way that is not understood, such as a partial sum.
    """

    whole: Shape | None
    """The shape of the whole, if the file says."""
    corner: Shape | None = None
    axes: tuple[int | None, ...] = ()
    """For each dimension of the mesh, the axis that it cuts, or None if it holds replicas."""
    coordinate: Shape = ()


class NamedView(NamedTuple):
    """A tensor of one file."""

    name: str
    view: TensorView
    containers: tuple[str, ...] = ()
    """The dotted paths of the dicts around it, outermost first. A name alone does not show them: keys have dots too."""
    share: RankShare | None = None
    subclass: str | None = None
    """The tensor subclass, such as a quantised weight, of which this is only an inner part."""


def in_order(shape: Shape) -> Shape:
    """The strides of a row-major tensor of this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def views_of_extents(extents: Sequence[Extent]) -> list[NamedView]:
    shaped = ((extent, extent.shape) for extent in extents)
    return [
        NamedView(e.name, TensorView(e, e.dtype, tuple(shape))) for e, shape in shaped if e.name and shape is not None
    ]


def views_of_zip(window: Window, extents: Sequence[Extent]) -> tuple[Any, list[NamedView]]:
    """The inert pickle of a torch.save zip whose storages are these extents, and its tensors. Reads none of those."""
    members, offsets = torch_save.zip_members(window), [extent.offset for extent in extents]
    if "data.pkl" not in members:
        return None, []
    pickled, budget, found = read_member(window, members["data.pkl"]), window.budget, list[NamedView]()
    root = walk(io.BytesIO(pickled), budget).root
    for name, arguments, above in torch_save.tensors_in(root, budget, every_name=True):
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
        view = TensorView(extents[after], dtype, shape_of(shape, budget), start, shape_of(strides, budget))
        found += _named(name, view, above, budget)
    return root, found


def _named(name: str, view: TensorView, above: torch_save.Above, budget: Budget) -> list[NamedView]:
    """Names a view. One inside a DTensor or a ShardedTensor gets that one's name, unless it is only its device mesh."""
    budget.spend(len(above))
    subclass, share, dicts = None, None, len(above)
    for depth, (outer, node, _) in enumerate(above):
        match node:
            case PickleNode(called="_rebuild_sparse_tensor"):
                subclass, dicts = "a sparse tensor", min(dicts, depth)
            case PickleNode(arguments=(Global(name="_rebuild_wrapper_subclass"), Global(name=kind), whole, _)):
                if kind not in ("DTensor", "ShardedTensor"):
                    subclass, dicts = kind, min(dicts, depth)
                    continue
                if not (_OWN_SHARE.search(name[len(outer) :]) and type(whole) is tuple and len(whole) > 2):
                    return []
                share = _share_of(kind, shape_of(whole[2], budget), [inner for _, inner, _ in above[depth:]], budget)
                subclass = subclass or (None if name.endswith(("_local_tensor", ".tensor")) else "a tensor subclass")
                name, above = outer, above[:depth]
                break
    # A subclass's parts belong to the state dict that it is in. As a dict of their own, they would be passed over.
    containers = tuple(dict.fromkeys(path for path, _, _ in above[:dicts] if path not in ("", name)))
    return [NamedView(name, view, containers, share, subclass)]


def _share_of(kind: str, whole: Shape, nodes: list[Any], budget: Budget) -> RankShare:
    """Where a rank's tensor lies in the whole. `nodes` lead from the DTensor or ShardedTensor down to it."""

    def field(node: Any, name: str) -> Any:
        return node.attributes(budget).get(name) if isinstance(node, PickleNode) else None

    if kind == "ShardedTensor":
        shard = next((node for node in nodes if isinstance(node, PickleNode) and node.called == "Shard"), None)
        return RankShare(whole, corner=shape_of(field(field(shard, "metadata"), "shard_offsets"), budget))
    spec = next(filter(None, (value_of(node, "_spec") for node in nodes)), None)
    placements, coordinate = field(spec, "placements"), field(field(spec, "mesh"), "_coordinate_on_dim")
    axes = []
    for placement in (
        placements.items if isinstance(placements, PickleNode) else placements if type(placements) is tuple else ()
    ):
        name = placement.called if isinstance(placement, PickleNode) else None
        if name not in ("Shard", "Replicate") or (name == "Shard" and not is_size(field(placement, "dim"))):
            return RankShare(whole)
        axes.append(field(placement, "dim") if name == "Shard" else None)
    return RankShare(whole, None, tuple(axes), shape_of(coordinate or (), budget))


def value_of(node: Any, key: str) -> Any:
    """The value of a key in a pickled dict, or None."""
    pairs = node.pairs if isinstance(node, PickleNode) else ()
    return next((value for name, value in pairs if isinstance(name, str) and name == key), None)


def chunks_of_dcp(window: Window) -> dict[str, ChunkedTensor]:
    """The tensors that a DCP `.metadata` describes."""
    budget, tensors = window.budget, dict[str, ChunkedTensor]()
    root = walk(io.BytesIO(window.read_at(0, window.size)), budget).root
    metadata = root.attributes(budget) if isinstance(root, PickleNode) else {}
    described, planned = metadata.get("state_dict_metadata"), metadata.get("planner_data")
    if not isinstance(described, PickleNode):
        raise NotUnderstood
    # DCP flattens nested dicts into dotted names, and its planner records the keys that each name was made of.
    keys = {name: path for name, path in getattr(planned, "pairs", ()) if isinstance(name, str) and type(path) is tuple}
    for name, node in described.pairs:
        # Hashing anything but a string could go on for ever, or overflow the C stack.
        if not (isinstance(name, str) and isinstance(node, PickleNode)):
            raise NotUnderstood
        if "size" in (fields := node.attributes(budget)):
            outer = (str(key) for key in keys.get(name, ())[:-1][:MAX_DIMENSIONS] if isinstance(key, str | int))
            containers = tuple(path for path in accumulate(outer, "{}.{}".format) if name.startswith(f"{path}."))
            tensors[name] = ChunkedTensor(shape_of(fields["size"], budget), containers, [])
    for path, item, corner in dcp.items_in(root, budget):
        if item.name in tensors:
            tensors[item.name].chunks.append(Chunk(path, item.offset, item.length, shape_of(corner or (), budget)))
    return tensors


def shape_of(value: Any, budget: Budget) -> Shape:
    """A pickled torch.Size, tuple or list of sizes."""
    if isinstance(value, PickleNode):
        is_size_object = value.called == "Size" and type(value.arguments) is tuple and value.arguments
        value = value.arguments[0] if is_size_object else None if value.function else list(value.items)
    if not is_shape(value):
        raise NotUnderstood
    budget.spend(len(value))
    return tuple(value)
