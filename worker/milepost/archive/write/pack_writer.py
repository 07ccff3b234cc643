"""Writes the packs and the index of one part, whether its blocks come from files or from a trainer's memory."""

import hashlib
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32_combine

from milepost.archive.chunking import PACK_BYTES, BlockGroup, BlockPlan, packs_of, size_of
from milepost.codec.base import MAX_BATCH_SEGMENTS, Stored, batch_buffer_bytes
from milepost.codec.memory import copy_on_host, span_of
from milepost.format import keys
from milepost.format.index import BLOCK, Blocks, Index, Kind
from milepost.format.manifest import Part
from milepost.repository.transaction import Transaction
from milepost.stores.base import Append, OnFile
from milepost.stores.buffers import Buffer, on_host
from milepost.stores.object_store import ObjectStore, Upload

# A pack stays in memory until a bucket has confirmed it, and goes over one connection. So a lane's task is sent as
# several packs of about this many original bytes, all at once. Smaller ones would cost more requests.
BUCKET_PACK_BYTES = 16 << 20


class PackPlan(NamedTuple):
    """The number of a pack, and the block groups that are to go into it."""

    number: int
    groups: list[BlockGroup]


class OpenPack(NamedTuple):
    """A pack that is being written. Whoever appends stored bytes also adds their blocks to the two lists."""

    append: Append
    append_last: Callable[[Buffer], None]
    """Appends the last bytes, which must stay as they are until the pack is closed. That saves a bucket a copy."""
    blocks: list[BlockPlan]
    stored: list[Stored]
    """The sizes and checksums of all the `blocks` but the duplicates."""
    descriptor: int | None = None
    """That of the pack, if it is a file that may be written directly, in place of any appending."""


