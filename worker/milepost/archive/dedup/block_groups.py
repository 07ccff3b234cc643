"""Plans a checkpoint's blocks so that whatever follows from a block is stored right after it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from milepost.archive.chunking import BlockGroup, BlockPlan, pair_of, plain_blocks
from milepost.archive.dedup.flat_moments import cut_into_matrices
from milepost.archive.dedup.tensors import Link, Tensor
from milepost.format.file_tree import Tree
from milepost.format.index import Kind


class _Place(NamedTuple):
    tensor: Tensor
    start: int


class _Run(NamedTuple):
    """Bytes of a file that have a part in a link. Those that others follow have `places`, and are the first."""

    start: int
    end: int
    places: Sequence[_Place] = ()


def block_groups_of(tree: Tree, tensors: Iterable[Tensor], predicts: bool) -> Iterator[BlockGroup]:
    direct: dict[Tensor, list[Link]] = {}
    for tensor in tensors:
        direct[tensor] = [piece for link in tensor.links for piece in _to_roots(link, direct[link.base])]
    runs, cut = _runs_by_entry(direct), cut_into_matrices(direct)
    for number, entry in enumerate(tree.entries):
        if not entry.size:
            continue
        position, parsed = 0, tree.parsed[entry.path].extents
        extents = [piece for whole in parsed for piece in cut.get((number, whole.offset, whole.length), [whole])]
        for start, end, places in (*sorted(runs.get(number, ()), key=lambda run: run.start), _Run(entry.size, 0)):
            yield from ([block] for block in plain_blocks(number, entry.path, extents, position, start, predicts))
            position = end
            if any(place.tensor.width != places[0].tensor.width for place in places):
                yield from _with_masters(places, (end - start) // 2)
            elif places:
                for block in plain_blocks(number, entry.path, extents, start, end, predicts):
                    yield [block, *_duplicates(block, places[1:], block.offset - start)]


def _with_masters(places: Sequence[_Place], count: int) -> Iterator[BlockGroup]:
    rounded, masters = ([place for place in places if place.tensor.width == width] for width in (2, 4))
    first, master = ((place.tensor.entry, place.tensor.offset_of(place.start)) for place in (rounded[0], masters[0]))
    for base, residual in pair_of(first, master, count):
        done = base.offset - first[1]
        yield [base, *_duplicates(base, rounded[1:], done), residual, *_duplicates(residual, masters[1:], 2 * done)]


def _duplicates(block: BlockPlan, places: Iterable[_Place], bytes_before: int) -> Iterator[BlockPlan]:
    for tensor, start in places:
        yield block._replace(entry=tensor.entry, offset=tensor.offset_of(start) + bytes_before, kind=Kind.DUPLICATE)


def _runs_by_entry(direct: Mapping[Tensor, list[Link]]) -> dict[int, list[_Run]]:
    runs, followers = defaultdict[int, list[_Run]](list), defaultdict[Tensor, list[tuple[Tensor, Link]]](list)
    for tensor, links in direct.items():
        for link in links:
            runs[tensor.entry].append(_Run(tensor.offset_of(link.start), tensor.offset_of(link.end)))
            followers[link.base].append((tensor, link))
    for root, linked in followers.items():
        runs[root.entry] += _followed_runs(root, linked)
    return runs


def _to_roots(link: Link, of_base: list[Link]) -> Iterator[Link]:
    """The link, in pieces that each lead to elements which have no link of their own."""
    start, shift = link.start, link.base_start - link.start
    for onward in of_base[bisect_right(of_base, link.base_start, key=lambda found: found.end) :]:
        first, last = max(start, onward.start - shift), min(link.end, onward.end - shift)
        if first >= last:
            break
        if start < first:
            yield Link(start, first, link.base, start + shift)
        yield Link(first, last, onward.base, onward.base_start + first + shift - onward.start)
        start = last
    if start < link.end:
        yield Link(start, link.end, link.base, start + shift)


def _followed_runs(root: Tensor, linked: list[tuple[Tensor, Link]]) -> Iterator[_Run]:
    """Cut wherever a follower begins or ends."""
    cuts = sorted({link.base_start + n for _, link in linked for n in (0, link.end - link.start)})
    places = defaultdict[int, list[_Place]](list)
    for tensor, link in linked:
        number = bisect_right(cuts, link.base_start) - 1
        while (start := link.start + cuts[number] - link.base_start) < link.end:
            places[cuts[number]].append(_Place(tensor, start))
            number += 1
    for start, end in pairwise(cuts):
        if start in places:
            yield _Run(root.offset_of(start), root.offset_of(end), [_Place(root, start), *places[start]])
