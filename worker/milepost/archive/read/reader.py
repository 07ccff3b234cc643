"""Packs to original bytes: fetch, check, decode and check again, a batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from isal.isal_zlib import crc32

from milepost.archive.chunking import grouped
from milepost.archive.io_runs import stretches_of
from milepost.archive.open_files import OpenFiles
from milepost.codec import verbatim
from milepost.codec.base import Backend, Stored, check_stored
from milepost.codec.block import BLOCK_BYTES
from milepost.errors import Corrupt, MilepostError, NotFound, Unsupported
from milepost.format import keys
from milepost.format.index import Blocks, Index, Kind, fetch_index, merge_entries
from milepost.format.manifest import Manifest, Part
from milepost.lanes import Advance, run_lanes
from milepost.stores.base import Store
from milepost.stores.files import READ_PLAIN_FILE, Pieces, drop_from_page_cache, read_at

_INDEX_THREADS = 16
Deliver = Callable[[str, int, Pieces], None]
"""Takes checked original bytes: the file's path in the checkpoint, the offset, and the data."""


class DamagedCopy(Corrupt):
    """Damage in a copy's packs or indexes, as opposed to anything else that is read or written beside it."""

    reason = "Corrupt"
    copy_id = ""


class Block(NamedTuple):
    """A row of the index's table."""

    offset: int
    entry: int
    pack: int
    length: int
    stored_length: int
    crc: int
    stored_crc: int
    segments: int
    kind: int

    @property
    def stored(self) -> Stored:
        return Stored(self.length, self.stored_length, self.crc, self.stored_crc)


@dataclass(frozen=True)
class Pack:
    part: Part
    index: Index
    number: int
    table: Blocks
    start: int = 0
    """Where these blocks begin, if they are not all of the pack's."""

    def blocks(self) -> list[Block]:
        return [Block(*row) for row in self.table.tolist()]

    def families(self) -> list[list[Block]]:
        blocks = self.blocks()
        starts = [number for number, block in enumerate(blocks) if block.kind == Kind.PLAIN]
        return [blocks[start:end] for start, end in pairwise([*starts, len(blocks)])]

    @property
    def original_bytes(self) -> int:
        return int(self.table["length"].sum(dtype="i8"))

    @property
    def gained_nothing(self) -> bool:
        return bool((self.table["stored_length"] > self.table["length"]).all())

    @property
    def first_file(self) -> str:
        return self.index.entries[int(self.table["entry"][0])].path


class _Batch(NamedTuple):
    blocks: list[Block]
    coded: list[Stored]
    length: int
    stored_length: int
    may_be_verbatim: bool


