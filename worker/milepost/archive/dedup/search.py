"""Finds the ranges of a checkpoint's tensors that hold the same values, with a few small reads of each tensor.

A frontier is a place where a repeated range may begin: the start of a tensor, or the end of a range that has been
found. Two frontiers with the same key (see `similarity.key_of`) are compared for as long as they agree, and the two
ends become new frontiers. This walks through flat buffers and across ranks. Where padding or a small tensor breaks the
chain, the frontier is stalled, and a window after it is searched for any known key.

The search is deterministic, so the workers of a shared job each find the same links without talking to each other.
"""

import hashlib
import time
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from milepost.archive.dedup.similarity import KEY_ELEMENTS, Elements, KeyFilter, agreeing, are_comparable, key_of
from milepost.archive.dedup.tensors import Link, Tensor, tensors_of
from milepost.archive.write.block_source import BlockSource, Cursor
from milepost.lanes import run_lanes

_MIN_LINK, _PROBE, _LAST_PROBE = 1024, 256, 4096
_WINDOWS = (4 << 10, 32 << 10, 256 << 10, 1 << 20)
_CANDIDATES, _THREADS = 4, 8
_QUICK_SECONDS, _TRIAL_READS = 2e-4, 20
# The search has a budget of bytes to read: a base amount, a share of the checkpoint, and a share of what it finds.
BASE_BUDGET_BYTES, _SHARE_OF_CHECKPOINT, _SHARE_OF_FOUND, _COST_OF_A_READ = 16 << 20, 1 / 2048, 1 / 8, 4 << 10
# Windows cost the most, so they have a budget of their own. Matches that needed no window add only this share to it.
_SHARE_FOR_WINDOWS = 1 / 2048
# Comparing a tensor takes as long as a GPU needs to compress a megabyte. So only the largest are compared: one for each
# 8 MiB of the checkpoint but at least ALWAYS_COMPARED, and one more for each MiB of repeats that is found.
ALWAYS_COMPARED, _BYTES_PER_TENSOR, _FOUND_PER_TENSOR = 2048, 8 << 20, 1 << 20
_order = attrgetter("order")


@dataclass(eq=False)
class _Frontier:
    tensor: Tensor
    start: int
    anchor: int
    """The element at which the key was taken. It is after `start` if the values there are constant."""
    head: Elements
    key: int
    searched: tuple[int, int] = (0, 0)
    """How many keys were known at its last search, and the size of that search's window."""
    is_matched: bool = False


