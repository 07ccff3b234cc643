"""Reads boxes of stored tensors into memory, fetching only the blocks that hold them."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.archive.read.memory_reader import Wanted
from milepost.archive.tensors.files import ArchiveTensors
from milepost.archive.tensors.stored import StoredTensor, elements_spanned, is_contiguous, strides_of
from milepost.codec.memory import span_of
from milepost.tensorfiles.tensor_views import Shape, in_order

Box = tuple[range, ...]
"""A range of indices along each axis of a tensor's `tiled_shape`."""


def read_boxes(archive: ArchiveTensors, boxes: Sequence[tuple[StoredTensor, Box]]) -> list[NDArray[Any]]:
    """The bits in each box, as unsigned integers. Blocks that several boxes share are decoded once."""
    arrays, wanted, strided = [], [], []
    for tensor, box in boxes:
        arrays.append(array := np.empty([*map(len, box)], f"u{tensor.width}"))
        for path, view, corner in tensor.pieces:
            sides = zip(box, corner, view.shape, strict=True)
            shared = [range(max(side.start, at), min(side.stop, at + length)) for side, at, length in sides]
            if not all(shared):
                continue
            skipped = sum(
                (side.start - at) * step for side, at, step in zip(shared, corner, strides_of(view), strict=True)
            )
            part = view._replace(shape=tuple(map(len, shared)), start=view.start + skipped, strides=strides_of(view))
            place = (
                slice(own.start - side.start, own.stop - side.start) for own, side in zip(shared, box, strict=True)
            )
            target = elements = array[tuple(place)] if box else array
            if not (is_contiguous(part) and target.flags.c_contiguous):
                elements = np.empty(elements_spanned(part), array.dtype)
                steps = [step * tensor.width * (n > 1) for n, step in zip(part.shape, strides_of(part), strict=True)]
                strided.append((target, np.lib.stride_tricks.as_strided(elements, part.shape, steps)))
            offset = view.storage.offset + part.start * tensor.width
            wanted.append(Wanted(path, offset, span_of(elements.reshape(-1).view(np.uint8).data)))
    archive.reader.fill(archive.backend, wanted)
    for target, source in strided:
        target[...] = source
    return arrays


def slabs(tensors: Sequence[StoredTensor], max_elements: int) -> Iterator[tuple[int, list[Box]]]:
    """Cuts tensors of one shape alike, into runs of the flattened tensor. Yields each run's start, and its boxes."""
    shape, steps = tensors[0].shape, in_order(tensors[0].shape)
    # Any row of a transposed piece is spread over all of its storage, so slabs of it would read that again and again.
    is_transposed = any(_is_transposed(piece.view.shape, piece.view.strides) for t in tensors for piece in t.pieces)
    whole = tuple(map(range, shape))
    boxes: Iterator[Box] = iter([whole])
    if math.prod(shape) > max_elements and not is_transposed:
        axis = next(axis for axis, step in enumerate(steps) if step <= max_elements)
        rows = max_elements // steps[axis]
        boxes = (
            (*(range(i, i + 1) for i in outer), range(row, min(row + rows, shape[axis])), *whole[axis + 1 :])
            for *outer, row in product(*whole[:axis], range(0, shape[axis], rows))
        )
    for box in boxes:
        start = sum(map(mul, (side.start for side in box), steps))
        run = (range(start, start + math.prod(map(len, box))),)
        yield start, [run if tensor.is_flat else box for tensor in tensors]


def _is_transposed(shape: Shape, strides: Shape | None) -> bool:
    steps = [step for length, step in zip(shape, strides or (), strict=False) if length > 1]
    return steps != sorted(steps, reverse=True)
