"""The three ways in which the stored bytes of a lane's task get from a store into the lane's buffer."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np

from milepost.archive.chunking import PACK_BYTES
from milepost.codec.base import batch_buffer_bytes
from milepost.codec.memory import copy_on_host, span_of
from milepost.stores.base import Fill, Store
from milepost.stores.buffers import Buffer, through_host
from milepost.stores.object_store import ObjectStore, Range

_of_thread = threading.local()


def filling(store: Store, ranges: list[Range], fills: int, buffer_bytes: int) -> AbstractContextManager[Fill]:
    """Reads the ranges in the way that suits this number of fills of a buffer."""
    if not isinstance(store, ObjectStore):
        return streaming(store, ranges)
    return nullcontext((in_parallel if fills == 1 or buffer_bytes >= PACK_BYTES else reading_ahead)(store, ranges))


def joined(ranges: Iterable[Range]) -> list[Range]:
    """Makes one range of each run of adjacent ones."""
    runs: list[Range] = []
    for key, offset, length in ranges:
        if runs and (last := runs[-1]).key == key and last.offset + last.length == offset:
            runs[-1] = Range(key, last.offset, last.length + length)
        else:
            runs.append(Range(key, offset, length))
    return runs


@contextmanager
def streaming(store: Store, ranges: Iterable[Range]) -> Iterator[Fill]:
    """Reads the ranges one after another, with one request for each."""
    waiting, unread = iter(ranges), 0
    fill_from_range: Fill

    def fill(buffer: Buffer) -> None:
        nonlocal unread, fill_from_range
        while buffer:
            if not unread:
                request.close()
                key, offset, unread = next(waiting)
                fill_from_range = request.enter_context(store.reading(key, offset, unread))
            fill_from_range(piece := buffer[:unread])
            buffer, unread = buffer[unread:], unread - len(piece)

    with ExitStack() as request:
        yield fill


def in_parallel(store: ObjectStore, ranges: Iterable[Range]) -> Fill:
    """Fills each buffer with several requests at once. That suits a GPU's batches, which are as large as a pack."""
    waiting = deque(ranges)

    def fill(buffer: memoryview) -> None:
        taken, missing = [], len(buffer)
        while missing:
            key, offset, length = waiting.popleft()
            if length > missing:
                waiting.appendleft(Range(key, offset + missing, length - missing))
            taken.append(Range(key, offset, min(length, missing)))
            missing -= taken[-1].length
        store.download(taken, buffer)

    return through_host(fill)


def reading_ahead(store: ObjectStore, ranges: list[Range]) -> Fill:
    """Fetches as much as a pack `in_parallel`, into a buffer that the thread keeps, and fills small ones from it."""
    fetch, unfetched = in_parallel(store, ranges), sum(wanted.length for wanted in ranges)
    ahead = memoryview(b"")

    def fill(buffer: memoryview) -> None:
        nonlocal ahead, unfetched
        while buffer:
            if not ahead:
                if not hasattr(_of_thread, "buffer"):
                    _of_thread.buffer = np.empty(batch_buffer_bytes(PACK_BYTES), np.uint8).data
                fetch(ahead := _of_thread.buffer[:unfetched])
                unfetched -= len(ahead)
            copy_on_host(span_of(buffer).address, span_of(ahead).address, count := min(len(buffer), len(ahead)))
            buffer, ahead = buffer[count:], ahead[count:]

    return through_host(fill)
