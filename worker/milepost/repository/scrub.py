"""Scrubs a store's pins, receipts and leases: reads each one, which a scan does not, and repairs damaged ones."""

import time
from contextlib import suppress
from typing import NamedTuple

from milepost.errors import Corrupt, NotFound, Unavailable
from milepost.format import keys
from milepost.format.records import read_record, unseal
from milepost.lanes import map_in_lanes
from milepost.repository.catalog import StatusRecord
from milepost.repository.deletion import log_deletion
from milepost.repository.leases import EXPIRY_SECONDS
from milepost.stores.base import Store, StoredObject

_READERS = 16
_LISTED = {
    keys.PINS: keys.PIN_KEY,
    keys.RECEIPTS: keys.RECEIPT_KEY,
    keys.LEASES: keys.LEASE_KEY,
    keys.KNOWN: keys.KNOWN_KEY,
}


class Finding(NamedTuple):
    """A record that a scrub found damaged or could not read."""

    key: str
    error: Corrupt | Unavailable
    is_repaired: bool = False


def is_due(store: Store, every: float) -> bool:
    """Whether the last scrub of this store is more than `every` seconds old."""
    try:
        last = read_record(StatusRecord, store.get(keys.SCRUB), keys.SCRUB)
    except (NotFound, Corrupt):
        return True
    return abs(time.time() - last.at) >= every  # A date in the future must not put it off for ever.


def scrub_records(store: Store) -> list[Finding]:
    listed = [found for where, key in _LISTED.items() for found in store.list(where) if key.fullmatch(found.key)]
    findings = map_in_lanes(_READERS, [*listed, StoredObject(keys.SCRUB, 0, 0)], lambda found: _check(store, found))
    return sorted(filter(None, findings), key=lambda finding: finding.key)


def record_scrub(store: Store) -> None:
    store.put(keys.SCRUB, StatusRecord(at=time.time()).sealed())


def _check(store: Store, found: StoredObject) -> Finding | None:
    try:
        with suppress(NotFound):
            unseal(store.get(found.key), f"{store.url}/{found.key}")
    except Unavailable as error:
        return Finding(found.key, error)
    except Corrupt as error:
        try:
            return Finding(found.key, Corrupt(f"{error}; {_repair(store, found)}"), is_repaired=True)
        except Unavailable as obstacle:
            return Finding(found.key, Corrupt(f"{error}, and is not repaired: {obstacle}"))
    return None


def _repair(store: Store, found: StoredObject) -> str:
    """Rewrites a record that protects data, such as a pin. A good receipt cannot be trusted, so it is removed."""
    has_expired = keys.LEASE_KEY.fullmatch(found.key) and found.modified < time.time() - EXPIRY_SECONDS
    if has_expired or found.key == keys.SCRUB or found.key.endswith(".good.json"):
        store.delete([found.key])
        log_deletion(found.key, store.url, "it is damaged")
        return "it has been removed"
    store.put(found.key, StatusRecord(at=time.time(), detail="in place of a damaged record").sealed())
    return "it has been written again"