def find_links(source: BlockSource) -> list[Tensor]:
    """Returns the tensors that were compared, sorted by `order`, with their links."""
    tensors, done = sorted(tensors_of(source.tree), key=_precedence), 0
    if len(tensors) < 2:
        return []
    unearned = max(ALWAYS_COMPARED, source.tree.size // _BYTES_PER_TENSOR)
    with source.cursor() as cursor:
        search = _Search(cursor, source.tree.size)
        while further := tensors[done : unearned + search.tensors_earned]:
            search.run(_first_frontiers(source, cursor, sorted(further, key=_order)))
            done += len(further)
    return sorted(tensors[:done], key=_order)


def _precedence(tensor: Tensor) -> tuple[int, bytes]:
    """Sorts the largest first. Tensors of one size, such as experts, are shuffled, so the first few include pairs."""
    return -tensor.count, hashlib.blake2s(b"%d" % tensor.order).digest()


def _first_frontiers(source: BlockSource, cursor: Cursor, tensors: list[Tensor]) -> list[_Frontier]:
    found: dict[Tensor, _Frontier | None] = {}

    def read_in_a_thread(_: int, of_file: list[Tensor]) -> None:
        with source.cursor() as own:
            found.update({tensor: _frontier(own, tensor, 0) for tensor in of_file})

    # Threads are used only once the reads prove slow, as over a network. From memory, they would queue for the GIL.
    files = deque(list(of_file) for _, of_file in groupby(tensors, lambda tensor: tensor.entry))
    start = time.perf_counter()
    while files and time.perf_counter() - start < _QUICK_SECONDS * (_TRIAL_READS + len(found)):
        found.update({tensor: _frontier(cursor, tensor, 0) for tensor in files.popleft()})
    run_lanes(min(_THREADS, len(files)), files, read_in_a_thread)
    return [frontier for tensor in tensors if (frontier := found[tensor])]


def _frontier(cursor: Cursor, tensor: Tensor, start: int) -> _Frontier | None:
    lead = 0
    while start + lead + KEY_ELEMENTS <= tensor.count:
        head = tensor.read(cursor, start + lead, KEY_ELEMENTS)
        if (key := key_of(head)) is not None:
            return _Frontier(tensor, start, start + lead, head, key)
        lead = 4 * lead or 1024
    return None


class _Search:
    def __init__(self, cursor: Cursor, checkpoint_bytes: int) -> None:
        self._cursor, self._budget = cursor, BASE_BUDGET_BYTES + checkpoint_bytes * _SHARE_OF_CHECKPOINT
        self._for_windows = self._budget
        self._by_key = defaultdict[int, list[_Frontier]](list)
        self._known = KeyFilter()
        self._arriving, self._stalled = deque[_Frontier](), deque[_Frontier]()
        self._visited = set[tuple[Tensor, int]]()
        self._last_length: dict[Tensor, int] = {}
        self._found_bytes = 0

    @property
    def tensors_earned(self) -> int:
        return self._found_bytes // _FOUND_PER_TENSOR if self._budget > 0 else 0

    def run(self, frontiers: list[_Frontier]) -> None:
        self._arriving += frontiers
        self._for_windows += self._match_arrivals() * _SHARE_FOR_WINDOWS
        while any(self._search_stalled(window) for window in _WINDOWS):
            pass

    def _match_arrivals(self) -> int:
        """Compares each new frontier with the known ones that have its key. Returns the repeated bytes found."""
        stalled, before = [], self._found_bytes
        while self._arriving and self._budget > 0:
            frontier = self._arriving.popleft()
            known = self._by_key[frontier.key]
            any(self._follow(frontier, other) for other in known)
            unlinked = [other for other in (*known, frontier) if _unlinked_count(other.tensor, other.anchor)]
            known[:] = unlinked[:_CANDIDATES]
            self._known.add(frontier.key)
            if not frontier.is_matched and frontier.tensor.may_hold_many:
                stalled.append(frontier)
        self._stalled.extendleft(reversed(stalled))
        return self._found_bytes - before

    def _search_stalled(self, window: int) -> bool:
        """Searches a window after each stalled frontier, and returns whether any matched.

        It finishes one buffer before the next, in `order`, since each rank's slices continue the previous rank's.
        """
        tried, found = [], False
        while self._stalled and min(self._budget, self._for_windows) > 0:
            before = self._budget
            frontier = self._stalled.popleft()
            if frontier.is_matched:
                continue
            if frontier.searched < (len(self._by_key), window) and self._search(frontier, window):
                found = True
                self._match_arrivals()
            else:
                tried.append(frontier)
            self._for_windows += self._budget - before
        self._stalled = deque(sorted(tried, key=lambda frontier: frontier.tensor.order))
        return found

    def _search(self, frontier: _Frontier, window: int) -> bool:
        tensor, start = frontier.tensor, frontier.start
        elements = self._read(tensor, start, window)
        frontier.searched = len(self._by_key), window if len(elements) == window else _WINDOWS[-1]
        candidates = self._known.candidates(elements)
        self._budget -= 64 * len(candidates)
        for position, key in candidates:
            if key not in self._by_key:
                continue
            here = _Frontier(tensor, start, start + position, elements[position : position + KEY_ELEMENTS], key)
            if any(self._follow(here, other) for other in self._by_key[key]):
                return True
        return False

    def _follow(self, one: _Frontier, other: _Frontier) -> bool:
        base, follower = sorted((one, other), key=lambda frontier: frontier.tensor.order)
        if base.tensor is follower.tensor or not are_comparable(base.tensor.extent.dtype, follower.tensor.extent.dtype):
            return False
        lead = min(base.anchor - base.start, follower.anchor - follower.start)
        start, base_start = follower.anchor - lead, base.anchor - lead
        most = min(_unlinked_count(follower.tensor, start), base.tensor.count - base_start) - lead
        if most < KEY_ELEMENTS or agreeing(base.head, follower.head) < KEY_ELEMENTS - 1:
            return False
        length = lead + self._agreement(base, follower, most)
        if (follower.tensor, start + length) in self._visited and length < _MIN_LINK:
            return False
        self._last_length[base.tensor], follower.is_matched = length - lead, True
        # A flat bf16 buffer that has only matched fp32 masters must still be searched for bf16 copies of its tensors.
        base.is_matched |= base.tensor.width == follower.tensor.width
        if length >= _MIN_LINK:
            links = follower.tensor.links
            links.insert(_link_after(links, start), Link(start, start + length, base.tensor, base_start))
            self._found_bytes += length * follower.tensor.width
            self._budget += length * follower.tensor.width * _SHARE_OF_FOUND
        self._add_frontier(follower.tensor, start + length)
        self._add_frontier(base.tensor, base_start + length)
        return True

    def _add_frontier(self, tensor: Tensor, start: int) -> None:
        if (tensor, start) not in self._visited:
            self._visited.add((tensor, start))
            if frontier := _frontier(self._cursor, tensor, start):
                self._budget -= _COST_OF_A_READ
                self._arriving.append(frontier)

    def _agreement(self, base: _Frontier, follower: _Frontier, most: int) -> int:
        """Finds by bisection how many elements, counted from the two anchors, agree."""
        low, high = KEY_ELEMENTS - 1, most
        # Try two likely answers first: the tensor's end, and the last match's length, since ranks hold equal slices.
        guesses = [self._last_length.get(base.tensor, 0) - _PROBE // 2, most - _PROBE]
        while low < high:
            at = guesses.pop() if guesses else low if high - low <= _LAST_PROBE else (low + high) // 2
            if not low <= at < high:
                continue
            count = min(high - at, _LAST_PROBE if at == low else _PROBE)
            agreed = agreeing(*(self._read(side.tensor, side.anchor + at, count) for side in (base, follower)))
            if agreed == count:
                low = at + count
            elif at == low or agreed >= _PROBE // 8:
                return at + agreed
            else:
                high = at + agreed
        return low

    def _read(self, tensor: Tensor, start: int, count: int) -> Elements:
        elements = tensor.read(self._cursor, start, count)
        self._budget -= _COST_OF_A_READ + elements.nbytes
        return elements


def _link_after(links: list[Link], position: int) -> int:
    return bisect_right(links, position, key=lambda link: link.end)


def _unlinked_count(tensor: Tensor, start: int) -> int:
    """The number of elements from `start` to the tensor's next link, or to its end."""
    number = _link_after(tensor.links, start)
    return max(0, (tensor.links[number].start if number < len(tensor.links) else tensor.count) - start)
