"""Copies an archive to another store. It checks every block, and decodes none."""

from milepost.archive import keys
from milepost.archive.attempt import begin
from milepost.archive.catalog import Catalog
from milepost.archive.lanes import Advance, run_lanes
from milepost.archive.manifest import Manifest
from milepost.archive.reader import Archive, Pack
from milepost.codec.block import BLOCK_BYTES

# Threads mostly wait for the network, so their number does not follow the CPUs. Each may hold a pack.
_THREADS = 8


def copy_archive(archive: Archive, target: Catalog, advance: Advance, replacing: Manifest | None = None) -> Manifest:
    manifest, checkpoint = archive.manifest, archive.manifest.checkpoint.id
    with begin(target, checkpoint) as attempt:
        new_keys = {part.key: attempt.new_part() for part in manifest.parts}
        buffers: dict[int, memoryview] = {}

        def copy_pack(lane: int, pack: Pack) -> None:
            if lane not in buffers:
                buffers[lane] = memoryview(bytearray(2 * BLOCK_BYTES))
            with target.store.writing(keys.pack(checkpoint, new_keys[pack.part.key], pack.number)) as append:
                for original_bytes, stored in archive.stored_bytes(pack, buffers[lane]):
                    append(stored)
                    advance(original_bytes)

        run_lanes(_THREADS, archive.packs(), copy_pack)
        for part, index in zip(manifest.parts, archive.stored_indexes, strict=True):
            target.store.put(keys.index(checkpoint, new_keys[part.key]), index)
        parts = [part.model_copy(update={"key": new_keys[part.key]}) for part in manifest.parts]
        return attempt.commit(manifest.model_copy(update={"parts": parts}), replacing)
