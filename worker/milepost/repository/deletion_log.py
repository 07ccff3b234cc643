"""The deletion log: a lasting record in a store of each checkpoint that was deleted. No scan lists it."""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from milepost.errors import Conflict, Corrupt, NotFound, SourceChanged, Unavailable
from milepost.format import keys
from milepost.format.checkpoint import Checkpoint, Size, Step, Time, Token
from milepost.format.manifest import Manifest
from milepost.format.records import Record, read_record
from milepost.lanes import map_in_lanes
from milepost.stores.base import Store, StoredObject

LOG = logging.getLogger("milepost.deletions")
_READERS = 16


class LoggedDeletion(Record):
    """One entry of the log."""

    at: Time
    id: Token
    copy_id: Token | None = None
    """Which copy of the checkpoint it was. None for a raw checkpoint, and for one whose manifest was damaged."""
    name: str | None = None
    step: Step | None = None
    weights_of: Token | None = None
    exact: bool = True
    from_source: bool = False
    bytes: Size | None = None
    """The space that it took, without what it shared."""
    shared_bytes: Size = 0
    """The bytes of its packs that other archives needed too, and that therefore stayed."""
    reason: str
    host: str
    """The machine or pod that deleted it."""

    @property
    def key(self) -> str:
        return keys.log_entry(self.id, "source" if self.from_source else self.copy_id or "damaged")


def entry_for_copy(id_: str, manifest: Manifest | None, reason: str) -> LoggedDeletion:
    entry = LoggedDeletion(at=time.time(), id=id_, reason=reason, host=socket.gethostname())
    if manifest is None:
        return entry
    facts = manifest.checkpoint.model_dump(include={"name", "step", "weights_of"})
    return entry.replace(
        **facts, exact=manifest.checkpoint.exact, copy_id=manifest.copy_id, bytes=manifest.stored_bytes
    )


def entry_for_raw(checkpoint: Checkpoint, reason: str) -> LoggedDeletion:
    facts = checkpoint.model_dump(include={"name", "step"})
    entry = entry_for_copy(checkpoint.id, None, reason)
    return entry.replace(**facts, from_source=True, bytes=checkpoint.original_bytes)


@contextmanager
def logged(store: Store, entry: LoggedDeletion) -> Iterator[None]:
    """Logs the deletion that the block carries out. The entry is written first, so that no crash can lose it.

    A full store needs the deletion more than the entry, which is therefore tried again afterwards.
    """
    is_written = False
    with suppress(Unavailable):
        is_written = store.create(entry.key, entry.sealed())
    try:
        yield
    except (Conflict, SourceChanged):  # The deletion was called off.
        with suppress(Unavailable):
            store.delete([entry.key] * is_written)
        raise
    try:
        if not is_written:
            store.put(entry.key, entry.sealed())
    except Unavailable as error:
        LOG.info("the deletion of %s is not in the log of %s: %s", entry.name or entry.id, store.url, error)


def read_log(store: Store, last: int | None = None) -> tuple[list[LoggedDeletion], list[Corrupt]]:
    """The newest `last` entries, oldest first, and the errors of damaged ones. Each entry takes a request."""

    def read(found: StoredObject) -> LoggedDeletion | Corrupt | None:
        try:
            return read_record(LoggedDeletion, store.get(found.key), f"{store.url}/{found.key}")
        except NotFound:
            return None
        except Corrupt as error:
            return error

    listing = sorted((o for o in store.list(keys.LOG) if keys.LOG_KEY.fullmatch(o.key)), key=lambda o: o.modified)
    results = map_in_lanes(_READERS, listing[-last:] if last else listing, read)
    entries = sorted((one for one in results if isinstance(one, LoggedDeletion)), key=lambda entry: entry.at)
    return entries, [one for one in results if isinstance(one, Corrupt)]
