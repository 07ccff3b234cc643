"""Clearing up after killed processes. It is no plan's action, and may fall due long after the last save."""

import time
from collections.abc import Iterator
from contextlib import suppress

from milepost.errors import MilepostError
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.inventory import Inventory
from milepost.repository import gc, undo
from milepost.repository.leases import LITTER_SECONDS
from milepost.sync.record_replication import has_unwritten_records
from milepost.workspace import raw_deletion

# Looking for litter takes dozens of listings, which a bucket charges for.
_LOOK_SECONDS = 3600


def is_time_to_look(scanner: InventoryScanner) -> bool:
    if is_time := time.monotonic() >= scanner.next_look_for_litter:
        scanner.next_look_for_litter = time.monotonic() + _LOOK_SECONDS
    return is_time


def is_untidy(scanner: InventoryScanner, inventory: Inventory) -> bool:
    """Whether a sync would clear something up, or write a record. It only reads."""
    if scanner.spec.suspend:
        return False
    if has_unwritten_records(scanner, inventory):
        return True
    with suppress(MilepostError):  # The next inventory has the source's error.
        if scanner.source and raw_deletion.has_leftovers(scanner.source.workspace):
            return True
    for name in _swept_tiers(scanner, inventory):
        with suppress(MilepostError):  # The next inventory has the tier's error.
            if gc.has_garbage(scanner.tiers.catalogs[name], inventory.tiers[name].whole.contents):
                return True
    return False


def sweep_tiers(scanner: InventoryScanner, inventory: Inventory) -> Iterator[str]:
    """Yields warnings."""
    stores = [tier.whole.contents for tier in inventory.tiers.values()]
    known = {*inventory.whole_ids(), *(id_ for held in stores for id_ in held.unreadable)}
    known |= {copy.checkpoint.whole_id for held in stores for copy in held.copies.values()}
    for name in _swept_tiers(scanner, inventory):
        try:
            gc.sweep(catalog := scanner.tiers.catalogs[name])
            orphans = (found for found in inventory.tiers[name].contents.annotations if found.checkpoint not in known)
            old = [found for found in orphans if found.at < time.time() - LITTER_SECONDS]
            undeletable = {one.manifest.checkpoint.whole_id for one in undo.deleted_in(catalog.store)} if old else ()
            catalog.remove([found for found in old if found.checkpoint not in undeletable and not inventory.errors()])
        except MilepostError as error:
            yield f"tier {name} was not swept: {error}"


def _swept_tiers(scanner: InventoryScanner, inventory: Inventory) -> list[str]:
    return [name for name, tier in inventory.tiers.items() if tier.has_store and scanner.spec.prune]
