"""A tensor as the pieces in which it is stored, and the check that they make it up exactly."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from milepost.errors import Unsupported
from milepost.tensorfiles import safetensors
from milepost.tensorfiles.tensor_views import Shape, TensorView, in_order

# A view with a stride of 0 repeats its elements, and so can claim any size.
MAX_REPEATED_BYTES = 256 << 20


class StoredPiece(NamedTuple):
    """A stored view, and the index in the whole tensor at which it begins."""

    path: str
    view: TensorView
    corner: Shape


class StoredTensor(NamedTuple):
    """A whole tensor of a checkpoint. Call `check` before reading it."""

    name: str
    dtype: str
    shape: Shape
    origin: str
    """The file or directory that it is in, for messages."""
    pieces: Sequence[StoredPiece]
    containers: tuple[str, ...] = ()
    """The dotted paths of the dicts around it, outermost first."""
    is_flat: bool = False
    """Whether the pieces are runs of the flattened tensor in order, as ZeRO's are, and not boxes of the tensor."""
    subclass: str | None = None
    """The tensor subclass, such as a quantised weight, of which this is only an inner part."""
    problem: str | None = None
    """Why it cannot be read, completing "the tensor X ..."."""

    @property
    def width(self) -> int:
        return safetensors.element_bytes(self.dtype) or 0

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.width

    @property
    def tiled_shape(self) -> Shape:
        """The shape that the pieces make up."""
        return (self.elements,) if self.is_flat else self.shape

    @property
    def is_in_runs(self) -> bool:
        """Whether each piece is one range of bytes, both where it is stored and in the whole tensor."""
        rest = self.shape[1:]
        return self.is_flat or all(is_contiguous(view) and view.shape[1:] == rest for _, view, _ in self.pieces)

    def check(self, checkpoint: str) -> None:
        """Raises Unsupported unless the tensor can be read, and is then certain to be right."""
        what = f"the tensor {self.name} of {checkpoint}"
        if self.problem:
            raise Unsupported(f"{what} {self.problem}")
        if not self.width:
            raise Unsupported(f"{what} is {self.dtype}, which safetensors cannot hold; leave it out")
        if not (self._has_whole_runs() if self.is_flat else all(map(self._fits, self.pieces)) and self._is_covered()):
            raise Unsupported(f"the pieces of {what} do not make up its shape {self.shape}; restore its files")
        stored = sum({(p.path, p.view.storage.offset): p.view.storage.length for p in self.pieces}.values())
        if self.size > stored + MAX_REPEATED_BYTES:
            raise Unsupported(f"{what} repeats its elements too often to be written out; restore its files")

    def _has_whole_runs(self) -> bool:
        """Whether the pieces of a flat tensor follow each other. It is quick, since there may be a million in all."""
        end, width = 0, self.width
        for _, (storage, dtype, (length,), start, _), corner in self.pieces:
            if corner != (end,) or dtype != self.dtype or not 0 <= start <= storage.length // width - length:
                return False
            end += length
        return end == self.elements

    def _fits(self, piece: StoredPiece) -> bool:
        (_, view, corner), whole = piece, self.tiled_shape
        if not len(corner) == len(view.shape) == len(view.strides or view.shape) == len(whole):
            return False
        inside = all(start + length <= size for start, length, size in zip(corner, view.shape, whole, strict=True))
        spanned = elements_spanned(view)
        is_stored = not spanned or 0 <= view.start <= view.storage.length // self.width - spanned
        return inside and is_stored and view.dtype == self.dtype

    def _is_covered(self) -> bool:
        """Whether each element is in exactly one piece. Volumes alone would let an overlap hide a gap."""

        def volume(corner: Shape, shape: Shape, mapping: Callable[[tuple[int, int]], int]) -> int:
            sides = enumerate(zip(corner, shape, strict=True))
            return math.prod(mapping((axis, at + length)) - mapping((axis, at)) for axis, (at, length) in sides)

        # The volumes of a true tiling add up under any mapping of the coordinates. Under a hash, others do not.
        whole = self.tiled_shape
        return all(
            sum(volume(piece.corner, piece.view.shape, mapping) for piece in self.pieces)
            == volume((0,) * len(whole), whole, mapping)
            for mapping in (itemgetter(1), hash)
        )


def strides_of(view: TensorView) -> Shape:
    return view.strides or in_order(view.shape)


def is_contiguous(view: TensorView) -> bool:
    if view.strides is None:
        return True
    return all(
        n < 2 or have == want for n, have, want in zip(view.shape, view.strides, in_order(view.shape), strict=False)
    )


def elements_spanned(view: TensorView) -> int:
    """The number of the storage's elements from the view's first to its last."""
    steps = zip(view.shape, strides_of(view), strict=True)
    return math.prod(view.shape) and 1 + sum((length - 1) * stride for length, stride in steps)
