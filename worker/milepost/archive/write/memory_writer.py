"""Memory to packs: writes a file that exists only as an image and the tensors that fill its holes.

No block crosses a tensor's edge. So a block is coded where it lies, the tensor's checksum follows from those of its
blocks, and the bytes between the tensors, which hold those checksums, can be written last.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32_combine

from milepost.archive.chunking import (
    BlockPlan,
    Family,
    blocks_of,
    coded_in,
    grouped,
    load_of,
    packs_of,
    pair_of,
    predicted_columns,
    segment_of,
)
from milepost.archive.dedup.in_memory import masters_among
from milepost.archive.write.file_writer import rows_of
from milepost.archive.write.pack_writer import finish_part
from milepost.codec.base import Backend, Coding, Encoded, Stored
from milepost.codec.memory import Span, copy_on_host, gather_on_host, span_of
from milepost.format import keys
from milepost.format.file_tree import Entry
from milepost.format.index import BLOCK, Blocks, Index, Kind
from milepost.format.manifest import Part
from milepost.lanes import run_lanes
from milepost.repository.transaction import Transaction
from milepost.tensorfiles.base import Extent
from milepost.tensorfiles.image import Image


class MemoryFile(NamedTuple):
    path: str
    image: Image
    extents: list[Extent]
    spans: list[Span]
    """What fills each of the image's holes."""


class Written(NamedTuple):
    part: Part
    entry: Entry
    digest: str
    """Of the checksums of all the file's original blocks."""


class _Piece(NamedTuple):
    offset: int
    span: Span
    dtype: str = "uint8"
    columns: int = 0


class _Pack(NamedTuple):
    number: int
    families: list[Family]

    @property
    def blocks(self) -> list[BlockPlan]:
        return [block for family in self.families for block in family]


def write_memory_part(
    transaction: Transaction,
    file: MemoryFile,
    mtime_ns: int,
    backend: Backend,
    coding: Coding,
    others: Sequence[Entry] = (),
) -> Written:
    """`others` are entries without bytes for this part to list."""
    packs, image = _Packs(transaction, backend, coding), file.image
    kinds = {e.offset: (e.dtype, coding.reduces and predicted_columns(file.path, e)) for e in file.extents}
    tensors = [_Piece(h.offset, span, *kinds[h.offset]) for h, span in zip(image.holes, file.spans, strict=True)]
    image.seal(packs.write(tensors))
    known = span_of(image.known).address
    packs.write([_Piece(offset, Span(None, known + at, length)) for offset, at, length in image.known_ranges()])
    blocks = np.concatenate([np.empty(0, BLOCK), *(packs.tables[n] for n in sorted(packs.tables))])
    entry = Entry(file.path, "file", 0o644, mtime_ns, image.size)
    index = Index(coding, [entry, *others], [file.extents, *([] for _ in others)], blocks)
    digest = hashlib.sha256(blocks["crc"][blocks["offset"].argsort()].tobytes()).hexdigest()
    return Written(finish_part(transaction, packs.key, index), entry, digest)


