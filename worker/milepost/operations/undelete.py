"""Finds the archives that `milepost undelete` can bring back, in stores with `undo`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from milepost.errors import NotFound
from milepost.format.checkpoint import Checkpoint
from milepost.inventory.selection import Selector
from milepost.planner import history
from milepost.planner.run_files import Versions
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Contents
from milepost.repository.undo import Deleted


class Undeletable(NamedTuple):
    """A deleted archive that can be brought back, and the store that has it."""

    tier: str | None
    catalog: Catalog
    deleted: Deleted

    @property
    def checkpoint(self) -> Checkpoint:
        return self.deleted.manifest.checkpoint


def undeletable(catalog: Catalog, contents: Contents) -> list[Deleted]:
    """The last deleted copy of each checkpoint that the store no longer has, in the order of `list`."""
    by_id = {deleted.manifest.checkpoint.id: deleted for deleted in catalog.undo_records().deleted}
    gone = (deleted.manifest.checkpoint for id_, deleted in by_id.items() if id_ not in contents.copies)
    return [by_id[checkpoint.id] for checkpoint in history.oldest_first(gone)]


def find_deleted(stores: Mapping[str | None, Catalog], selector: Selector | None, where: str) -> list[Undeletable]:
    """The picked checkpoint and the archives that belong with it. Without a selector, all that can be undeleted."""
    contents = {tier: catalog.scan() for tier, catalog in stores.items()}
    found = [Undeletable(t, stores[t], one) for t, held in contents.items() for one in undeletable(stores[t], held)]
    if not found:
        raise NotFound(f"{where} has nothing to bring back; a deletion can be undone only for its tier's `undo` time")
    if selector is None:
        return found
    deleted = {one.checkpoint.id: one.checkpoint for one in found}
    annotations = [annotation for store in contents.values() for annotation in store.annotations]
    picked = selector.pick(deleted.values(), (), {}, f"what was deleted from {where}", annotations)
    held = (checkpoint for store in contents.values() for checkpoint in store.checkpoints())
    ids = {picked.id, *_going_with(picked, [*deleted.values(), *held])}
    return sorted((one for one in found if one.checkpoint.id in ids), key=lambda one: one.checkpoint.id != picked.id)


def _going_with(checkpoint: Checkpoint, others: list[Checkpoint]) -> Iterable[str]:
    """The ids of the archives of a checkpoint's remaining entries, and of the shared files saved with it."""
    versions = Versions({c.id: c for c in others if c.run_file}.values(), [], None, {})
    shared = versions.going_with([checkpoint] if checkpoint.resumable else [])
    return [*shared, *(c.id for c in others if c.rest_of == checkpoint.id)]
