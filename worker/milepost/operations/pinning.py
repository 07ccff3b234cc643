"""Pins and unpins. Each change is dated after the last, so that tiers agree on the order even if clocks do not."""

import time
from collections.abc import Collection, Sequence

from milepost.format.annotations import Annotation
from milepost.format.manifest import Checkpoint, Manifest, new_token
from milepost.planner import history
from milepost.planner.protections import save_of
from milepost.repository.catalog import Catalog


def pin(copies: Sequence[tuple[Catalog, Manifest]]) -> None:
    """Pins these copies of one checkpoint."""
    at = prepare_pin([catalog for catalog, _ in copies], copies[0][1].checkpoint)
    for catalog, manifest in copies:
        catalog.pin(manifest, at)


def prepare_pin(catalogs: Collection[Catalog], checkpoint: Checkpoint) -> float:
    """Returns the time for a new pin. After an unpin it also records the pin, since a sync may be replicating that."""
    changes = _changes(catalogs, checkpoint.id)
    at = _after(catalogs, checkpoint.id, changes)
    record = Annotation(token=new_token(), checkpoint=checkpoint.whole_id, at=at, metrics={}, pins=checkpoint.id)
    for catalog in catalogs if changes else ():
        catalog.add(record)
    return at


def unpin(catalogs: Collection[Catalog], checkpoint: Checkpoint) -> bool:
    """Unpins a checkpoint and other archives of the same save. Returns whether any of these stores had a pin."""
    variants = {checkpoint.id: checkpoint}
    for contents in (catalog.scan() for catalog in catalogs):
        pinned = (copy.checkpoint for id_, copy in contents.copies.items() if id_ in contents.pinned)
        variants |= {c.id: c for c in pinned if history.in_history(c) and save_of(c) == save_of(checkpoint)}
    were_pinned = [_unpin(catalogs, variant) for variant in variants.values()]
    return any(were_pinned)


def _unpin(catalogs: Collection[Catalog], checkpoint: Checkpoint) -> bool:
    at = _after(catalogs, checkpoint.id, _changes(catalogs, checkpoint.id))
    was_pinned = any(checkpoint.id in catalog.pinned() for catalog in catalogs)
    record = Annotation(token=new_token(), checkpoint=checkpoint.whole_id, at=at, metrics={}, unpins=checkpoint.id)
    for catalog in catalogs:  # Remove the pins first, since a full store allows that but not the write.
        catalog.unpin(checkpoint.id)
    for catalog in catalogs:
        catalog.add(record)
    return was_pinned


def _changes(catalogs: Collection[Catalog], id_: str) -> list[Annotation]:
    return [found for catalog in catalogs for found in catalog.scan().annotations if id_ in (found.pins, found.unpins)]


def _after(catalogs: Collection[Catalog], id_: str, changes: list[Annotation]) -> float:
    times = [*(catalog.pinned().get(id_, 0) for catalog in catalogs), *(found.at for found in changes)]
    return max(time.time(), max(times) + 0.001)
