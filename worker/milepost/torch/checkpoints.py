"""Commits the parts that a trainer has written as a checkpoint in its store."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from milepost.archive.write.memory_writer import Written
from milepost.errors import Conflict, MilepostError
from milepost.format.checkpoint import Checkpoint, Outline
from milepost.format.file_tree import Entry, Tree, digest_of
from milepost.format.manifest import new_manifest
from milepost.layouts import NUMBERED
from milepost.layouts.base import SaveInfo
from milepost.layouts.dcp import Dcp
from milepost.layouts.names import find_step
from milepost.planner.placement import place_alone
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Contents
from milepost.repository.transaction import Transaction
from milepost.stores import open_store, parse_location
from milepost.tensorfiles.dcp import METADATA

_PLAINLY_NUMBERED = re.compile(r"((model|state|weights)[-_.])?\d+")


@dataclass(frozen=True)
class Saved:
    """A checkpoint that is now durable in its store."""

    id: str
    name: str
    step: int | None
    original_bytes: int
    stored_bytes: int


class _SharedCatalog(Catalog):
    """A catalog that all threads share and that outlives each save, so that each manifest is read only once."""

    def __init__(self, store: str) -> None:
        super().__init__(open_store(parse_location(store)))
        self.store.waits_out_silence = True  # A save that fails may end the training.
        self._scanning = threading.Lock()

    def scan(self) -> Contents:
        with self._scanning:
            return super().scan()


@lru_cache(8)
def _catalog(store: str, process: int) -> Catalog:
    return _SharedCatalog(store)


def catalog_of(store: str) -> Catalog:
    return _catalog(store, os.getpid())


def directory_entry(mtime_ns: int) -> Entry:
    return Entry("", "directory", 0o755, mtime_ns)


def step_of(name: str, is_directory: bool) -> int | None:
    """The step in a name. Not every number is one: taking model_fp16.pt for step 16 would abandon all later steps."""
    stem = name if is_directory else Path(name).stem
    match = find_step(stem, guessing=not _PLAINLY_NUMBERED.fullmatch(stem))
    return int(match[1]) if match else None


def commit(
    transaction: Transaction,
    name: str,
    files: Sequence[Written],
    device: str,
    scores: SaveInfo | None = None,
    step: int | None = None,
) -> Saved:
    """Writes the manifest for these files. They must all have the same mtime, which is the time of the save."""
    ordered = sorted(files, key=lambda file: file.entry.path)
    mtime_ns, is_directory = files[0].entry.mtime_ns, bool(files[0].entry.path)
    tree = Tree(Path(name), [directory_entry(mtime_ns)] * is_directory + [file.entry for file in ordered], [])
    step, saved_at = step_of(name, is_directory) if step is None else step, mtime_ns / 1e9
    # DCP's metadata has a random id, so it would make every save of the same tensors look new.
    contents = digest_of([file.digest for file in ordered if file.entry.path != METADATA])
    checkpoint = Checkpoint(
        id=transaction.checkpoint,
        name=name,
        step=step,
        saved_at=saved_at,
        changed_at=saved_at,
        seen_until=saved_at,
        original_bytes=tree.size,
        file_count=len(files),
        fingerprints=tree.fingerprints,
        # No files on a disk have this digest, so a raw checkpoint is always compared with the archive by its bytes.
        inode_digest=digest_of([tree.fingerprint, transaction.checkpoint]),
        sample=contents[:16],
        metrics=scores.metrics if scores else {},
        non_finite_metrics=list(scores.non_finite_metrics) if scores else [],
        best=scores.best if scores else None,
        also_best=list(scores.also_best) if scores else [],
        layout=None if step is None else Dcp.name if is_directory else NUMBERED.name,
    )
    stored = transaction.catalog.scan()
    archived = [copy.checkpoint for copy in stored.copies.values()]
    if scores and scores.has_optimizer is not None:
        full = next((c for c in archived if c.outline and c.outline.has_optimizer), None)
        lacks = f"it has no optimizer state, which {full.name} has" if full and not scores.has_optimizer else None
        checkpoint = checkpoint.replace(outline=Outline(has_optimizer=scores.has_optimizer), lacks=lacks)
    checkpoint = place_alone(checkpoint, archived, stored.rollbacks, tree.file_times)
    ours = new_manifest(checkpoint, [file.part for file in files], device)
    if transaction.commit(ours).copy_id != ours.copy_id:
        raise Conflict(f"{transaction.catalog.store.url} already has a checkpoint {checkpoint.id}; save {name} again")
    with suppress(MilepostError):  # The save is durable, and without the cache a scan is only slower.
        transaction.catalog.cache.update()
    return Saved(checkpoint.id, name, step, tree.size, ours.stored_bytes)
