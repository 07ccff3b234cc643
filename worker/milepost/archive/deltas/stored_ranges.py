"""Finds the stored blocks that hold ranges of an archive's files, so that new blocks can use them as bases."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from milepost.codec.base import Stored
from milepost.format.deltas import BaseBlock, BaseLink
from milepost.format.index import Index, Kind


class StoredRanges:
    """The blocks of some parts with deltas. An unchanged or duplicate one stands for the block that it repeats."""

    def __init__(self, parts: list[tuple[str, Index]]) -> None:
        """`parts` has the origin and the index of each."""
        self._rows = defaultdict[str, list[tuple[int, int, BaseLink]]](list)
        for origin, index in parts:
            for path, offset, length, link in _rows_of(origin, index):
                self._rows[path].append((offset, offset + length, link))
        for rows in self._rows.values():
            rows.sort(key=lambda row: row[0])

    def cover(self, path: str, start: int, end: int) -> Iterator[tuple[int, BaseLink | None]]:
        """Cuts a range where its blocks end. Yields each length, and where those bytes are if any block has them."""
        rows = self._rows.get(path, [])
        for number in range(bisect_right(rows, start, key=lambda row: row[1]), len(rows)):
            first, last, link = rows[number]
            if first >= end:
                break
            if first > start:
                yield first - start, None
                start = first
            yield min(end, last) - start, link.after(start - first)
            start = min(end, last)
        if start < end:
            yield end - start, None


def _rows_of(origin: str, index: Index) -> Iterator[tuple[str, int, int, BaseLink]]:
    assert index.deltas
    own = {pack.number: pack for pack in index.deltas.packs if pack.origin == origin}
    for number, table in index.packs():
        position, held = 0, None
        for offset, entry, _, length, stored_length, crc, stored_crc, segments, kind in table.tolist():
            path = index.entries[entry].path
            if kind != Kind.DUPLICATE:
                held = index.deltas.links.get((path, offset))
            if stored_length:
                stored = Stored(length, stored_length, crc, stored_crc)
                held = BaseLink(BaseBlock(own[number], position, stored, segments, held), 0)
            if held and held.offset + length <= held.base.stored.length:
                yield path, offset, length, held
            position += stored_length
