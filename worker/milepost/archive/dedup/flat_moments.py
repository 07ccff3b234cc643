"""Finds the matrices inside a flat buffer of second moments, so that they can be predicted.

Such a buffer has the same layout as the flat master weights in its file, and the masters are linked to bf16 weights
whose shapes are known. A wrong guess costs a few bytes at most.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from milepost.archive.chunking import columns_of
from milepost.archive.components import Component, component_of
from milepost.archive.dedup.tensors import Link, Tensor
from milepost.tensorfiles.base import Extent


class _Rows(NamedTuple):
    """A range of a tensor's elements that is part of a matrix."""

    start: int
    end: int
    origin: int
    """Where the matrix's first element is, or would be if the tensor held all of the matrix."""
    columns: int


def cut_into_matrices(root_links: Mapping[Tensor, list[Link]]) -> dict[tuple[int, int, int], list[Extent]]:
    """Cuts each flat buffer of second moments into extents with shapes. The key is its (entry, offset, length)."""
    masters, moments = (defaultdict[tuple[int, int], list[Tensor]](list) for _ in range(2))
    for tensor, links in root_links.items():
        if tensor.extent.dtype == "float32" and not columns_of(tensor.extent):
            if any(link.base.width == 2 for link in links):
                masters[tensor.entry, tensor.count].append(tensor)
            elif component_of(tensor.path, tensor.extent.name or "") == Component.SECOND_MOMENT:
                moments[tensor.entry, tensor.count].append(tensor)
    pairs = [pair for key in masters for pair in zip(masters[key], moments[key], strict=False)]
    in_roots = _matrices_in_roots(root_links) if pairs else {}
    return {
        (moment.entry, *moment.extent[:2]): [*_pieces(moment, _matrices_in(root_links[master], in_roots))]
        for master, moment in pairs
    }


def _matrices_in_roots(root_links: Mapping[Tensor, list[Link]]) -> dict[Tensor, list[_Rows]]:
    """The matrices in each tensor that links point at. If it is a flat buffer too, the shapes come from its copies."""
    found = defaultdict[Tensor, list[_Rows]](list)
    for tensor, links in root_links.items():
        if tensor.width == 2 and (columns := columns_of(tensor.extent)):
            for start, end, root, root_start in links or [Link(0, tensor.count, tensor, 0)]:
                found[root].append(_Rows(root_start, root_start + end - start, root_start - start, columns))
    return {root: sorted(rows) for root, rows in found.items()}


def _matrices_in(links: list[Link], in_roots: Mapping[Tensor, list[_Rows]]) -> Iterator[_Rows]:
    for start, end, root, root_start in links:
        known, shift = in_roots.get(root, []), start - root_start
        for number in range(max(0, bisect_right(known, root_start, key=lambda rows: rows.start) - 1), len(known)):
            first, last, origin, columns = known[number]
            if first + shift >= end:
                break
            yield _Rows(max(start, first + shift), min(end, last + shift), origin + shift, columns)


def _pieces(moment: Tensor, matrices: Iterator[_Rows]) -> Iterator[Extent]:
    def piece(start: int, end: int, shape: tuple[int, int] | None = None) -> Extent:
        return moment.extent._replace(offset=moment.offset_of(start), length=4 * (end - start), shape=shape)

    done = 0
    for start, end, origin, columns in matrices:
        first = max(start, done) + (origin - max(start, done)) % columns
        if (rows := (end - first) // columns) > 0:
            yield from [piece(done, first)] * (done < first)
            yield piece(first, done := first + rows * columns, (rows, columns))
    yield from [piece(done, moment.count)] * (done < moment.count)
