"""What the index of a part with deltas adds: its blocks' bases, the packs that hold them, and its tensors' samples."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from milepost.codec.base import Coding, Stored
from milepost.codec.block import BLOCK_BYTES, MAX_SEGMENTS, is_frame_size, max_stored_size
from milepost.codec.deltas import MAX_CHAIN
from milepost.errors import Corrupt
from milepost.format import keys
from milepost.format.manifest import FEATURE_OF_ALGORITHM, PackRun, Part

_PACK = np.dtype([("origin", "<u4"), ("number", "<u4"), ("size", "<u8"), ("crc", "<u4"), ("original_bytes", "<u8")])
_BASE = np.dtype([("pack", "<u4"), ("position", "<u8"), *((name, "<u4") for name in (*Stored._fields, "segments"))])
_LINK = np.dtype([(name, "<u4") for name in ("row", "base", "offset", "age")])
_TABLES = {"packs": _PACK, "bases": _BASE, "baseLinks": _LINK, "blockLinks": _LINK}
Position = tuple[str, int]
"""A file's path, and an offset in it."""


class SharedPack(NamedTuple):
    """A pack of a part with deltas, by the name that it has in every store."""

    origin: str
    number: int
    size: int
    crc: int
    original_bytes: int
    coding: Coding


class BaseBlock(NamedTuple):
    """A stored block that others are decoded from. It may be of an earlier archive, and may have a base itself."""

    pack: SharedPack
    position: int
    stored: Stored
    segments: int
    link: "BaseLink | None"

    def chain(self) -> list["BaseBlock"]:
        """The blocks that must be decoded to get this one's bytes, in that order."""
        return [*self.link.base.chain(), self] if self.link else [self]


class BaseLink(NamedTuple):
    """Where a block's base begins: at an offset in the original bytes of another block."""

    base: BaseBlock
    offset: int
    age: int = 0
    """For a difference, how many archives in a row have stored one against this base. Otherwise 0."""

    def after(self, length: int) -> "BaseLink":
        return BaseLink(self.base, self.offset + length, self.age)


@dataclass(frozen=True)
class Deltas:
    """The additions to one index."""

    packs: list[SharedPack]
    """All packs that the part needs: its own, and then those that it borrows."""
    links: dict[Position, BaseLink]
    """The base of each block that has one, by the block's position."""
    samples: dict[str, str]
    """For a file, eight hexadecimal digits for each of its tensors. They tell a writer which may be unchanged."""

    def serialise(self, positions: Iterable[Position]) -> tuple[dict[str, Any], bytes]:
        """The index's JSON field and the tables after its blocks. `positions` has that of each of its rows."""
        origins = _numbered((pack.origin, *pack.coding[:2]) for pack in self.packs)
        packs, bases = _numbered(self.packs), _numbered(b for link in self.links.values() for b in link.base.chain())

        def rows_of(links: Iterable[BaseLink | None]) -> list[tuple[int, ...]]:
            return [(row, bases[link.base], link.offset, link.age) for row, link in enumerate(links) if link]

        tables: dict[str, Sequence[tuple[int, ...]]] = {
            "packs": [(origins[pack.origin, *pack.coding[:2]], *pack[1:5]) for pack in self.packs],
            "bases": [(packs[base.pack], base.position, *base.stored, base.segments) for base in bases],
            "baseLinks": rows_of(base.link for base in bases),
            "blockLinks": rows_of(map(self.links.get, positions)),
        }
        field = {"origins": [*origins], "samples": self.samples} | {name: len(rows) for name, rows in tables.items()}
        return field, b"".join(np.array(rows, _TABLES[name]).tobytes() for name, rows in tables.items())


