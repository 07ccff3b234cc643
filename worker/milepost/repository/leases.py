"""Leases tell other processes that a checkpoint is being read or written. One that is not renewed expires."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from milepost.errors import Unavailable
from milepost.format import keys
from milepost.format.checkpoint import new_token
from milepost.format.records import Record
from milepost.stores.base import Store

RENEW_SECONDS = 60
# Much longer than the renewal interval, to allow for a difference between the store's clock and ours.
EXPIRY_SECONDS = 15 * 60
# A writer that is only paused has this long to come back. After that its commit fails, and it starts again.
PAUSE_SECONDS = 5 * 3600
# Longer than `PAUSE_SECONDS`, so that no writer can still commit what garbage collection has decided to remove.
GARBAGE_SECONDS = 6 * 3600


class Lease(Record):
    """The body of a lease. Its key names the checkpoint, and says whether it is read or written."""

    host: str


@contextmanager
def lease(store: Store, checkpoint: str, writing: bool) -> Iterator[Callable[[], float]]:
    """Holds a lease, renewed by a thread. Yields a function that gives the longest gap between renewals so far."""
    key, record = keys.lease(checkpoint, new_token(), writing), Lease(host=socket.gethostname()).sealed()
    released, renewed_at, longest = threading.Event(), time.time(), 0.0

    def longest_renewal_gap() -> float:
        return max(time.time() - renewed_at, longest)

    def renew() -> None:
        nonlocal renewed_at, longest
        while not released.wait(RENEW_SECONDS):
            with suppress(Unavailable):
                asked_at = time.time()
                store.put(key, record)
                longest, renewed_at = longest_renewal_gap(), asked_at

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        store.put(key, record)
        renewer.start()
    except Unavailable:
        with suppress(Unavailable):  # The failed write may have succeeded, and would hold up pruning.
            store.delete([key])
        # A reader goes on without a lease, so that a full or read-only store can still be restored from.
        if writing:
            raise
    try:
        yield longest_renewal_gap
    finally:
        if renewer.is_alive():
            released.set()
            renewer.join()
            with suppress(Unavailable):
                store.delete([key])


def leased(store: Store, writing: bool) -> set[str]:
    """The checkpoints that are being written, or that are being read."""
    oldest, kind = time.time() - EXPIRY_SECONDS, "write" if writing else "read"
    matches = (keys.LEASE_KEY.fullmatch(found.key) for found in store.list(keys.LEASES) if found.modified > oldest)
    return {match[1] for match in matches if match and match[2] == kind}
