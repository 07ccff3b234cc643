"""Leases tell other processes that a checkpoint is being read or written. One that is not renewed expires."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from milepost.archive import keys
from milepost.archive.manifest import new_token
from milepost.archive.records import Record
from milepost.errors import Unavailable
from milepost.stores.base import Store

RENEW_SECONDS = 60
# Far longer than the renewal, since it is measured between the store's clock and ours.
EXPIRY_SECONDS = 15 * 60


class Lease(Record):
    host: str


@contextmanager
def lease(store: Store, checkpoint: str, writing: bool) -> Iterator[None]:
    key, record = keys.lease(checkpoint, new_token(), writing), Lease(host=socket.gethostname()).sealed()
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Unavailable):
                store.put(key, record)

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        store.put(key, record)
        renewer.start()
    except Unavailable:
        # A store that is full or read-only must still give its checkpoints back.
        if writing:
            raise
    try:
        yield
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
