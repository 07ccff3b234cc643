"""Plans a checkpoint's blocks so that a block's residual and duplicates come right after it."""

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


class _Occurrence(NamedTuple):
    """A tensor that holds some repeated values, and the element at which they start."""

    tensor: Tensor
    start: int


class _LinkedRange(NamedTuple):
    """Bytes of a file that take part in a link. Only the base's range has `occurrences`, of which it is the first."""

    start: int
    end: int
    occurrences: Sequence[_Occurrence] = ()


class BlockPlanner:
    """Plans the blocks of a tree. `tensors` is the result of `find_links`."""

    def __init__(self, tree: Tree, tensors: Iterable[Tensor], predicts: bool) -> None:
        root_links: dict[Tensor, list[Link]] = {}
        for tensor in tensors:
            root_links[tensor] = [piece for link in tensor.links for piece in _to_roots(link, root_links[link.base])]
        self._entries, self._predicts, self._runs = tree.entries, predicts, _runs_by_entry(root_links)
        cut = cut_into_matrices(root_links)
        self._extents = {
            number: [piece for e in tree.parsed[entry.path].extents for piece in cut.get((number, *e[:2]), [e])]
            for number, entry in enumerate(tree.entries)
            if entry.size
        }

    def groups(self) -> Iterator[BlockGroup]:
        for number in self._extents:
            position, linked = 0, sorted(self._runs.get(number, ()), key=lambda run: run.start)
            for start, end, occurrences in (*linked, _LinkedRange(self._entries[number].size, 0)):
                yield from ([block] for block in self.plain_blocks(number, position, start))
                position = end
                if any(found.tensor.width != occurrences[0].tensor.width for found in occurrences):
                    yield from _with_masters(occurrences, (end - start) // 2)
                elif occurrences:
                    for block in self.plain_blocks(number, start, end):
                        yield [block, *_duplicates(block, occurrences[1:], block.offset - start)]

    def plain_blocks(self, entry: int, start: int, end: int) -> Iterator[BlockPlan]:
        return plain_blocks(entry, self._entries[entry].path, self._extents[entry], start, end, self._predicts)


def _with_masters(occurrences: Sequence[_Occurrence], count: int) -> Iterator[BlockGroup]:
    rounded, masters = ([found for found in occurrences if found.tensor.width == width] for width in (2, 4))
    first, master = ((found.tensor.entry, found.tensor.offset_of(found.start)) for found in (rounded[0], masters[0]))
    for base, residual in pair_of(first, master, count):
        done = base.offset - first[1]
        yield [base, *_duplicates(base, rounded[1:], done), residual, *_duplicates(residual, masters[1:], 2 * done)]


def _duplicates(block: BlockPlan, occurrences: Iterable[_Occurrence], bytes_before: int) -> Iterator[BlockPlan]:
    for tensor, start in occurrences:
        yield block._replace(entry=tensor.entry, offset=tensor.offset_of(start) + bytes_before, kind=Kind.DUPLICATE)


def _runs_by_entry(root_links: Mapping[Tensor, list[Link]]) -> dict[int, list[_LinkedRange]]:
    runs, followers = defaultdict[int, list[_LinkedRange]](list), defaultdict[Tensor, list[tuple[Tensor, Link]]](list)
    for tensor, links in root_links.items():
        for link in links:
            runs[tensor.entry].append(_LinkedRange(tensor.offset_of(link.start), tensor.offset_of(link.end)))
            followers[link.base].append((tensor, link))
    for root, linked in followers.items():
        runs[root.entry] += _followed_runs(root, linked)
    return runs


def _to_roots(link: Link, of_base: list[Link]) -> Iterator[Link]:
    """Splits the link into pieces that each point at a root: at elements that have no link of their own."""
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


def _followed_runs(root: Tensor, linked: list[tuple[Tensor, Link]]) -> Iterator[_LinkedRange]:
    """The ranges of the root that other tensors link to, cut wherever such a link begins or ends."""
    cuts = sorted({link.base_start + n for _, link in linked for n in (0, link.end - link.start)})
    occurrences = defaultdict[int, list[_Occurrence]](list)
    for tensor, link in linked:
        number = bisect_right(cuts, link.base_start) - 1
        while (start := link.start + cuts[number] - link.base_start) < link.end:
            occurrences[cuts[number]].append(_Occurrence(tensor, start))
            number += 1
    for start, end in pairwise(cuts):
        if start in occurrences:
            with_root = [_Occurrence(root, start), *occurrences[start]]
            yield _LinkedRange(root.offset_of(start), root.offset_of(end), with_root)
