"""The tensors of a checkpoint that are worth comparing, and small reads of them."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from milepost.archive.chunking import columns_of
from milepost.archive.components import Component, component_of
from milepost.archive.dedup.similarity import WIDTHS, Elements
from milepost.archive.write.block_source import Cursor
from milepost.format.file_tree import Tree
from milepost.tensorfiles.base import Extent

MIN_ELEMENTS = 8192
_ELEMENTS = {width: np.dtype(f"<u{width}") for width in (1, *WIDTHS.values())}


class Link(NamedTuple):
    """A range of a tensor's elements that repeats, or is the master of, those of `base` from `base_start` on."""

    start: int
    end: int
    base: "Tensor"
    base_start: int


@dataclass(eq=False)
class Tensor:
    """A tensor in a checkpoint's file, with `count` elements of `width` bytes."""

    entry: int
    path: str
    extent: Extent
    width: int
    count: int
    order: int = 0
    links: list[Link] = field(default_factory=list)
    """Sorted and disjoint. Each points at a tensor with a lower `order`."""

    @property
    def may_hold_many(self) -> bool:
        """Whether it may be a trainer's flat buffer of weights, in which tensors start anywhere."""
        if columns_of(self.extent) or self.extent.dtype not in WIDTHS:
            return False
        return component_of(self.path, self.extent.name or "") not in (Component.FIRST_MOMENT, Component.SECOND_MOMENT)

    def offset_of(self, element: int) -> int:
        return self.extent.offset + element * self.width

    def read(self, cursor: Cursor, start: int, count: int) -> Elements:
        data = cursor.peek(self.entry, self.offset_of(start), min(count, self.count - start) * self.width)
        return np.frombuffer(data, _ELEMENTS[self.width])


def tensors_of(tree: Tree) -> list[Tensor]:
    """The large enough tensors, in `order`: bf16 before fp32, and numbered files by their numbers (2 before 10)."""
    tensors = []
    for number, entry in enumerate(tree.entries):
        if entry.size >= MIN_ELEMENTS:
            for extent in tree.parsed[entry.path].extents or [Extent(0, entry.size, "uint8")]:
                width = WIDTHS.get(extent.dtype, 1)
                if extent.length >= width * MIN_ELEMENTS and not extent.length % width:
                    tensors.append(Tensor(number, entry.path, extent, width, extent.length // width))
    paths = {path: re.sub(r"\d+", lambda digits: digits[0].zfill(8), path) for path in {t.path for t in tensors}}
    tensors.sort(key=lambda tensor: (tensor.width, paths[tensor.path]))
    for order, tensor in enumerate(tensors):
        tensor.order = order
    return tensors
