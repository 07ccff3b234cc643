"""Repairs a shared pack in its place, and with it every archive that needs the pack."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from isal.isal_zlib import crc32

from milepost.archive.damage import is_sound, sound_bytes
from milepost.archive.read.reader import Archive
from milepost.codec.base import Stored
from milepost.errors import Corrupt, NotFound, Unavailable
from milepost.format import keys
from milepost.format.deltas import SharedPack
from milepost.format.manifest import Manifest
from milepost.repository.catalog import Catalog
from milepost.stores.base import Store

Donor = tuple[Store, Manifest]
"""An archive that may have a pack's bytes."""


def repair_pack(catalog: Catalog, key: str, users: list[Manifest], twins: list[Donor], recent: list[Donor]) -> bool:
    """Gives the pack with this key its bytes back, and removes the record of its damage. Returns whether it could.

    `users` need the pack. `twins` may have a copy of it, and `recent` some of its blocks.
    """
    store = catalog.store
    packs = (archive.shared_packs.get(key) for archive in _opened((store, user) for user in users))
    if (pack := next(filter(None, packs), None)) is None:
        return False
    if not is_sound(store, key, pack):
        data = _from_a_twin(pack, twins) or _from_blocks(store, key, pack, users, recent)
        if data is None:
            return False
        store.put(key, data)
        if not is_sound(store, key, pack):
            raise Unavailable(f"{store.url}/{key} has been written again, and does not read back")
    store.delete([keys.damaged(key)])
    return True


def _from_a_twin(pack: SharedPack, twins: list[Donor]) -> bytes | None:
    runs = ((store, run) for store, manifest in twins for run in manifest.runs)
    having = ((store, run) for store, run in runs if run.origin == pack.origin and pack.number in run.numbers)
    for store, key in dict.fromkeys((s, keys.shared_pack(r.id, r.part, r.origin, pack.number)) for s, r in having):
        with suppress(Unavailable):
            if data := sound_bytes(store, key, pack):
                return data
    return None


def _from_blocks(store: Store, key: str, pack: SharedPack, users: list[Manifest], donors: list[Donor]) -> bytes | None:
    """Replaces the pack's damaged blocks with equal ones of other archives.

    An archive that has been written again from the source has other packs, but the same bytes mostly give the same
    blocks. The pack's checksum shows whether that has made it whole.
    """
    data = bytearray(pack.size)
    with suppress(NotFound, Corrupt):
        left = store.get(key)[: pack.size]
        data[: len(left)] = left
    blocks = {(at, stored) for a in _opened((store, u) for u in users) for k, at, stored in _blocks(a) if k == key}
    bad = [(at, stored) for at, stored in blocks if crc32(data[at : at + stored.stored_length]) != stored.stored_crc]
    for archive in _opened(donors):
        if not bad:
            break
        places = {stored: (other, at) for other, at, stored in _blocks(archive)}
        for at, stored in [block for block in bad if block[1] in places]:
            other, position = places[stored]
            piece = memoryview(data)[at : at + stored.stored_length]
            with suppress(NotFound, Corrupt), archive.store.reading(other, position, len(piece)) as fill:
                fill(piece)
            if crc32(piece) == stored.stored_crc:
                bad.remove((at, stored))
    return bytes(data) if crc32(data) == pack.crc else None


def _opened(copies: Iterable[Donor]) -> Iterator[Archive]:
    """Opens each copy that can be opened. It takes no lease, since all that is read is checked."""
    for store, manifest in copies:
        with suppress(Corrupt):
            yield Archive(store, manifest)


def _blocks(archive: Archive) -> Iterator[tuple[str, int, Stored]]:
    """The key of the pack, the position and the description of each stored block that the archive needs."""
    for pack in archive.packs():
        yield from ((archive.key_of(pack), b.position, b.stored) for b in pack.blocks() if b.stored_length)
    keys_of = {pack: key for key, pack in archive.shared_packs.items()}
    bases = {link.base for index in archive.indexes if index.deltas for link in index.deltas.links.values()}
    for block in {block for base in bases for block in base.chain()}:
        yield keys_of[block.pack], block.position, block.stored
