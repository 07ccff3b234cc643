"""Compares pieces with their bases and stores each in the cheapest way: not at all, as a difference, or plain."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from milepost.archive.chunking import BlockPlan, coded_in, size_of
from milepost.archive.deltas.pieces import DeltaPiece
from milepost.archive.read.bases import BatchWithBases, batches_with_bases
from milepost.archive.read.fetching import filling, joined
from milepost.archive.write.block_source import Cursor
from milepost.archive.write.file_encoder import FileEncoder
from milepost.archive.write.pack_writer import OpenPack
from milepost.codec.block import BLOCK_BYTES, Segment, Transform
from milepost.codec.deltas import NO_BASE, Comparison, DeltaLane, Likeness, delta_lane
from milepost.errors import Corrupt, NotFound
from milepost.format.deltas import PackLocations

Recut = Callable[[int, int, int], Iterable[BlockPlan]]
"""Cuts a range of a file into plain blocks, given the entry, the start and the end."""
# A difference makes a restore read its base too, so it must save a tenth, and its own row and tables as well.
_LARGEST_SHARE, _OVERHEAD_BYTES = 0.9, 256
_SMALLEST_UNCHANGED_BYTES = 64


class BadBase(Corrupt):
    """A base block is damaged or missing."""

    reason = "Corrupt"


class _Choice(NamedTuple):
    """A piece whose `transform` and `link` say how it is stored, and where it is in the lane's buffer."""

    piece: DeltaPiece
    start: int


class DeltaEncoder:
    """Writes lists of pieces, from any number of lanes."""

    def __init__(self, plain: FileEncoder, locations: PackLocations, recut: Recut) -> None:
        self._plain, self._locations, self._recut, self._lock = plain, locations, recut, threading.Lock()
        self.linked: list[DeltaPiece] = []
        """The blocks that have been written with a base."""
        self.retries: list[DeltaPiece] = []
        """The pieces that differ from their bases and have a fallback. They have not been written."""

    def write(self, pieces: list[DeltaPiece], lane_number: int) -> None:
        plain = self._plain
        lane, store = delta_lane(plain.backend, lane_number), plain.writer.store
        batches = [*batches_with_bases(pieces, lambda piece: (piece.length, 1, piece.link), plain.backend.batch_bytes)]
        loads = [load for batch in batches for load in batch.loads]
        ranges = joined(found for load in loads for found in load.ranges(self._locations))
        with (
            plain.writer.writing(None) as pack,
            plain.open_cursor() as cursor,
            filling(store, ranges, len(loads), len(lane.buffer)) as fill,
        ):
            for batch in batches:
                for load in batch.loads:
                    try:
                        fill(lane.buffer[: load.stored_length])
                        with plain.turn_to_code:
                            load.decode(lane)
                    except (Corrupt, NotFound) as error:
                        raise BadBase(str(error)) from error
                with plain.turn_to_code:
                    self._write_batch(lane_number, batch, cursor, pack, is_last=batch is batches[-1])

    def _write_batch(
        self, lane_number: int, batch: BatchWithBases[DeltaPiece], cursor: Cursor, pack: OpenPack, is_last: bool
    ) -> None:
        plain, lane = self._plain, delta_lane(self._plain.backend, lane_number)
        cursor.read(
            [BlockPlan(piece.place.entry, piece.offset, piece.length, []) for piece in batch.items], lane.buffer
        )
        # Joined twice, since an unchanged run may be too short to be worth a row only once it is whole.
        choices = _joined(map(_unless_too_short, _joined(self._choose(lane, batch))))
        blocks, starts, bases = list[BlockPlan](), list[int](), list[int]()
        for piece, start in choices:
            own = BlockPlan(piece.place.entry, piece.offset, piece.length, [Segment(piece.length, piece.transform)])
            for block in [own] if piece.link else self._recut(own.entry, piece.offset, piece.end):
                starts.append(start + block.offset - piece.offset)
                bases.append(batch.base_of(piece.link) if piece.link else NO_BASE)
                group = piece.place.with_copies(block)
                blocks += plain.without_false_duplicates(group, lane_number, cursor, starts[-1])
        if not blocks:
            return
        measurement = plain.collector.plan(blocks)
        segments = [block.segments for block in coded_in(blocks)]
        data, stored = lane.encode_deltas(plain.coding, segments, starts, bases, measurement)
        plain.collector.add(measurement)
        (pack.append_last if is_last else pack.append)(data)
        pack.blocks.extend(blocks)
        pack.stored.extend(stored)
        with self._lock:
            self.linked += [piece for piece, _ in choices if piece.link]
        plain.advance(size_of(blocks))

    def _choose(self, lane: DeltaLane, batch: BatchWithBases[DeltaPiece]) -> Iterator[_Choice]:
        pieces = batch.items
        starts = [*accumulate((piece.length for piece in pieces[:-1]), initial=0)]
        comparisons = {
            number: Comparison(start, batch.base_of(piece.link), piece.length, piece.transform & 0xF)
            for number, (piece, start) in enumerate(zip(pieces, starts, strict=True))
            if piece.link
        }
        results = dict(zip(comparisons, lane.compare([*comparisons.values()]), strict=True)) if comparisons else {}
        for number, (piece, start) in enumerate(zip(pieces, starts, strict=True)):
            likeness = results.get(number)
            if likeness is None or piece.link is None:
                yield _Choice(piece, start)
            elif not likeness.differs:
                yield _Choice(piece._replace(link=piece.link._replace(age=0), transform=Transform.UNCHANGED), start)
            elif piece.has_fallback:
                with self._lock:
                    self.retries.append(piece.without_base())
            elif piece.transform and _gains(piece, likeness):
                yield _Choice(piece._replace(link=piece.link._replace(age=piece.link.age + 1)), start)
            else:
                yield _Choice(piece.without_base(), start)


def _gains(piece: DeltaPiece, likeness: Likeness) -> bool:
    width = piece.transform & 0xF
    low_bits, overhead_bits = 8 * width - 16, 8 * _OVERHEAD_BYTES * width / piece.length
    return low_bits + likeness.difference_bits + overhead_bits <= _LARGEST_SHARE * (low_bits + likeness.plain_bits)


def _unless_too_short(choice: _Choice) -> _Choice:
    is_short = choice.piece.transform == Transform.UNCHANGED and choice.piece.length < _SMALLEST_UNCHANGED_BYTES
    return choice._replace(piece=choice.piece.without_base()) if is_short else choice


def _joined(choices: Iterable[_Choice]) -> Sequence[_Choice]:
    """Joins neighbours that are stored in the same way, and whose bases are neighbours too."""
    joined: list[_Choice] = []
    for choice in choices:
        if joined and _continues(joined[-1], choice):
            before = joined[-1].piece
            joined[-1] = joined[-1]._replace(piece=before._replace(length=before.length + choice.piece.length))
        else:
            joined.append(choice)
    return joined


def _continues(first: _Choice, second: _Choice) -> bool:
    a, b = first.piece, second.piece
    if (a.place, a.end, a.transform, first.start + a.length) != (b.place, b.offset, b.transform, second.start):
        return False
    return (a.link and a.link.after(a.length)) == b.link and a.length + b.length <= BLOCK_BYTES
