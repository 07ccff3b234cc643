"""The one place where damage to a copy is recorded. Whatever reads an archive's data opens it here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from milepost.archive.read.reader import Archive, DamagedCopy
from milepost.errors import Unavailable
from milepost.format.manifest import Manifest
from milepost.repository.catalog import Catalog

OnDamage = Callable[[str], None] | None


@contextmanager
def opened(catalog: Catalog, manifest: Manifest, on_damage: OnDamage = None) -> Iterator[Archive]:
    """Opens a copy inside `leased_for_reading`."""
    with leased_for_reading(catalog, manifest, on_damage):
        yield Archive(catalog.store, manifest)


@contextmanager
def leased_for_reading(catalog: Catalog, manifest: Manifest, on_damage: OnDamage = None) -> Iterator[None]:
    """Holds a read lease on a copy. If the copy fails a check, it gets a receipt that makes the next sync repair it.

    Only this copy's own damage is recorded, and not that of another archive which the caller reads or writes
    meanwhile. `on_damage` is called with the damaged copy's id.
    """
    with catalog.reading(manifest):
        try:
            yield
        except DamagedCopy as error:
            if error.copy_id == manifest.copy_id:
                if on_damage:
                    on_damage(manifest.copy_id)
                with suppress(Unavailable):
                    catalog.record_check(manifest, damage=str(error))
            raise
