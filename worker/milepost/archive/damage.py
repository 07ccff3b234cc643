"""The one place where damage to a copy is recorded. Whatever reads an archive's data opens it here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from isal.isal_zlib import crc32

from milepost.archive.read.reader import Archive, DamagedCopy
from milepost.errors import Corrupt, NotFound, Unavailable
from milepost.format import keys
from milepost.format.deltas import SharedPack
from milepost.format.manifest import Manifest
from milepost.repository.catalog import Catalog, shared_objects
from milepost.stores.base import Store

OnDamage = Callable[[str], None] | None
_MOST_NAMED = 8


@contextmanager
def opened(catalog: Catalog, manifest: Manifest, on_damage: OnDamage = None) -> Iterator[Archive]:
    """Opens a copy inside `leased_for_reading`."""
    with leased_for_reading(catalog, manifest, on_damage):
        yield Archive(catalog.store, manifest)


@contextmanager
def leased_for_reading(catalog: Catalog, manifest: Manifest, on_damage: OnDamage = None) -> Iterator[None]:
    """Holds a read lease on a copy. If the copy fails a check, it gets a receipt that makes the next sync repair it.

    Only this copy's own damage is recorded, and not that of another archive which the caller reads or writes
    meanwhile. If a shared pack is at fault, all archives that need it count as damaged. `on_damage` is called with the
    id of each damaged copy.
    """
    with catalog.reading(manifest):
        try:
            yield
        except DamagedCopy as error:
            if error.copy_id == manifest.copy_id:
                others = _record(catalog, manifest, error)
                if on_damage:
                    for damaged in (manifest, *others):
                        on_damage(damaged.copy_id)
                if others:
                    error.args = (f"{error}; {_names(others)} the same pack",)
            raise


def _record(catalog: Catalog, manifest: Manifest, error: DamagedCopy) -> list[Manifest]:
    """Records the damage, and returns the other archives that it affects."""
    with suppress(Unavailable):
        packs = {key for key, pack in error.suspects.items() if not is_sound(catalog.store, key, pack)}
        if packs and not any(key in error.problem for key in packs):
            error.args = (f"{error.problem}, in {min(packs)}",)
        if packs:  # Packs are often lost together, and a listing finds them all.
            packs |= keys.shared_packs(manifest.runs) - shared_objects(catalog.store, manifest.runs).keys()
        # Missing packs are no damage if the manifest has gone too.
        if packs and catalog.holds(manifest):
            affected = catalog.record_damaged_packs(packs, str(error), finder=manifest)
            return [other for other in affected if other.copy_id != manifest.copy_id]
    with suppress(Unavailable):
        catalog.record_check(manifest, damage=str(error))
    return []


def _names(others: list[Manifest]) -> str:
    names = [other.checkpoint.label for other in sorted(others, key=lambda other: other.checkpoint.saved_at)]
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more + (" need" if len(names) > 1 else " needs")


def recheck_damaged_packs(catalog: Catalog, archive: Archive) -> None:
    """Raises DamagedCopy if a pack that the archive needs is on record as damaged, and still is.

    Decoding would not tell, since the damage may be in a block that only other archives use.
    """
    for key in sorted(catalog.damaged_packs().keys() & archive.shared_packs.keys()) if archive.shared_packs else ():
        if not is_sound(catalog.store, key, archive.shared_packs[key]):
            with archive.labelling_errors(suspects=[key]):
                raise Corrupt(f"{key} is missing or fails its checksum")
        with suppress(Unavailable):
            catalog.store.delete([keys.damaged(key)])


def is_sound(store: Store, key: str, pack: SharedPack) -> bool:
    return sound_bytes(store, key, pack) is not None


def sound_bytes(store: Store, key: str, pack: SharedPack) -> bytes | None:
    """The bytes of a shared pack, unless it is damaged or missing."""
    with suppress(NotFound, Corrupt):
        data = store.get(key)
        return data if (len(data), crc32(data)) == (pack.size, pack.crc) else None
    return None
