"""Packs to memory: reads ranges of an archive's files, and fetches only the blocks that hold them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.archive.chunking import grouped
from milepost.archive.read.reader import Archive, Block, load_of
from milepost.codec.base import Backend, Move
from milepost.codec.memory import Span, copy_on_host, span_of
from milepost.errors import Corrupt
from milepost.format import keys
from milepost.format.index import Blocks, origins
from milepost.lanes import run_lanes
from milepost.tensorfiles.base import Extent


class Wanted(NamedTuple):
    """The bytes of a file from this offset on, as many as fill the target."""

    path: str
    offset: int
    target: Span


class _Place(NamedTuple):
    """Where a block is stored. These sort in the order in which they lie."""

    part: int
    pack: int
    position: int
    block: Block
    base: "_Place | None" = None
    """What a residual is decoded with."""


_Batch = list[tuple[_Place, list[Move]]]
"""Blocks of one pack, each with its moves, whose starts are within the block."""


class MemoryReader:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.files = {entry.path: entry for entry in archive.entries if entry.kind == "file"}
        self._listed: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for part, index in enumerate(archive.indexes):
            for number, entry in enumerate(index.entries):
                self._listed[entry.path].append((part, number))
        self._places: dict[str, tuple[list[int], list[_Place]]] = {}
        self._tables: dict[int, _Table] = {}
        self._last_block: tuple[str, int, bytearray] | None = None

    def extents(self, path: str) -> list[Extent]:
        """In the order of their offsets."""
        return [extent for part, entry in self._listed[path] for extent in self.archive.indexes[part].extents[entry]]

    def read(self, backend: Backend, path: str, count: int, offset: int) -> bytes:
        """For headers, which are read a few bytes at a time: the last block is kept."""
        offsets, places = self._places_of(path)
        number = bisect_right(offsets, offset) - 1
        start, length = offsets[number], places[number].block.length
        if offset + count > start + length:
            data = bytearray(count)
            self.fill(backend, [Wanted(path, offset, span_of(data))])
            return bytes(data)
        if self._last_block is None or self._last_block[:2] != (path, start):
            data = bytearray(length)
            self.fill(backend, [Wanted(path, start, span_of(data))])
            self._last_block = path, start, data
        return bytes(self._last_block[2][offset - start : offset - start + count])

    def fill(self, backend: Backend, wanted: Iterable[Wanted]) -> None:
        batches = list(self._batches(wanted, backend.batch_bytes))
        total = sum(place.block.length for _, batch in batches for place, _ in batch)
        lanes = min(backend.lane_count, len(batches), 1 + total // (8 << 20))
        with self.archive.naming_itself():
            run_lanes(lanes, batches, lambda lane, task: self._deliver(backend, lane, *task))

    def _batches(self, wanted: Iterable[Wanted], batch_bytes: int) -> Iterator[tuple[int | None, _Batch]]:
        """A block that is wanted in two memories is decoded for each."""
        by_memory: dict[int | None, dict[_Place, list[Move]]] = defaultdict(lambda: defaultdict(list))
        for path, offset, (gpu, address, length) in wanted:
            if path not in self.files or not 0 <= offset <= self.files[path].size - length:
                raise Corrupt(f"{self.archive.manifest.checkpoint.name} is not whole: {path or 'it'} is cut short")
            offsets, places = self._places_of(path)
            number = bisect_right(offsets, offset) - 1
            while length:
                place = places[number]
                start = offset - offsets[number]
                taken = min(length, place.block.length - start)
                by_memory[gpu][place].append(Move(start, address, taken))
                if place.base:
                    by_memory[gpu].setdefault(place.base, [])
                number, offset, address, length = number + 1, offset + taken, address + taken, length - taken
        for gpu, moves in by_memory.items():
            for _, in_pack in groupby(sorted(moves.items()), lambda item: item[0][:2]):
                families = (list(items) for _, items in groupby(in_pack, lambda item: item[0].base or item[0]))
                for batch in grouped(families, lambda items: load_of(place.block for place, _ in items), batch_bytes):
                    yield gpu, [item for family in batch for item in family]

    def _deliver(self, backend: Backend, lane_number: int, gpu: int | None, batch: _Batch) -> None:
        coding, stored = self.archive.indexes[batch[0][0].part].coding, [place.block.stored for place, _ in batch]
        moves, start = [], 0
        for place, in_block in batch:
            moves += [Move(start + move.start, move.address, move.length) for move in in_block]
            start += place.block.length
        if gpu is not None:
            on_gpu = backend.lane_on(lane_number, gpu)
            self._fetch([place for place, _ in batch], on_gpu.buffer)
            on_gpu.decode_to(coding, stored, moves)
            return
        lane = backend.lane(lane_number)
        self._fetch([place for place, _ in batch], lane.buffer)
        decoded = span_of(lane.decode(coding, stored, want_data=True)).address
        for move in moves:
            copy_on_host(move.address, decoded + move.start, move.length)

    def _fetch(self, places: list[_Place], buffer: memoryview) -> None:
        """One request for each run of blocks that lie end to end."""
        manifest, runs = self.archive.manifest, list[list[int]]()
        key = keys.pack(manifest.checkpoint.id, manifest.parts[places[0].part].key, places[0].pack)
        for place in places:
            if not runs or runs[-1][1] != place.position:
                runs.append([place.position, place.position])
            runs[-1][1] += place.block.stored_length
        if sum(end - start for start, end in runs) > len(buffer):
            raise Corrupt(f"{key} has blocks of an impossible size")
        for start, end in runs:
            with self.archive.store.reading(key, start, end - start) as fill:
                fill(buffer[: end - start])
            buffer = buffer[end - start :]

    def _places_of(self, path: str) -> tuple[list[int], list[_Place]]:
        """The offsets of the file's blocks, in order, and where the bytes of each are stored."""
        if path not in self._places:
            found = sorted(pair for part, entry in self._listed[path] for pair in self._places_in(part, entry))
            self._places[path] = [offset for offset, _ in found], [place for _, place in found]
        return self._places[path]

    def _places_in(self, part: int, entry: int) -> Iterator[tuple[int, _Place]]:
        if part not in self._tables:
            self._tables[part] = _Table(part, self.archive.indexes[part].blocks)
        return self._tables[part].places_of(entry)


class _Table:
    """A part's blocks by their file. Replicas and ranks make many of both, so it is gone through only once."""

    def __init__(self, part: int, blocks: Blocks) -> None:
        self._part, self._blocks, self._origins = part, blocks, origins(blocks)
        before = blocks["stored_length"].cumsum(dtype=np.int64) - blocks["stored_length"]
        self._positions = before - before[np.searchsorted(blocks["pack"], blocks["pack"])]
        self._by_entry = blocks["entry"].argsort()
        self._entries = blocks["entry"][self._by_entry].astype(np.int64)

    def places_of(self, entry: int) -> Iterator[tuple[int, _Place]]:
        chosen = self._by_entry[slice(*np.searchsorted(self._entries, [entry, entry + 1]))]
        stored, first = (self._places(rows[chosen]) for rows in self._origins)
        for offset, place, base in zip(self._blocks["offset"][chosen].tolist(), stored, first, strict=True):
            yield offset, place if place == base else place._replace(base=base)

    def _places(self, rows: NDArray[np.int64]) -> Iterator[_Place]:
        blocks = (Block(*row) for row in self._blocks[rows].tolist())
        return (_Place(self._part, b.pack, at, b) for b, at in zip(blocks, self._positions[rows].tolist(), strict=True))
