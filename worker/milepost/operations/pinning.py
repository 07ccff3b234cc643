"""Pins and unpins. Each change is dated after the last, so that tiers agree on the order even if clocks do not."""

import time
from collections.abc import Collection, Sequence

from milepost.format.annotations import Annotation
from milepost.format.checkpoint import Checkpoint, Form, new_token
from milepost.format.manifest import Manifest
from milepost.planner import history
from milepost.planner.protections import save_of
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Contents


def pin(copies: Sequence[tuple[Catalog, Manifest]]) -> None:
    """Pins these copies of one checkpoint."""
    at = prepare_pin([catalog for catalog, _ in copies], copies[0][1].checkpoint)
    for catalog, manifest in copies:
        catalog.pin(manifest, at)


def prepare_pin(catalogs: Collection[Catalog], checkpoint: Checkpoint) -> float:
    """Records a new pin as an annotation, and returns its time.

    The pin's own file is not enough: a sync that scanned earlier may still remove it, or overwrite it with an old one.
    """
    at = _next_time([catalog.scan() for catalog in catalogs], checkpoint.id)
    record = Annotation(token=new_token(), checkpoint=checkpoint.whole_id, at=at, metrics={}, pins=checkpoint.id)
    for catalog in catalogs:
        catalog.add(record)
    return at


def unpin(catalogs: Collection[Catalog], checkpoint: Checkpoint) -> bool:
    """Unpins a checkpoint and other archives of the same save. Returns whether any of these stores had a pin."""
    stores = [catalog.scan() for catalog in catalogs]
    pinned = (c for store in stores for c in store.checkpoints() if c.id in store.pinned and history.in_history(c))
    variants = {checkpoint.id: checkpoint} | {c.id: c for c in pinned if _key(c) == _key(checkpoint)}
    for id_, variant in variants.items():
        at = _next_time(stores, id_)
        record = Annotation(token=new_token(), checkpoint=variant.whole_id, at=at, metrics={}, unpins=id_)
        for catalog in catalogs:  # Remove the pins first, since a full store allows that but not the write.
            catalog.unpin(id_)
        for catalog in catalogs:
            catalog.add(record)
    return any(id_ in store.pinned for store in stores for id_ in variants)


def _key(checkpoint: Checkpoint) -> tuple[object, ...]:
    """A compact archive's pin also keeps the whole checkpoint, so unpinning either lifts both."""
    return save_of(checkpoint, Form.WHOLE if checkpoint.compact_of else None)


def _next_time(stores: list[Contents], id_: str) -> float:
    changes = [found for store in stores for found in store.annotations if id_ in (found.pins, found.unpins)]
    times = [*(store.pinned.get(id_, 0) for store in stores), *(found.at for found in changes)]
    return max(time.time(), max(times) + 0.001)
