"""The garbage collector. It removes what killed processes left in a store, and deletions whose undo time is over.

Garbage is data that no manifest names, shared packs that nothing names, and stale references, leases, shares, staged
files and receipts. Nothing younger than `GARBAGE_SECONDS` is removed, since its writer may only be paused.
"""

import hashlib
import heapq
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from milepost.errors import Corrupt, NotFound, Unavailable, Unsupported
from milepost.format import keys
from milepost.format.annotations import Annotation
from milepost.format.checkpoint import TOKEN, new_token, reduced_ids
from milepost.format.manifest import Manifest
from milepost.format.records import read_record
from milepost.repository import deletion, references, undo
from milepost.repository.catalog import Catalog, Pin, stored_objects
from milepost.repository.contents import Contents, key_of
from milepost.repository.deletion import log_deletion
from milepost.repository.leases import GARBAGE_SECONDS
from milepost.stores.base import Store, StoredObject
from milepost.stores.directory import TEMPORARY

# How many archives one collection looks beside, apart from those that a killed writer has pointed out.
_SAMPLE, _SAMPLE_IF_METERED = 200, 4
_IS_TOKEN = re.compile(TOKEN).fullmatch


def has_garbage(catalog: Catalog, contents: Contents) -> bool:
    """Whether `collect` has something to do. It only reads."""
    undo_records, now = catalog.undo_records(), time.time()
    has_expired = any(one.until < now for one in undo_records.deleted)
    garbage = _garbage(catalog, contents, undo_records, now, empty=[])
    return has_expired or any(_pinned_and_half_deleted(catalog, contents)) or any(garbage)


def collect(catalog: Catalog, now: float | None = None, scanned: Contents | None = None) -> Contents:
    """Removes the store's garbage, and returns what the store holds.

    `now` overrides the store's clock, and `scanned` is the result of a scan that has just been made.
    """
    store, contents, empty = catalog.store, scanned or catalog.scan(), list[str]()
    has_put_back = put_back_pinned(catalog, contents)
    undo_records = catalog.undo_records()
    # Reading the store's clock takes a write, so it is done only if our own clock suggests that something is due. Only
    # the store's clock decides what is removed.
    has_expired = any(one.until < time.time() for one in undo_records.deleted)
    if now is None and (has_expired or any(_garbage(catalog, contents, undo_records, time.time(), empty))):
        now = _time_in(store, contents)
    for one in (one for one in undo_records.deleted if now and one.until < now):
        # Its record is read again, since it may be from the cache.
        if one in undo.deleted_in(store, one.manifest.checkpoint.id) and deletion.purge(catalog, one.manifest):
            name = one.manifest.checkpoint.name
            log_deletion(f"the data of {name}", store.url, "the time to undo its deletion is over")
    for objects in _garbage(catalog, contents, undo_records, now, empty) if now else ():
        for key in _remove(catalog, [found.key for found in objects]):
            log_deletion(key, store.url, "no archive needs it, and the process that wrote it has long gone")
    # Deleting a key, even one that does not exist, also removes the empty directories above it.
    store.delete([f"{directory}/{new_token()}" for directory in empty])
    return catalog.scan() if has_put_back else contents


def _remove(catalog: Catalog, garbage: list[str]) -> list[str]:
    """Removes one batch of garbage, and returns the keys to log. With references go the packs that only they named."""
    if keys.REFERENCE_KEY.fullmatch(garbage[0]):
        return sorted(references.release(catalog, garbage, references.named_by(catalog.store, garbage)))
    catalog.store.delete(garbage)
    return garbage


def collect_annotations(catalog: Catalog, annotations: Iterable[Annotation], checkpoints: Collection[str]) -> None:
    """Removes old annotations whose checkpoint is not among `checkpoints`, and cannot be undeleted either."""
    store, cutoff = catalog.store, time.time() - GARBAGE_SECONDS

    def is_orphan(annotation: Annotation, ids: Collection[str]) -> bool:
        return annotation.checkpoint not in ids and not any(id_ in ids for id_ in reduced_ids(annotation.checkpoint))

    orphans = [found for found in annotations if found.at < cutoff and is_orphan(found, checkpoints)]
    matches = (keys.DELETED_KEY.fullmatch(found.key) for found in (undo.listing(store) if orphans else ()))
    undeletable = {match[1] for match in matches if match}
    orphans = [found for found in orphans if is_orphan(found, undeletable) and _is_as_stored(store, found)]
    store.delete(map(key_of, orphans))
    for found in orphans:
        log_deletion(key_of(found), store.url, f"the checkpoint {found.checkpoint} that it is about is gone")


def _is_as_stored(store: Store, annotation: Annotation) -> bool:
    """Whether the store itself has this annotation, which may be from the cache."""
    with suppress(NotFound, Corrupt):
        return read_record(Annotation, store.get(key_of(annotation)), key_of(annotation)) == annotation
    return False