class PackWriter:
    """Numbers a new part's packs, writes them to the store from any thread, and keeps their rows for the index."""

    def __init__(self, transaction: Transaction, is_shared: bool = False) -> None:
        """`is_shared` is for a part with deltas, whose packs other archives may borrow."""
        self.checkpoint, self.key, self.store = (
            transaction.checkpoint,
            transaction.new_part(),
            transaction.catalog.store,
        )
        self.is_shared, self._planned, self._lock = is_shared, 0, threading.Lock()
        self._without_pack: list[Blocks] = []
        transaction.shares_packs |= is_shared
        self._splits: dict[int, int] = {}
        """For each plan, how many packs it becomes. They are numbered from the plan's own number."""
        self._tables: dict[int, Blocks] = {}
        self._of_thread = threading.local()

    def plan(self, groups: Iterable[BlockGroup], total_bytes: int, lanes: int) -> Iterator[PackPlan]:
        is_bucket = isinstance(self.store, ObjectStore)
        for planned in packs_of(groups, total_bytes, lanes, MAX_BATCH_SEGMENTS * (1 if is_bucket else 4)):
            count = min(len(planned), math.ceil(sum(map(size_of, planned)) / BUCKET_PACK_BYTES)) if is_bucket else 1
            self._splits[number := self._take_numbers(count)] = count
            yield PackPlan(number, planned)

    @contextmanager
    def writing(self, number: int | None) -> Iterator[OpenPack]:
        """Writes the plan of this number. It is durable once the block ends.

        Blocks that may turn out to be unchanged have no number. They get one, and a pack, only if they store anything.
        """
        count = 0 if number is None else self._splits.pop(number)
        if isinstance(self.store, ObjectStore):
            held = _HeldBytes(self._of_thread)
            yield (pack := OpenPack(held.append, held.append_last, [], []))
            if number is None and (sizes := [block.stored_length for block in pack.stored if block.stored_length]):
                number = self._take_numbers(count := min(len(sizes), math.ceil(sum(sizes) / BUCKET_PACK_BYTES)))
            rows = _rows_of(pack, number or 0)
            if count:
                self.store.upload([*self._split(rows, count, held)])
        elif number is not None:
            with self.store.writing(self._key_of(number)) as add:
                descriptor = add.descriptor if self.store.allows_direct_access and isinstance(add, OnFile) else None
                yield (pack := OpenPack(add, add, [], [], descriptor))
            rows = _rows_of(pack, number)
        else:
            with ExitStack() as file:
                appends: list[Append] = []

                def append(*pieces: Buffer) -> None:
                    nonlocal number
                    if any(map(len, pieces)):
                        number = self._take_numbers(1) if number is None else number
                        appends[:] = appends or [file.enter_context(self.store.writing(self._key_of(number)))]
                        appends[0](*pieces)

                yield (pack := OpenPack(append, append, [], []))
            rows = _rows_of(pack, number or 0)
        if number is not None:
            self._tables[number] = rows
        elif len(rows):
            self._without_pack.append(rows)

    def _take_numbers(self, count: int) -> int:
        with self._lock:
            self._planned += count
            return self._planned - count

    def _key_of(self, number: int) -> str:
        if self.is_shared:
            return keys.shared_pack(self.checkpoint, self.key, self.key, number)
        return keys.pack(self.checkpoint, self.key, number)

    def _split(self, rows: Blocks, count: int, held: "_HeldBytes") -> Iterator[Upload]:
        """Cuts the rows between block groups into packs of about one size, and renumbers them."""
        positions, first = np.append(0, rows["stored_length"].cumsum(dtype=np.int64)), int(rows["pack"][0])
        group_starts, cuts = np.flatnonzero((rows["kind"] == Kind.PLAIN) & (rows["stored_length"] > 0)), [0]
        for number in range(1, count):
            # Every pack needs a group, since its number has been given out.
            allowed = group_starts[: len(group_starts) - count + number + 1]
            allowed = allowed[allowed > max(cuts[-1], group_starts[0])]
            cuts.append(int(allowed[abs(positions[allowed] - positions[-1] * number // count).argmin()]))
        for number, (begin, stop) in enumerate(pairwise([*cuts, len(rows)]), first):
            rows["pack"][begin:stop] = number
            start, end = int(positions[begin]), int(positions[stop])
            yield Upload(
                self._key_of(number), end - start, crc_of_pack(rows[begin:stop]), partial(held.cut, start, end)
            )

    def rows(self) -> Blocks:
        """The index's rows. Those of plans that stored nothing come last, under numbers that no pack has."""
        for number, rows in enumerate(self._without_pack, self._planned):
            rows["pack"] = number
        tables = [*(self._tables[number] for number in sorted(self._tables)), *self._without_pack]
        # Joined as bytes, since np.concatenate would compare every table's fields.
        return np.frombuffer(bytearray().join(table.tobytes() for table in tables), BLOCK)

    def take_rows(self) -> Blocks:
        """Returns the index's rows for the packs that were written since the last call."""
        rows, self._tables = self.rows(), {}
        return rows


class _HeldBytes:
    """The stored bytes of a plan, until a bucket has them. All but the last are copied to a buffer of the thread's."""

    def __init__(self, of_thread: threading.local) -> None:
        self._of_thread = of_thread
        self._copied = self._last = memoryview(b"")

    def append(self, *pieces: Buffer) -> None:
        if not hasattr(self._of_thread, "buffer"):
            self._of_thread.buffer = np.empty(batch_buffer_bytes(PACK_BYTES), np.uint8).data
        for piece in map(on_host, pieces):
            self._copied = self._of_thread.buffer[: (start := len(self._copied)) + len(piece)]
            assert len(self._copied) == start + len(piece)
            copy_on_host(span_of(self._copied).address + start, span_of(piece).address, len(piece))

    def append_last(self, piece: Buffer) -> None:
        self._last = on_host(piece)

    def cut(self, start: int, end: int) -> Generator[memoryview, None, None]:
        yield self._copied[start:end]
        yield self._last[max(start - len(self._copied), 0) : max(end - len(self._copied), 0)]


def crc_of_pack(rows: Blocks) -> int:
    """The CRC-32 of a pack, from those of its blocks. A bucket checks it, and so the whole way from the coder."""
    crc = 0
    for stored_crc, length in rows[["stored_crc", "stored_length"]].tolist():
        crc = crc32_combine(crc, stored_crc, length) if length else crc
    return crc


def _rows_of(pack: OpenPack, number: int) -> Blocks:
    rows: list[tuple[int, ...]] = []
    coded = iter(pack.stored)
    for entry, offset, length, segments, kind in pack.blocks:
        if kind != Kind.DUPLICATE:
            stored = next(coded)
            rows.append((offset, entry, number, *stored, len(segments), kind))
        else:
            rows.append((offset, entry, number, length, 0, stored.crc, 0, 0, kind))
    return np.array(rows, BLOCK)


def finish_part(transaction: Transaction, key: str, index: Index) -> Part:
    """Writes the index of a part whose packs have been written, and describes the part for the manifest."""
    data = index.serialise()
    transaction.catalog.store.put(keys.index(transaction.checkpoint, key), data)
    return Part(
        key=key,
        algorithm=index.coding.algorithm,
        packs=sum(1 for _ in index.packs()),
        pack_bytes=int(index.blocks["stored_length"].sum(dtype=np.int64)),
        index_bytes=len(data),
        index_sha256=hashlib.sha256(data).hexdigest(),
    )