class Archive:
    """A copy that has been opened, with its indexes checked against its manifest and against each other."""

    def __init__(self, store: Store, manifest: Manifest, whole: bool = True) -> None:
        """One that is not `whole` is a writer's own parts, which can only be verified."""
        self.store, self.manifest = store, manifest
        with self.naming_itself():
            fetched = _fetch_indexes(store, manifest)
            self.stored_indexes = [data for data, _ in fetched]
            self.indexes = [index for _, index in fetched]
            self.entries = merge_entries(self.indexes) if whole else []

    def packs(self) -> Iterator[Pack]:
        for part, index in zip(self.manifest.parts, self.indexes, strict=True):
            yield from (Pack(part, index, number, table) for number, table in index.packs())

    def stored_bytes(self, pack: Pack, buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
        """The pack as it is stored, checked, in pieces; each with the number of original bytes that it stands for."""
        for batch, stored in self._fetch(pack, buffer, BLOCK_BYTES):
            offsets = accumulate((block.stored_length for block in batch.coded), initial=0)
            with self.naming_itself(pack):
                check_stored(batch.coded, [crc32(stored[a:b]) for a, b in pairwise(offsets)])
            yield batch.length, stored

    def _fetch(self, pack: Pack, buffer: memoryview, batch_bytes: int) -> Iterator[tuple[_Batch, memoryview]]:
        key, batches = keys.pack(self.manifest.checkpoint.id, pack.part.key, pack.number), _batches(pack, batch_bytes)
        with self.naming_itself(), self.store.reading(key, pack.start, sum(b.stored_length for b in batches)) as fill:
            for batch in batches:
                if batch.stored_length > len(buffer):
                    raise Corrupt(f"{key} has blocks of an impossible size")
                fill(stored := buffer[: batch.stored_length])
                yield batch, stored

    def decode(self, backend: Backend, lane_number: int, pack: Pack, deliver: Deliver | None, advance: Advance) -> None:
        lane, coding = backend.lane(lane_number), pack.index.coding
        with backend.cpu_slot if pack.gained_nothing else nullcontext():
            for batch, stored in self._fetch(pack, lane.buffer, backend.batch_bytes):
                try:
                    data = verbatim.contents(coding, batch.coded[0], stored) if batch.may_be_verbatim else None
                    data = data or lane.decode(coding, batch.coded, deliver is not None)
                except MilepostError:
                    with self.naming_itself(pack):
                        raise
                if deliver:
                    for entry, offset, pieces in stretches_of(batch.blocks, data):
                        deliver(pack.index.entries[entry].path, offset, pieces)
                advance(batch.length)

    def verify(self, backend: Backend, advance: Advance, packs: Iterable[Pack] | None = None) -> None:
        packs = self.packs() if packs is None else packs
        run_lanes(backend.lane_count, packs, lambda lane, pack: self.decode(backend, lane, pack, None, advance))

    def matches(self, root: Path, threads: int) -> bool:
        """Whether files with the archive's names and sizes also have its bytes. Reads nothing from the store."""
        differing: list[Pack] = []

        def compare(_: int, pack: Pack) -> None:
            if not differing and not pack_matches(pack, root):
                differing.append(pack)

        run_lanes(threads, self.packs(), compare)
        return not differing

    @contextmanager
    def naming_itself(self, pack: Pack | None = None) -> Iterator[None]:
        what = f"{self.manifest.checkpoint.name} in {self.store.url}"
        try:
            yield
        except (Corrupt, NotFound) as error:
            cause = str(error).replace(f"{self.store.url}/", "") + (f", in pack {pack.number}" if pack else "")
            damage = DamagedCopy(f"{what} is damaged: {cause}")
            damage.copy_id = self.manifest.copy_id
            raise damage from error
        except Unsupported as error:
            raise Unsupported(f"{what} cannot be read: {error}") from error


def _fetch_indexes(store: Store, manifest: Manifest) -> list[tuple[bytes, Index]]:
    """Side by side, since a trainer writes a part for each rank."""
    fetched: dict[str, tuple[bytes, Index]] = {}

    def fetch(_: int, part: Part) -> None:
        fetched[part.key] = fetch_index(store, manifest, part)

    run_lanes(min(_INDEX_THREADS, len(manifest.parts)), manifest.parts, fetch)
    return [fetched[part.key] for part in manifest.parts]


def pack_matches(pack: Pack, root: Path) -> bool:
    """Whether the files have the bytes of these blocks, which need not be whole families."""
    buffer = memoryview(bytearray(min(BLOCK_BYTES, pack.original_bytes)))
    entries = pack.index.entries
    with closing(OpenFiles[int](lambda entry: os.open(entries[entry].under(root), READ_PLAIN_FILE))) as files:
        for block in pack.blocks():
            data, descriptor = buffer[: block.length], files[block.entry]
            if not read_at(descriptor, data, block.offset) or crc32(data) != block.crc:
                return False
            drop_from_page_cache(descriptor, block.offset, block.length)
    return True


def load_of(blocks: Iterable[Block]) -> tuple[int, int]:
    """The bytes and segments that they add to a batch."""
    coded = [block for block in blocks if block.kind != Kind.DUPLICATE]
    return sum(block.length for block in coded), sum(block.segments for block in coded)


def _batches(pack: Pack, batch_bytes: int) -> list[_Batch]:
    """All at once: between transfers, which empty the processor's cache, this would hold the GIL for longer."""

    def may_be_verbatim(blocks: list[Block]) -> bool:
        return len(blocks) == 1 and verbatim.has_verbatim_size(pack.index.coding, blocks[0].stored)

    def load(family: list[Block]) -> tuple[int, int]:
        return (batch_bytes, 1) if may_be_verbatim(family) else load_of(family)

    batches = []
    for families in grouped(pack.families(), load, batch_bytes):
        blocks = [block for family in families for block in family]
        coded = [block.stored for block in blocks if block.kind != Kind.DUPLICATE]
        length, stored_length = sum(block.length for block in blocks), sum(block.stored_length for block in blocks)
        batches.append(_Batch(blocks, coded, length, stored_length, may_be_verbatim(blocks)))
    return batches
