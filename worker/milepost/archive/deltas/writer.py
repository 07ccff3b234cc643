"""Writes a part with deltas, in rounds: weights and then the rest, each first against the bases that promise most."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TypeVar

from milepost.archive import chunking
from milepost.archive.chunking import BlockGroup, grouped
from milepost.archive.damage import opened
from milepost.archive.deltas.encoder import BadBase, DeltaEncoder, Recut
from milepost.archive.deltas.limits import BaseLimits, Cluster, bases_of, clusters_of
from milepost.archive.deltas.matching import EarlierTensors, Matcher
from milepost.archive.deltas.pieces import (
    DeltaPiece,
    against_earlier,
    against_own_weights,
    split_group,
    with_its_weights,
)
from milepost.archive.deltas.stored_ranges import StoredRanges
from milepost.archive.read.bases import bytes_of
from milepost.archive.write.block_source import Cursor
from milepost.archive.write.file_encoder import FileEncoder, LaneTask
from milepost.archive.write.pack_writer import crc_of_pack
from milepost.codec.base import MAX_BATCH_SEGMENTS, Backend, Coding
from milepost.codec.block import Transform
from milepost.errors import Corrupt, NotFound
from milepost.format.deltas import BaseLink, Deltas, PackLocations, Position, SharedPack
from milepost.format.file_tree import Entry
from milepost.format.index import Blocks, Index, fetch_index
from milepost.format.manifest import PackRun, Part
from milepost.lanes import map_in_lanes, run_lanes
from milepost.repository.lending import Lender
from milepost.repository.transaction import CannotBorrow, Transaction
from milepost.stores.object_store import ObjectStore
from milepost.tensorfiles.base import Extent

T = TypeVar("T")
_INDEX_THREADS = 16
# A shorter stretch without a base, or of optimizer state among weights, is not worth a block of its own.
_SHORT_BYTES = 64 << 10
_Range = tuple[DeltaPiece, BlockGroup | None]
"""A range that is to be written, with its blocks unless they must be cut anew."""


def with_or_without(
    lenders: list[Lender], transaction: Transaction, backend: Backend, write: Callable[[list[Lender]], T]
) -> T:
    """Writes against one of the lenders. If any turns out to be damaged or gone, it writes again without them."""
    if lenders:
        try:
            return write(lenders)
        except (BadBase, CannotBorrow):
            transaction.stop_borrowing()
            transaction.discard_uncommitted()
    for lender in lenders:
        with suppress(Corrupt, NotFound), opened(transaction.catalog, lender.manifest) as archive:
            archive.verify(backend, lambda _: None)
    return write([])


class DeltaWriter:
    """Writes the packs of one part. `plain` writes the blocks that have no base, and has the part's `PackWriter`."""

    def __init__(
        self,
        plain: FileEncoder,
        entries: list[Entry],
        extents: list[list[Extent]],
        recut: Recut,
        total_bytes: int,
        lenders: Sequence[Lender],
    ) -> None:
        self._plain, self._entries, self._extents = plain, entries, extents
        self._recut, self._total_bytes, self._lenders = recut, total_bytes, lenders
        self._locations = PackLocations([])
        self._encoder = DeltaEncoder(plain, self._locations, recut)
        self._limits, self._samples = BaseLimits(total_bytes, self._is_orphaned), dict[str, str]()

    def write(self, groups: Iterable[BlockGroup], also_listed: Collection[int] = ()) -> None:
        """Weights come first and get packs of their own, so that a later archive keeps no optimizer state by them.

        The index will list the tensors of each file that begins in these groups, and those of the `also_listed`.
        """
        listed, has_masters = {*also_listed}, False
        weights: list[_Range] = []
        rest: list[_Range] = []
        with self._plain.open_cursor() as cursor:
            matcher, earlier = self._choose_lender(cursor)
            for group in groups:
                listed.update(block.entry for block in group if not block.offset)
                first, *masters = split_group(group)
                for part, is_weights in [(first, True)] if masters else _weights_apart(first, matcher):
                    (weights if is_weights else rest).append(part)
                rest += masters
                has_masters |= bool(masters)
            self._write_rounds(weights, matcher, earlier, own=None)
            own = StoredRanges([(self._plain.writer.key, self.index())] if has_masters else [])
            self._write_rounds(rest, matcher, earlier, own)
            self._samples = {self._entries[entry].path: matcher.samples_of(entry) for entry in sorted(listed)}
        self._plain.write_false_duplicates()

    def _write_rounds(
        self,
        wholes: Iterable[_Range],
        matcher: Matcher,
        earlier: StoredRanges,
        own: StoredRanges | None,
    ) -> None:
        def cut(whole: DeltaPiece, is_retry: bool) -> list[DeltaPiece]:
            pieces = against_earlier(whole, matcher, earlier, is_retry, self._plain.coding.reduces)
            if own and whole.place.rounded:
                return [
                    p
                    for piece in pieces
                    for p in ([piece] if piece.link else against_own_weights(piece, self._entries, own))
                ]
            return pieces

        self._write_round((cut(whole, is_retry=False), group) for whole, group in wholes)
        retries, self._encoder.retries = sorted(self._encoder.retries, key=_position), []
        self._write_round((cut(piece, is_retry=True), None) for piece in retries)

    def _write_round(self, planned: Iterable[tuple[list[DeltaPiece], BlockGroup | None]]) -> None:
        """`planned` has the pieces of each range, and how to write it if none of them has a base."""
        based: list[DeltaPiece] = []

        def without_bases() -> Iterator[BlockGroup]:
            for pieces, group in planned:
                if not any(piece.link for piece in pieces):
                    yield from [group] if group and not pieces[0].place.rounded else self._as_plain(pieces)
                    continue
                for has_base, alike in groupby(pieces, lambda piece: piece.link is not None):
                    stretch = [*alike]
                    if has_base or stretch[-1].end - stretch[0].offset < _SHORT_BYTES:
                        based.extend(stretch)
                    else:
                        yield from self._as_plain(stretch)

        def tasks() -> Iterator[LaneTask]:
            yield from self._plain.tasks(without_bases(), self._total_bytes)
            if not based:
                return
            clusters, refused = self._limits.split([*clusters_of(based)])
            dropped = sorted((piece for cluster in refused for piece in cluster.pieces), key=_position)
            self._encoder.retries += [piece.without_base() for piece in dropped if piece.has_fallback]
            yield from self._plain.tasks(self._as_plain([p for p in dropped if not p.has_fallback]), self._total_bytes)
            residuals = [p for cluster in clusters for p in cluster.pieces if p.transform == Transform.RESIDUAL]
            self._encoder.linked += residuals
            yield from self._plain.tasks(map(with_its_weights, residuals), self._total_bytes)
            others = ([p for p in cluster.pieces if p.transform != Transform.RESIDUAL] for cluster in clusters)
            yield from self._tasks(map(Cluster.of, filter(None, others)))

        done = len(self._encoder.linked)
        run_lanes(self._plain.lanes, tasks(), lambda lane, task: task(lane))
        self._limits.spend(self._encoder.linked[done:])

    def _tasks(self, clusters: Iterable[Cluster]) -> Iterator[LaneTask]:
        store, backend = self._plain.writer.store, self._plain.backend
        limit = chunking.pack_limit(self._total_bytes, self._plain.lanes)
        if isinstance(store, ObjectStore) and not chunking.moves_in_place(store, backend):
            limit //= 2  # The lane then holds both the bases' stored bytes and its own.

        def load(cluster: Cluster) -> tuple[int, int]:
            return max(cluster.length, bytes_of(cluster.bases)), len(cluster.pieces)

        for task in grouped(clusters, load, limit, MAX_BATCH_SEGMENTS * (1 if isinstance(store, ObjectStore) else 4)):
            yield partial(self._encoder.write, [piece for cluster in task for piece in cluster.pieces])

    def _as_plain(self, pieces: Sequence[DeltaPiece]) -> Iterator[BlockGroup]:
        start = 0
        for end, (piece, after) in enumerate(zip(pieces, [*pieces[1:], None], strict=False), 1):
            if after is None or (after.place, after.offset) != (piece.place, piece.end):
                yield from map(piece.place.with_copies, self._recut(piece.place.entry, pieces[start].offset, piece.end))
                start = end

    def _choose_lender(self, cursor: Cursor) -> tuple[Matcher, StoredRanges]:
        """Takes the lender that promises to save most, and returns where it has this checkpoint's tensors."""
        indexes = [self._indexes_of(lender) for lender in self._lenders]
        matchers = [Matcher(self._entries, self._extents, cursor, EarlierTensors(found)) for found in indexes or [[]]]
        if not self._lenders:
            return matchers[0], StoredRanges([])
        # Only the first is named like this checkpoint. Where the other's weights differ, they may be another model's.
        best = int(len(matchers) > 1 and matchers[1].saving(is_related=False) > matchers[0].saving(is_related=True))
        lender = self._lenders[best]
        self._locations.add(lender.manifest.runs)
        parts = [*zip(lender.parts, indexes[best], strict=True)]
        for part, index in parts:
            self._locations.measure(part.runs, index.deltas.packs if index.deltas else ())
        return matchers[best], StoredRanges([(part.origin, index) for part, index in parts if part.origin])

    def _indexes_of(self, lender: Lender) -> list[Index]:
        store = self._plain.writer.store
        try:
            return map_in_lanes(_INDEX_THREADS, lender.parts, lambda part: fetch_index(store, lender.manifest, part)[1])
        except Corrupt as error:
            raise BadBase(str(error)) from error

    def _is_orphaned(self, pack: SharedPack) -> bool:
        return any(self._locations.run_of(pack.origin, pack.number).id not in one.staying for one in self._lenders)

    def index(self) -> Index:
        """The index of what has been written, with all entries and no statistics."""
        writer, coding = self._plain.writer, Coding(*self._plain.coding[:2])
        index = Index(coding, self._entries, self._extents, writer.rows())
        own = [
            SharedPack(
                writer.key,
                number,
                size,
                crc_of_pack(rows),
                int(rows["length"][rows["stored_length"] > 0].sum()),
                coding,
            )
            for number, rows in index.packs()
            if (size := int(rows["stored_length"].sum()))
        ]
        if own:
            here = {"id": writer.checkpoint, "part": writer.key}
            self._locations.add(runs := [PackRun(origin=writer.key, first=0, count=len(own), bytes=0, **here)])
            self._locations.measure(runs, own)
        links = dict(self._links(index.blocks))
        borrowed = sorted({block.pack for block in bases_of(links.values())} - {*own})
        return replace(index, deltas=Deltas([*own, *borrowed], links, self._samples))

    def _links(self, rows: Blocks) -> Iterator[tuple[Position, BaseLink]]:
        """The base of each block that has one. Residuals may have been cut into smaller blocks than were planned."""
        lengths = {(entry, offset): length for offset, entry, length in rows[["offset", "entry", "length"]].tolist()}
        for piece in self._encoder.linked:
            entry, offset = _position(piece)
            while piece.link and offset < piece.end:
                yield (self._entries[entry].path, offset), piece.link.after((offset - piece.offset) // 2)
                offset += lengths[entry, offset]

    def described(self, transaction: Transaction, part: Part, index: Index) -> Part:
        """Adds to the finished part where its packs are, and writes the reference that keeps them there."""
        assert index.deltas
        runs = [*self._locations.runs_for(index.deltas.packs)]
        own = sum(pack.origin == part.key for pack in index.deltas.packs)
        transaction.refer_to_packs({part.key: runs})
        return part.replace(origin=part.key, packs=own, runs=runs)


def _weights_apart(whole: _Range, matcher: Matcher) -> Iterator[tuple[_Range, bool]]:
    """Cuts a block that has both weights and optimizer state, and says of each part whether it has weights."""
    place, position, end = whole[0].place, whole[0].offset, whole[0].end
    state = matcher.optimizer_state_within(place.entry, position, end)
    if state == [(position, end)] or not (long := [(a, b) for a, b in state if b - a >= _SHORT_BYTES]):
        yield whole, state != [(position, end)]
        return
    for start, stop in (*long, (end, end)):
        for a, b, is_weights in ((position, start, True), (start, stop, False)):
            if a < b:
                yield (DeltaPiece(place, a, b - a), None), is_weights
        position = stop


def _position(piece: DeltaPiece) -> tuple[int, int]:
    return piece.place.entry, piece.offset