def _numbered(items: Iterable[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def tables_bytes(field: Mapping[str, Any]) -> int:
    require_possible(all(type(field[name]) is int and field[name] >= 0 for name in _TABLES), "size of a table")
    return sum(int(field[name]) * row.itemsize for name, row in _TABLES.items())


def parse_deltas(field: Mapping[str, Any], data: memoryview, positions: Sequence[Position]) -> Deltas:
    """The reverse of `Deltas.serialise`. Raises ValueError, LookupError or TypeError if the input is impossible."""
    tables = {}
    for name, dtype in _TABLES.items():
        tables[name], data = np.frombuffer(data, dtype, field[name]).tolist(), data[field[name] * dtype.itemsize :]
    origins = [(origin, Coding(algorithm, frame_bytes)) for origin, algorithm, frame_bytes in field["origins"]]
    for origin, (algorithm, frame_bytes, _) in origins:
        require_possible(
            isinstance(origin, str) and algorithm in FEATURE_OF_ALGORITHM and is_frame_size(frame_bytes), "origin"
        )
    packs = [SharedPack._make((origins[origin][0], *facts, origins[origin][1])) for origin, *facts in tables["packs"]]
    bases: list[BaseBlock] = []

    def link_to(base: int, offset: int, age: int) -> BaseLink:
        require_possible(offset < bases[base].stored.length, "offset in a base")
        return BaseLink(bases[base], offset, age)

    of_bases = {row: link for row, *link in tables["baseLinks"]}
    for row, (pack, position, *sizes, segments) in enumerate(tables["bases"]):
        stored = Stored(*sizes)
        require_possible(0 < stored.length <= BLOCK_BYTES and 0 < segments <= MAX_SEGMENTS, "size of a base")
        require_possible(0 < stored.stored_length <= max_stored_size(stored.length), "stored size of a base")
        require_possible(position + stored.stored_length <= packs[pack].size < 2**62, "place of a base")
        link = link_to(*of_bases[row]) if row in of_bases else None
        bases.append(BaseBlock(packs[pack], position, stored, segments, link))
        require_possible(len(bases[-1].chain()) <= MAX_CHAIN, "chain of bases")
    samples = field["samples"]
    require_possible(isinstance(samples, dict) and all(isinstance(text, str) for text in samples.values()), "sample")
    return Deltas(packs, {positions[row]: link_to(*link) for row, *link in tables["blockLinks"]}, samples)


def require_possible(condition: bool, what: str) -> None:
    """Refuses a part of an index that no writer can have written."""
    if not condition:
        raise ValueError(f"impossible {what}")


class PackLocations:
    """Finds the keys of shared packs in one store, by the runs of a manifest's parts."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._runs = defaultdict[str, list[PackRun]](list)
        self._starts: dict[tuple[str, int], int] = {}
        for part in parts:
            self.add(part.runs)

    def add(self, runs: Iterable[PackRun]) -> None:
        for run in runs:
            of_origin = self._runs[run.origin]
            at = bisect_right(of_origin, run.first, key=lambda known: known.first)
            # Parts may name the same packs. Leaving out each run that lies inside another keeps the ends sorted too.
            if not at or of_origin[at - 1].numbers.stop < run.numbers.stop:
                while at < len(of_origin) and of_origin[at].numbers.stop <= run.numbers.stop:
                    del of_origin[at]
                of_origin.insert(at, run)

    def measure(self, runs: Iterable[PackRun], packs: Iterable[SharedPack]) -> None:
        """Works out each pack's `PackRun.start` for `runs_for`, from runs and the packs that they consist of."""
        sizes = {(pack.origin, pack.number): pack.size for pack in packs}
        for run in runs:
            start, number = run.start, run.first
            while number in run.numbers and (run.origin, number) in sizes:
                self._starts[run.origin, number] = start
                start, number = start + sizes[run.origin, number], number + 1

    def run_of(self, origin: str, number: int) -> PackRun:
        of_origin = self._runs.get(origin, [])
        at = bisect_right(of_origin, number, key=lambda run: run.first)
        if not at or number not in of_origin[at - 1].numbers:
            raise Corrupt(f"its manifest does not say where pack {number} of {origin:.16} is")
        return of_origin[at - 1]

    def key_of(self, origin: str, number: int) -> str:
        run = self.run_of(origin, number)
        return keys.shared_pack(run.id, run.part, origin, number)

    def runs_for(self, packs: Iterable[SharedPack]) -> Iterator[PackRun]:
        """As few runs as name exactly these packs."""
        last = None
        for pack in sorted(packs):
            run = self.run_of(pack.origin, pack.number)
            if last and (last.origin, last.numbers.stop, last.part) == (pack.origin, pack.number, run.part):
                last = last.replace(count=last.count + 1, bytes=last.bytes + pack.size)
                continue
            if last:
                yield last
            start = self._starts.get((pack.origin, pack.number), 0)
            last = run.replace(first=pack.number, count=1, bytes=pack.size, start=start)
        if last:
            yield last
