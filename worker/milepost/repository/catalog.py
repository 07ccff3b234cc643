"""The catalog: reads and writes a store's marker, manifests, pins, receipts and other small records."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from milepost.errors import Conflict, Corrupt, MilepostError, NotFound, Unavailable, Unsupported
from milepost.format import keys
from milepost.format.annotations import Annotation, pins_in_force
from milepost.format.identities import SourceRecord, UsedStore
from milepost.format.manifest import FORMAT_VERSION, Manifest, Rollback, Token, check_format, new_token, read_manifest
from milepost.format.records import MAX_RECORD_BYTES, R, Record, parse, read_record, too_large, unseal
from milepost.lanes import run_lanes
from milepost.repository.contents import Contents, Copy, ReplicatedRecord, key_of
from milepost.repository.leases import lease, leased
from milepost.repository.nesting import check_not_nested
from milepost.stores.base import Store, StoredObject


class MarkerMissing(Unavailable):
    """The store has archives but no marker."""

    reason = "Unavailable"


class Marker(Record):
    """The file `milepost-store.json`, which makes a directory or prefix a store and says which policy owns it."""

    format: int
    id: str
    owner: str | None = None
    undo: int | None = None
    """For how many seconds a deletion in this store can be undone."""
    handover: Token | None = None
    """Set by `milepost adopt`. Any source may take the store over until a source record names this token."""


class StatusRecord(Record):
    """The body of a pin or a receipt. Their keys carry the meaning, so a damaged body can simply be rewritten."""

    at: float
    detail: str | None = None


class Pin(StatusRecord):
    """Keeps a checkpoint from being pruned."""

    manifest: Manifest | None = None
    """Garbage collection restores this if a deletion that raced with the pin removed it and was then killed."""


class Catalog:
    """The archives and records in one store. It caches what it has read, so repeated scans cost only listings."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._manifests: dict[StoredObject, Manifest | MilepostError | None] = {}
        self._records: dict[str, dict[StoredObject, Any]] = {}  # by directory
        self._pinned_at: dict[StoredObject, float] = {}

    def marker(self) -> Marker | None:
        """The store's marker, or None if there is no store here."""
        what = f"{self.store.url}/{keys.MARKER}"
        try:
            fields = unseal(self.store.get(keys.MARKER), what)
        except NotFound:
            if any(keys.MANIFEST_KEY.fullmatch(found.key) for found in self.store.list(keys.MANIFESTS)):
                raise MarkerMissing(f"{what} is missing; `milepost adopt` writes a new one") from None
            return None
        except Corrupt as error:
            raise Corrupt(f"{error}; `milepost adopt` writes a new one") from None
        check_format(fields.get("format"), what)
        return parse(Marker, fields, what)

    def require(self) -> Marker:
        marker = self.marker()
        if marker is None:
            raise NotFound(f"there is no Milepost store at {self.store.url}")
        return marker

    def initialise(self, owner: str | None = None) -> Marker:
        """The store's marker, which is created if this is a new store."""
        if marker := self.marker():
            return marker
        check_not_nested(self.store)
        self.store.prepare()
        self.store.create(keys.MARKER, Marker(format=FORMAT_VERSION, id=new_token(), owner=owner).sealed())
        return self.require()

    def hand_over(self, owner: str | None) -> Marker:
        """Gives the store to another policy, for `milepost adopt`. A damaged or missing marker is replaced."""
        try:
            marker = self.require()
        except (Corrupt, MarkerMissing):
            marker = Marker(format=FORMAT_VERSION, id=new_token())
        return self.change_marker(marker, owner=owner, handover=new_token())

    def change_marker(self, marker: Marker, **fields: object) -> Marker:
        if (changed := marker.replace(**fields)) != marker:
            self.store.put(keys.MARKER, changed.sealed())
        return changed

    def scan(self) -> Contents:
        """Lists what the store holds. Raises Corrupt if a rollback or an annotation is damaged."""
        contents = self.scan_despite_damage()
        contents.check_records()
        return contents

    def rescan(self) -> Contents:
        """Scans without the cache, since bit rot changes neither a record's size nor its time."""
        self._manifests, self._records = {}, {}
        return self.scan_despite_damage()

    def scan_despite_damage(self) -> Contents:
        listing = [found for found in self.store.list(keys.MANIFESTS) if keys.MANIFEST_KEY.fullmatch(found.key)]
        # A damaged manifest is read again, in case it has been repaired.
        read = self._manifests
        unread = [found for found in listing if not isinstance(read.get(found), Manifest)]
        # A ThreadPoolExecutor would refuse this work in a trainer that is exiting and awaits its last save.
        run_lanes(min(16, len(unread)), unread, lambda _, found: read.update({found: self._load(found)}))
        self._manifests = read = {found: read[found] for found in listing}
        receipts = {found.key: found.modified for found in self.store.list(keys.RECEIPTS)}
        copies, unreadable = {}, {}
        for found, manifest in read.items():
            checkpoint = _id_of(found)
            if isinstance(manifest, Manifest):
                verified_at = receipts.get(keys.receipt(checkpoint, manifest.copy_id, good=True))
                damaged_at = receipts.get(keys.receipt(checkpoint, manifest.copy_id, good=False))
                copies[checkpoint] = Copy(manifest, verified_at, damaged_at is not None, found.modified, damaged_at)
            elif manifest:
                unreadable[checkpoint] = manifest
        being_read = frozenset(leased(self.store, writing=False))
        damage: dict[str, Corrupt] = {}
        rollbacks = self._scan_records(keys.ROLLBACKS, Rollback, damage)
        annotations = self._scan_records(keys.ANNOTATIONS, Annotation, damage)
        sources = self._scan_records(keys.SOURCES, SourceRecord, damage)
        stores = self._scan_records(keys.STORES, UsedStore, damage)
        records = rollbacks, annotations, sources, stores
        return Contents(copies, unreadable, self.pinned(), being_read, bool(receipts), *records, damage)

    def _scan_records(self, directory: str, model: type[R], damage: dict[str, Corrupt]) -> list[R]:
        """Returns a directory's records, and adds damaged ones to `damage`. They never change, so each is read once."""
        listing = [found for found in self.store.list(directory) if keys.RECORD_KEY.fullmatch(found.key)]
        read = self._records.get(directory, {})

        def load(_: int, found: StoredObject) -> None:
            try:
                with suppress(NotFound):
                    read[found] = read_record(model, self.store.get(found.key), f"{self.store.url}/{found.key}")
            except Corrupt as error:
                damage[found.key] = error

        unread = [found for found in listing if found not in read]
        run_lanes(min(16, len(unread)), unread, load)
        self._records[directory] = {found: read[found] for found in listing if found in read}
        return [read[found] for found in listing if found in read]

    def add(self, record: ReplicatedRecord) -> None:
        self.store.create(key_of(record), record.sealed())

    def _load(self, found: StoredObject) -> Manifest | MilepostError | None:
        if found.size > MAX_RECORD_BYTES:
            return too_large(f"{self.store.url}/{found.key}")
        try:
            return self.manifest(_id_of(found))
        except (Corrupt, Unsupported) as error:
            return error

    def manifest(self, checkpoint: str) -> Manifest | None:
        key = keys.manifest(checkpoint)
        try:
            manifest = read_manifest(self.store.get(key), f"{self.store.url}/{key}")
        except NotFound:
            return None
        if manifest.checkpoint.id != checkpoint:
            raise Corrupt(f"{self.store.url}/{key} describes another checkpoint")
        return manifest

    def holds(self, manifest: Manifest) -> bool:
        """Whether this very copy is still the store's archive of its checkpoint."""
        try:
            current = self.manifest(manifest.checkpoint.id)
        except Corrupt:
            self._manifests = {}  # so that the next scan finds it damaged too
            raise
        return current is not None and current.copy_id == manifest.copy_id

    @contextmanager
    def reading(self, manifest: Manifest) -> Iterator[None]:
        """Holds a read lease, which keeps the copy from being deleted while it is read."""
        with lease(self.store, manifest.checkpoint.id, writing=False):
            # A deletion removes the manifest and then looks for leases. A reader does the reverse, so at least one of
            # them notices the other.
            if not self.holds(manifest):
                raise NotFound(f"{manifest.checkpoint.name} has just been deleted from {self.store.url}")
            try:
                yield
            except Corrupt as error:
                # Missing data is no damage if the manifest has gone too: the volume was unmounted, or the copy was
                # pruned while a reader of a read-only store could take no lease.
                if not self.holds(manifest):
                    raise NotFound(f"{manifest.checkpoint.name} left {self.store.url} while it was read") from error
                raise

    def has_pin(self, checkpoint: str) -> bool:
        """Whether the checkpoint has a pin's file here, or an annotation that pins it."""
        annotations = self._scan_records(keys.ANNOTATIONS, Annotation, {})
        return checkpoint in self.pinned() or checkpoint in pins_in_force((), annotations)

    def pinned(self) -> dict[str, float]:
        """When each pin was set, by checkpoint id."""
        listing = [found for found in self.store.list(keys.PINS) if keys.PIN_KEY.fullmatch(found.key)]
        self._pinned_at = times = {found: self._pinned_at.get(found) or self._time_of_pin(found) for found in listing}
        return {_id_of(found): at for found, at in times.items()}

    def _time_of_pin(self, found: StoredObject) -> float:
        try:
            return read_record(StatusRecord, self.store.get(found.key), found.key).at
        except (NotFound, Corrupt):
            return found.modified

    def pin(self, manifest: Manifest, at: float) -> None:
        with self.reading(manifest):
            self.store.put(keys.pin(manifest.checkpoint.id), Pin(at=at, manifest=manifest).sealed())
            if not self.holds(manifest):
                raise Conflict(f"{manifest.checkpoint.name} was deleted while it was being pinned")

    def unpin(self, checkpoint: str) -> None:
        self.store.delete([keys.pin(checkpoint)])

    def record_check(self, manifest: Manifest, damage: str | None) -> None:
        """Writes the receipt of a check: a good one, or a bad one that describes the `damage`."""
        checkpoint, copy, good = manifest.checkpoint.id, manifest.copy_id, damage is None
        if not good:
            if not self.holds(manifest):
                return
            # The good receipt goes first, because a full disk allows a deletion but not the write below.
            self.store.delete([keys.receipt(checkpoint, copy, good=True)])
        self.store.put(keys.receipt(checkpoint, copy, good), StatusRecord(at=time.time(), detail=damage).sealed())
        if good:
            self.store.delete([keys.receipt(checkpoint, copy, good=False)])

    def known_stores(self) -> set[str]:
        """The keys of the policy's other tiers that this store has seen to exist."""
        return {found.key.rpartition("/")[2] for found in self.store.list(keys.KNOWN)}

    def make_known(self, tier_key: str, marker: Marker) -> None:
        self.store.put(keys.known(tier_key), marker.sealed())


def _id_of(found: StoredObject) -> str:
    return found.key.rpartition("/")[2].removesuffix(".json")


def stored_objects(store: Store, manifest: Manifest) -> list[StoredObject]:
    """The copy's packs and indexes, from one listing. Raises Corrupt if any is missing or has the wrong size."""
    expected = {part.key: part.pack_bytes + part.index_bytes for part in manifest.parts}
    objects, sizes = [], Counter[str]()
    for found in store.list(keys.data(manifest.checkpoint.id)):
        if (match := keys.DATA_KEY.fullmatch(found.key)) and match[2] in expected:
            objects.append(found)
            sizes[match[2]] += found.size
    if sizes != expected:
        raise Corrupt(f"{manifest.checkpoint.name} in {store.url} is damaged: some of its data is missing")
    return objects