def _time_in(store: Store, contents: Contents) -> float:
    """The earlier of our time and the store's. If our clock ran ahead, work under way would look like garbage."""
    key, passed = f"{TEMPORARY}/{new_token()}.staged", [copy.committed_at for copy in contents.copies.values()]
    with suppress(Unavailable):
        store.put(key, b"")  # It is empty so that it fits in a full store.
        passed += [found.modified for found in store.list(TEMPORARY) if found.key == key]
        store.delete([key])
    return min(time.time(), max(passed, default=0))


def put_back_pinned(catalog: Catalog, contents: Contents) -> bool:
    """Undoes the deletions that raced with a pin and were killed. Returns whether there were any."""
    manifests = list(_pinned_and_half_deleted(catalog, contents))
    for manifest in manifests:
        catalog.store.create(keys.manifest(manifest.checkpoint.id), manifest.sealed())
    return bool(manifests)


def _pinned_and_half_deleted(catalog: Catalog, contents: Contents) -> Iterator[Manifest]:
    """The manifests to put back: a deletion that raced with a pin removed them, and was killed."""
    for checkpoint in contents.pinned.keys() - contents.copies.keys() - contents.unreadable.keys():
        if manifest := _kept_by_pin(catalog.store, checkpoint):
            yield manifest


def _kept_by_pin(store: Store, checkpoint: str) -> Manifest | None:
    with suppress(NotFound, Corrupt):
        manifest = read_record(Pin, store.get(keys.pin(checkpoint)), keys.pin(checkpoint)).manifest
        if manifest and manifest.checkpoint.id == checkpoint and stored_objects(store, manifest):
            return manifest
    return None


def _garbage(
    catalog: Catalog, contents: Contents, undo_records: undo.UndoRecords, now: float, empty: list[str]
) -> Iterator[list[StoredObject]]:
    """Yields garbage in batches, each checked just before it is yielded. Empty directories are added to `empty`."""
    store, cutoff = catalog.store, now - GARBAGE_SECONDS
    kept = {part.key for one in undo_records.deleted for part in one.manifest.parts}
    leases = [found for found in store.list(keys.LEASES) if keys.LEASE_KEY.fullmatch(found.key)]
    directories = set(store.children())
    in_shares = list(filter(_IS_TOKEN, store.children(keys.SHARES) if keys.SHARES in directories else ()))
    # A killed writer leaves its lease or its shares behind, which shows where to look.
    suspects = {*in_shares, *(found.key.removeprefix(f"{keys.LEASES}/").partition(".")[0] for found in leases)}
    unnamed = _unnamed_parts(store, contents, suspects, now, empty)
    for checkpoint, part in (found for found in unnamed if found[1] not in kept):
        if not (listing := store.list(directory := f"{keys.data(checkpoint)}/{part}")):
            empty.append(directory)
        objects = [found for found in listing if keys.DATA_KEY.fullmatch(found.key)]
        is_old = objects and max(found.modified for found in objects) < cutoff
        if is_old and _is_abandoned(catalog, checkpoint, part, cutoff):
            yield objects
    if not contents.unreadable:  # Such a manifest may name any shared pack.
        manifests = [*contents.manifests(), *(one.manifest for one in undo_records.deleted)]
        yield from _abandoned_references(catalog, manifests, cutoff) if keys.REFERENCES in directories else ()
        yield from _unnamed_packs(catalog, manifests, suspects, now, empty) if keys.SHARED in directories else ()
        yield from _stale_damage_records(store, manifests, cutoff) if keys.DAMAGED in directories else ()
    for checkpoint in in_shares:
        tasks = [keys.shares(checkpoint, task) for task in store.children(f"{keys.SHARES}/{checkpoint}")]
        empty += [task for task in tasks or [f"{keys.SHARES}/{checkpoint}"] if not store.list(task)]
    patterns = {TEMPORARY: keys.STAGED_KEY} | ({keys.SHARES: keys.SHARE_KEY} if in_shares else {})
    records = [found for name, key in patterns.items() for found in store.list(name) if key.fullmatch(found.key)]
    if any(found.modified < cutoff for found in leases):  # List them again, since one may have been renewed meanwhile.
        records += [found for found in store.list(keys.LEASES) if keys.LEASE_KEY.fullmatch(found.key)]
    records += [*undo_records.damaged, *_orphaned_receipts(catalog, contents, cutoff)]
    if old := [found for found in records if found.modified < cutoff]:
        yield old


def _unnamed_parts(
    store: Store, contents: Contents, suspects: set[str], now: float, empty: list[str]
) -> Iterator[tuple[str, str]]:
    """Yields the (checkpoint, part) of each part that no manifest names.

    Looking beside an archive takes a listing. So that is done for the `suspects`, and for a sample of the others that
    changes every hour. The sample is the same in every process, so a Job finds what the watcher has found.
    """
    suspects = suspects.union(_sample(store, contents.copies, now))
    for checkpoint in filter(_IS_TOKEN, store.children(keys.DATA)):
        if (copy := contents.copies.get(checkpoint)) is None or checkpoint in suspects:
            if not (parts := set(store.children(keys.data(checkpoint)))):
                empty.append(keys.data(checkpoint))
            named = {part.key for part in copy.manifest.parts} if copy else set()
            yield from ((checkpoint, part) for part in sorted(filter(_IS_TOKEN, parts - named)))


