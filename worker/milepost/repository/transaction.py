"""Writes an archive atomically: its parts first, and then the manifest that makes it exist."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from milepost.errors import Conflict, Corrupt, MilepostError, Unavailable
from milepost.format import keys
from milepost.format.manifest import Manifest, Part, new_token
from milepost.repository import deletion
from milepost.repository.catalog import Catalog, stored_objects
from milepost.repository.deletion import log_deletion
from milepost.repository.leases import PAUSE_SECONDS, lease
from milepost.stores.base import as_target

_REPLACED = "it was damaged, and has been replaced"


class Transaction:
    """The writing of one archive under a lease. Parts that are still `uncommitted` at its end are removed."""

    def __init__(self, catalog: Catalog, checkpoint: str, longest_renewal_gap: Callable[[], float]) -> None:
        self.catalog, self.checkpoint, self._longest_renewal_gap = catalog, checkpoint, longest_renewal_gap
        self.uncommitted: set[str] = set()

    def new_part(self) -> str:
        key = new_token()
        self.uncommitted.add(key)
        return key

    def hand_over(self) -> None:
        """Leaves the written parts for another process to commit. If none does, they become garbage."""
        self._check_not_given_up()
        self.uncommitted = set()

    def take_over(self, parts: Iterable[Part]) -> None:
        """Becomes responsible for these parts, so that they are removed unless this transaction commits."""
        self.uncommitted |= {part.key for part in parts}

    @as_target()
    def commit(self, manifest: Manifest, replacing: Manifest | None = None) -> Manifest:
        """Commits the archive. Returns the manifest that the store now has, which may be a faster writer's."""
        self._check_is_there(manifest)
        self._check_not_given_up()
        existing = self.write_manifest(manifest, replacing)
        if existing is manifest and self._longest_renewal_gap() > PAUSE_SECONDS:  # We paused during that write.
            try:
                self._check_is_there(manifest)
            except Unavailable as error:
                self.catalog.record_check(manifest, damage=str(error))
                raise
        return existing

    def _check_is_there(self, manifest: Manifest) -> None:
        try:
            stored_objects(store := self.catalog.store, manifest)
        except Corrupt:
            raise Unavailable(f"what was written of {manifest.checkpoint.name} is gone from {store.url}") from None

    def _check_not_given_up(self) -> None:
        """Fails after a long pause, since garbage collection may be about to remove the written data."""
        if (silence := self._longest_renewal_gap()) > PAUSE_SECONDS:
            url = self.catalog.store.url
            raise Unavailable(f"writing to {url} stood still for {silence / 3600:.0f} hours, so it must begin again")

    def write_manifest(self, manifest: Manifest, replacing: Manifest | None) -> Manifest:
        """The last step of `commit`. It overwrites only `replacing` or a manifest that is damaged."""
        store, key = self.catalog.store, keys.manifest(self.checkpoint)
        # A write that reports failure may still have happened, so from here only garbage collection removes the data.
        written, self.uncommitted = self.uncommitted, set()
        if replacing and self._still_holds(replacing):
            store.put(key, manifest.sealed())
            log_deletion(f"the old copy of {manifest.checkpoint.name}", store.url, _REPLACED)
            deletion.discard(store, replacing)
            return manifest
        if store.create(key, manifest.sealed()):
            return manifest
        try:
            winner = self.catalog.manifest(self.checkpoint)
        except Corrupt:
            store.put(key, manifest.sealed())
            log_deletion(f"the old manifest of {manifest.checkpoint.name}", store.url, _REPLACED)
            return manifest
        if winner is None or winner.copy_id != manifest.copy_id:
            self.uncommitted = written
        if winner is None:
            raise Conflict(f"{manifest.checkpoint.name} is being written and deleted by others; try again")
        return winner

    def _still_holds(self, manifest: Manifest) -> bool:
        """Whether the store still has this manifest, undamaged."""
        with suppress(Corrupt):
            return self.catalog.holds(manifest)
        return False


@contextmanager
def begin(catalog: Catalog, checkpoint: str) -> Iterator[Transaction]:
    """Opens a transaction for the checkpoint with this id."""
    with lease(catalog.store, checkpoint, writing=True) as longest_renewal_gap:
        transaction = Transaction(catalog, checkpoint, longest_renewal_gap)
        try:
            yield transaction
        finally:
            if transaction.uncommitted:
                with suppress(MilepostError):
                    deletion.discard_parts(catalog.store, checkpoint, transaction.uncommitted)
                    log_deletion(f"what was just written of {checkpoint}", catalog.store.url, "it was not committed")
