"""Links the runs of a checkpoint that hold the same values, by content, with a few small reads of each tensor.

A frontier is a place where such a run may begin: the start of a tensor, or the end of a run that has been found. Two
frontiers with the same key are followed for as long as they agree, which makes two new ones. That finds its way
through flat buffers and across ranks. Where padding or a small tensor breaks the chain, a window after the frontier is
searched for any key that is known. Every process finds the same links, so shares can each plan by themselves.
"""

import hashlib
import time
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import groupby

from milepost.archive.dedup.similarity import KEY_ELEMENTS, Elements, KeyFilter, agreeing, are_comparable, key_of
from milepost.archive.dedup.tensors import Link, Tensor, tensors_of
from milepost.archive.write.block_source import BlockSource, Cursor
from milepost.lanes import run_lanes

_MIN_LINK, _PROBE, _LAST_PROBE = 1024, 256, 4096
_WINDOWS = (4 << 10, 32 << 10, 256 << 10, 1 << 20)
_CANDIDATES, _THREADS = 4, 8
_QUICK_SECONDS, _TRIAL_READS = 2e-4, 20
# The search is counted in bytes read. It has a small allowance, and earns more with what it finds.
_COST_OF_A_READ, _ALLOWANCE, _SHARE_OF_CHECKPOINT, _SHARE_OF_FOUND = 4 << 10, 16 << 20, 1 / 2048, 1 / 8
# Windows cost the most, and what was found without them is little sign that they will find more.
_SHARE_FOR_WINDOWS = 1 / 2048
# Comparing a tensor takes as long as a GPU does for a megabyte. So a large checkpoint has one compared for this many of
# its bytes, the largest first, and another for this many that are found.
_ALWAYS_COMPARED, _BYTES_PER_TENSOR, _FOUND_PER_TENSOR = 2048, 8 << 20, 1 << 20


@dataclass(eq=False)
class _Frontier:
    tensor: Tensor
    start: int
    anchor: int
    """Where its key was taken: later than `start`, if that is in a constant range."""
    head: Elements
    key: int
    searched: tuple[int, int] = (0, 0)
    """How many keys were known at its last search, and the window."""
    is_settled: bool = False


def find_links(source: BlockSource) -> list[Tensor]:
    """The tensors that were compared, by rank, with their links."""
    tensors, done = sorted(tensors_of(source.tree), key=_precedence), 0
    if len(tensors) < 2:
        return []
    unearned = max(_ALWAYS_COMPARED, source.tree.size // _BYTES_PER_TENSOR)
    with source.cursor() as cursor:
        search = _Search(cursor, source.tree.size)
        while further := tensors[done : unearned + search.tensors_earned]:
            search.run(_first_frontiers(source, cursor, sorted(further, key=_rank)))
            done += len(further)
    return sorted(tensors[:done], key=_rank)


def _precedence(tensor: Tensor) -> tuple[int, bytes]:
    """Those of one size, such as experts, are shuffled, so that the first of them include some pairs."""
    return -tensor.count, hashlib.blake2s(b"%d" % tensor.rank).digest()


def _rank(tensor: Tensor) -> int:
    return tensor.rank


def _first_frontiers(source: BlockSource, cursor: Cursor, tensors: list[Tensor]) -> list[_Frontier]:
    found: dict[Tensor, _Frontier | None] = {}

    def read_in_a_thread(_: int, of_file: list[Tensor]) -> None:
        with source.cursor() as own:
            found.update({tensor: _frontier(own, tensor, 0) for tensor in of_file})

    # Side by side once the reads turn out to be waits, as on a network. From memory, threads only queue for the GIL.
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
        self._cursor, self._budget = cursor, _ALLOWANCE + checkpoint_bytes * _SHARE_OF_CHECKPOINT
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
        self._for_windows += self._meet() * _SHARE_FOR_WINDOWS
        while any(self._search_stalled(window) for window in _WINDOWS):
            pass

    def _meet(self) -> int:
        """Follow each frontier that arrives with one of the same key. Returns the bytes that were found."""
        stalled, before = [], self._found_bytes
        while self._arriving and self._budget > 0:
            frontier = self._arriving.popleft()
            known = self._by_key[frontier.key]
            any(self._follow(frontier, other) for other in known)
            known[:] = [other for other in (*known, frontier) if _room(other.tensor, other.anchor)][:_CANDIDATES]
            self._known.add(frontier.key)
            if not frontier.is_settled and frontier.tensor.may_hold_many:
                stalled.append(frontier)
        self._stalled.extendleft(reversed(stalled))
        return self._found_bytes - before

    def _search_stalled(self, window: int) -> bool:
        """Each buffer as far as it goes, in the order of the ranks, since a rank's slices follow the one's before."""
        tried, found = [], False
        while self._stalled and min(self._budget, self._for_windows) > 0:
            before = self._budget
            frontier = self._stalled.popleft()
            if frontier.is_settled:
                continue
            if frontier.searched < (len(self._by_key), window) and self._search(frontier, window):
                found = True
                self._meet()
            else:
                tried.append(frontier)
            self._for_windows += self._budget - before
        self._stalled = deque(sorted(tried, key=lambda frontier: frontier.tensor.rank))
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
        base, follower = sorted((one, other), key=lambda frontier: frontier.tensor.rank)
        if base.tensor is follower.tensor or not are_comparable(base.tensor.extent.dtype, follower.tensor.extent.dtype):
            return False
        lead = min(base.anchor - base.start, follower.anchor - follower.start)
        start, base_start = follower.anchor - lead, base.anchor - lead
        most = min(_room(follower.tensor, start), base.tensor.count - base_start) - lead
        if most < KEY_ELEMENTS or agreeing(base.head, follower.head) < KEY_ELEMENTS - 1:
            return False
        length = lead + self._agreement(base, follower, most)
        if (follower.tensor, start + length) in self._visited and length < _MIN_LINK:
            return False
        self._last_length[base.tensor], follower.is_settled = length - lead, True
        # A flat buffer that masters were matched with may still have to be searched for copies of its tensors.
        base.is_settled |= base.tensor.width == follower.tensor.width
        if length >= _MIN_LINK:
            links = follower.tensor.links
            links.insert(_link_after(links, start), Link(start, start + length, base.tensor, base_start))
            self._found_bytes += length * follower.tensor.width
            self._budget += length * follower.tensor.width * _SHARE_OF_FOUND
        self._reach(follower.tensor, start + length)
        self._reach(base.tensor, base_start + length)
        return True

    def _reach(self, tensor: Tensor, start: int) -> None:
        if (tensor, start) not in self._visited:
            self._visited.add((tensor, start))
            if frontier := _frontier(self._cursor, tensor, start):
                self._budget -= _COST_OF_A_READ
                self._arriving.append(frontier)

    def _agreement(self, base: _Frontier, follower: _Frontier, most: int) -> int:
        """For how many elements from their anchors they agree, by bisection."""
        low, high = KEY_ELEMENTS - 1, most
        # Most agree to the end, and a tensor that is cut across ranks is cut into equal slices.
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


def _room(tensor: Tensor, start: int) -> int:
    """How many elements from here on have no link yet."""
    number = _link_after(tensor.links, start)
    return max(0, (tensor.links[number].start if number < len(tensor.links) else tensor.count) - start)