def _sample(store: Store, checkpoints: Iterable[str], now: float) -> list[str]:
    hour, size = int(now // 3600), _SAMPLE_IF_METERED if store.is_metered else _SAMPLE
    return heapq.nsmallest(size, checkpoints, key=lambda id_: hashlib.sha256(f"{hour}{id_}".encode()).digest())


def _abandoned_references(catalog: Catalog, manifests: list[Manifest], cutoff: float) -> Iterator[list[StoredObject]]:
    """The references of parts that were never committed, or whose deletion did not finish.

    They are one batch. A full store cannot remove them, and each would then keep the packs of the others.
    """
    named, abandoned = references.keys_of(manifests), []
    for found in references.listing(catalog.store):
        checkpoint, part, _ = found.key.removeprefix(f"{keys.REFERENCES}/").split(".")
        if found.key not in named and found.modified < cutoff and _is_abandoned(catalog, checkpoint, part, cutoff):
            abandoned.append(found)
    yield from filter(None, [abandoned])


def _unnamed_packs(
    catalog: Catalog, manifests: list[Manifest], suspects: set[str], now: float, empty: list[str]
) -> Iterator[list[StoredObject]]:
    """The shared packs of writers that were killed before they had written a reference.

    Where an archive names some of a checkpoint's packs, it looks only for the `suspects` and a sample.
    """
    store, cutoff, runs = catalog.store, now - GARBAGE_SECONDS, [run for one in manifests for run in one.runs]
    in_use = {run.id for run in runs}
    skipped = in_use.difference(suspects, _sample(store, in_use, now))
    for checkpoint in sorted({*filter(_IS_TOKEN, store.children(keys.SHARED))} - skipped):
        directory = keys.shared(checkpoint)
        listed = {found.key: found for found in store.list(directory)}
        if not store.is_metered:  # A bucket has no empty directories.
            parts = [f"{directory}/{part}" for part in store.children(directory)]
            empty += {*(parts or [directory])} - {key.rpartition("/")[0] for key in listed}
        old = [key for key, found in listed.items() if found.modified < cutoff]
        strays = references.not_in((run for run in runs if run.id == checkpoint), old)
        if strays and not _is_in_use(store, checkpoint, cutoff) and (strays := references.unnamed(catalog, strays)):
            yield [listed[key] for key in sorted(strays)]


def _stale_damage_records(store: Store, manifests: list[Manifest], cutoff: float) -> Iterator[list[StoredObject]]:
    """The records of damaged packs that no archive needs any more."""
    old = [found for found in store.list(keys.DAMAGED) if found.modified < cutoff]
    matches = ((keys.DAMAGED_KEY.fullmatch(found.key), found) for found in old)
    records = {keys.shared_pack(m[1], m[2], m[3], int(m[4])): found for m, found in matches if m}
    if unneeded := references.not_in((run for one in manifests for run in one.runs), records):
        yield [records[pack] for pack in sorted(unneeded)]


def _is_in_use(store: Store, checkpoint: str, cutoff: float) -> bool:
    """Whether a share or a lease of this checkpoint is more recent than `cutoff`."""
    signs = [*store.list(f"{keys.SHARES}/{checkpoint}"), *store.list(keys.LEASES)]
    return any(checkpoint in found.key and found.modified >= cutoff for found in signs)


def _is_abandoned(catalog: Catalog, checkpoint: str, part: str, cutoff: float) -> bool:
    """Whether no writer is at work on this part, and no manifest, pin or undo record names it."""
    # Look in the order in which a write proceeds (shares, lease, manifest), so that a writer which moves on meanwhile
    # is seen at a later stage.
    if _is_in_use(store := catalog.store, checkpoint, cutoff):
        return False
    try:
        manifests = [catalog.manifest(checkpoint) or _kept_by_pin(store, checkpoint)]
        # A deletion or an undo may be under way. Each writes the new record before it removes the old one, so reading
        # the manifest, the undo records and the manifest again finds at least one.
        manifests += [*(one.manifest for one in undo.deleted_in(store, checkpoint)), catalog.manifest(checkpoint)]
    except (Corrupt, Unsupported):
        return False
    return all(part != named.key for manifest in manifests if manifest for named in manifest.parts)


def _orphaned_receipts(catalog: Catalog, contents: Contents, cutoff: float) -> Iterator[StoredObject]:
    """Old receipts of copies that are gone. An empty store keeps them: they tell resume that the run is not new."""
    in_doubt = contents.unreadable.keys() | (contents.pinned.keys() - contents.copies.keys())
    matches = (keys.RECEIPT_KEY.fullmatch(found.key) for found in contents.stray_receipts if found.modified < cutoff)
    strays = {match[0]: match for match in matches if match and match[1] not in in_doubt}
    # The scan may be old or from the cache, so both the receipt and the manifest are looked at again.
    for found in catalog.store.list(keys.RECEIPTS) if strays and contents.copies else ():
        if match := strays.get(found.key):
            with suppress(Corrupt, Unsupported):
                if not (manifest := catalog.manifest(match[1])) or manifest.copy_id != match[2]:
                    yield found
