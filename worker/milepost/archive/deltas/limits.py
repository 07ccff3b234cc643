"""Decides which bases are worth using, so that a restore reads little and old packs are not kept for a few tensors."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from milepost.archive.chunking import grouped
from milepost.archive.deltas.pieces import DeltaPiece
from milepost.codec.block import BLOCK_BYTES, Transform
from milepost.format.deltas import BaseBlock, BaseLink, SharedPack

_CLUSTER_BYTES = 2 * BLOCK_BYTES


class Cluster(NamedTuple):
    """Pieces whose chains begin with the same base block. They stay in one pack, so a restore reads that block once."""

    pieces: list[DeltaPiece]
    bases: set[BaseBlock]
    length: int

    @classmethod
    def of(cls, pieces: list[DeltaPiece]) -> "Cluster":
        return cls(pieces, bases_of(piece.link for piece in pieces), sum(piece.length for piece in pieces))

    @property
    def cost(self) -> int:
        """What the bases add to the bytes that a restore reads, less those that need not be stored."""
        return stored_bytes(self.bases) - sum(piece.length for piece in self.pieces if piece.seems_unchanged)


def bases_of(links: Iterable[BaseLink | None]) -> set[BaseBlock]:
    return {block for base in {link.base for link in links if link} for block in base.chain()}


def stored_bytes(blocks: Iterable[BaseBlock]) -> int:
    return sum(block.stored.stored_length for block in blocks)


def clusters_of(pieces: Sequence[DeltaPiece]) -> Iterator[Cluster]:
    """Sorts pieces by their bases. One without a base stays beside the piece before it, or else the first with one."""
    root = next(piece.link.base.chain()[0] for piece in pieces if piece.link)
    roots = [(root := piece.link.base.chain()[0] if piece.link else root)[:2] for piece in pieces]
    for _, numbers in groupby(sorted(range(len(pieces)), key=roots.__getitem__), roots.__getitem__):
        alike = (pieces[number] for number in numbers)
        yield from map(Cluster.of, grouped(alike, lambda piece: (piece.length, 0), _CLUSTER_BYTES))


class BaseLimits:
    """The two limits on one part's bases, over all rounds of its writing."""

    def __init__(self, total_bytes: int, is_orphaned: Callable[[SharedPack], bool]) -> None:
        self._is_orphaned, self._used = is_orphaned, Counter[SharedPack]()
        self._allowance = total_bytes
        """What bases may yet add to a restore. It then reads at most twice the part's original size."""

    def spend(self, written: Sequence[DeltaPiece]) -> None:
        """Accounts for the pieces that a round has stored with their bases."""
        self._allowance -= stored_bytes(bases_of(piece.link for piece in written))
        self._allowance += sum(piece.length for piece in written if piece.transform == Transform.UNCHANGED)

    def split(self, clusters: list[Cluster]) -> tuple[list[Cluster], list[Cluster]]:
        """Returns the clusters that may use their bases, and the others."""
        borrowing = [
            [p for p in cluster.pieces if p.link and p.transform != Transform.RESIDUAL] for cluster in clusters
        ]
        for piece in (piece for pieces in borrowing for piece in pieces):
            for block in piece.link.base.chain() if piece.link else ():
                self._used[block.pack] += piece.length
        # A pack whose archive has been deleted is kept for its borrowers alone. Once they need under half of it,
        # storing that part again frees more than it costs.
        wasteful = {p for p, used in self._used.items() if 2 * used < p.original_bytes and self._is_orphaned(p)}
        refused = {
            n for n, pieces in enumerate(borrowing) if pieces and any(b.pack in wasteful for b in clusters[n].bases)
        }
        costs = {number: cluster.cost for number, cluster in enumerate(clusters) if number not in refused}
        excess = sum(costs.values()) - self._allowance
        for number in sorted(costs, key=lambda number: -costs[number] / clusters[number].length):
            if excess > 0 and costs[number] > 0:
                refused.add(number)
                excess -= costs[number]
        return [c for n, c in enumerate(clusters) if n not in refused], [clusters[n] for n in sorted(refused)]