class _Packs:
    def __init__(self, transaction: Transaction, backend: Backend, coding: Coding) -> None:
        self._transaction, self._backend, self._coding = transaction, backend, coding
        self.key = transaction.new_part()
        self.tables: dict[int, Blocks] = {}

    def write(self, pieces: Sequence[_Piece]) -> list[int]:
        """Returns the CRC-32 of each piece."""
        total, first = sum(piece.span.length for piece in pieces), len(self.tables)
        # Each lane's first use costs a process or pinned memory, which a small state does not repay.
        lanes = min(self._backend.lane_count, 1 + total // (8 << 20))
        run_lanes(lanes, self._cut(pieces, total, first), lambda lane, packs: self._write_packs(lane, packs, pieces))
        checksums, offsets = [0] * len(pieces), np.array([piece.offset for piece in pieces], np.uint64)
        for table in map(self.tables.__getitem__, range(first, len(self.tables))):
            for piece, crc, length in table[["entry", "crc", "length"]].tolist():
                checksums[piece] = crc32_combine(checksums[piece], crc, length)
            table["offset"] += offsets[table["entry"]]
            table["entry"] = 0
        return checksums

    def _cut(self, pieces: Sequence[_Piece], total: int, first: int) -> Iterator[list[_Pack]]:
        """A lane's tasks: one pack, or as many as make a batch, with their blocks in one memory.

        A block's `entry` is its piece, and its offset is within that.
        """
        numbers, lanes = itertools.count(first), self._backend.lane_count
        # Planned before the lanes start, since it uses one.
        plans = [self._families(pieces, gpu) for gpu in dict.fromkeys(piece.span.gpu for piece in pieces)]
        packs = ((_Pack(next(numbers), of_pack) for of_pack in packs_of(plan, total, lanes)) for plan in plans)
        limit = min(self._backend.batch_bytes, total // lanes)
        return (task for of_memory in packs for task in grouped(of_memory, lambda pack: load_of(pack.blocks), limit))

    def _families(self, pieces: Sequence[_Piece], gpu: int | None) -> Iterator[Family]:
        """Of the pieces in one memory. Those with one address, such as tied weights, are duplicates."""
        aliases: dict[object, list[int]] = {}
        for number, piece in enumerate(pieces):
            if piece.span.gpu == gpu:
                aliases.setdefault(piece.span if self._coding.reduces else number, []).append(number)
        further = {first: others for first, *others in aliases.values()}
        tensors = {number: (pieces[number].span, pieces[number].dtype) for number in further if self._coding.reduces}
        masters = masters_among(
            tensors, gather_on_host if gpu is None else lambda s: self._backend.lane_on(0, gpu).gather(s)
        )
        residuals = set(masters.values())

        def families(number: int) -> Iterator[Family]:
            _, span, dtype, columns = pieces[number]
            if number in masters:
                return pair_of((number, 0), (masters[number], 0), span.length // 2)
            return ([block] for block in blocks_of(number, [segment_of(span.length, dtype, columns)]))

        def with_duplicates(block: BlockPlan) -> Family:
            return [block, *(block._replace(entry=other, kind=Kind.DUPLICATE) for other in further[block.entry])]

        planned = (family for number in further if number not in residuals for family in families(number))
        return ([each for block in family for each in with_duplicates(block)] for family in planned)

    def _write_packs(self, lane: int, packs: list[_Pack], pieces: Sequence[_Piece]) -> None:
        batches = grouped((family for pack in packs for family in pack.families), load_of, self._backend.batch_bytes)
        data, coded = memoryview(b""), list[Stored]()
        for pack in packs:
            stored, key = list[Stored](), keys.pack(self._transaction.checkpoint, self.key, pack.number)
            count = len(coded_in(pack.blocks))
            with self._transaction.catalog.store.writing(key) as append:
                while missing := count - len(stored):
                    if not coded:
                        data, coded = self._encode(lane, next(batches), pieces)
                    size = sum(block.stored_length for block in coded[:missing])
                    append(data[:size])
                    stored, data, coded = stored + coded[:missing], data[size:], coded[missing:]
            self.tables[pack.number] = np.array(rows_of(pack.blocks, stored, pack.number), BLOCK)

    def _encode(self, lane_number: int, families: list[Family], pieces: Sequence[_Piece]) -> Encoded:
        batch = coded_in(block for family in families for block in family)
        addresses = [pieces[block.entry].span.address + block.offset for block in batch]
        segments = [block.segments for block in batch]
        if (gpu := pieces[batch[0].entry].span.gpu) is not None:
            return self._backend.lane_on(lane_number, gpu).encode_at(self._coding, segments, addresses)
        lane = self._backend.lane(lane_number)
        end = span_of(lane.buffer).address
        for address, block in zip(addresses, batch, strict=True):
            copy_on_host(end, address, block.length)
            end += block.length
        return lane.encode(self._coding, segments)
