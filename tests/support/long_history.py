"""Gives a store a long history quickly, by copying the manifest of its one real archive."""

import hashlib

from milepost.format import keys
from milepost.format.checkpoint import ObservedSave
from milepost.lanes import run_lanes
from milepost.repository.catalog import StatusRecord

SECONDS_APART, OBSERVED = 1800, 33


def add_history(catalog, count):
    """Adds `count` checkpoints of the steps from 1 on, saved before the real one.

    Each has a receipt, a directory of data that cannot be restored, and as many `observed` saves as real ones have.
    """
    [original] = (copy.manifest for copy in catalog.scan().copies.values() if not copy.checkpoint.run_file)
    real, store = original.checkpoint, catalog.store

    def digest(*facts, length=16):
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:length]

    def save(step):
        at = real.saved_at - SECONDS_APART * (count + 1 - step)
        return ObservedSave(step, at, digest(step), 1, [digest(step, file, length=8) for file in range(4)])

    saves = [save(step) for step in range(1, count + 1)]

    def add(_, save):
        step, at, id_ = save.step, save.saved_at, digest("id", save.step)
        checkpoint = real.replace(
            id=id_,
            name=real.name.replace(str(real.step), str(step)),
            step=step,
            **dict.fromkeys(("saved_at", "changed_at", "seen_until", "began_at", "ended_at"), at),
            follows=at - SECONDS_APART,
            sample=save.sample,
            file_samples=save.file_samples,
            fingerprints=[digest(step, one, length=len(one)) for one in real.fingerprints],
            inode_digest=digest("inodes", step, length=len(real.inode_digest)),
            observed=saves[max(step - OBSERVED, 0) : step],
        )
        part = original.parts[0].replace(key=digest("part", step), index_sha256=digest("index", step, length=64))
        manifest = original.replace(checkpoint=checkpoint, parts=[part], archived_at=at)
        store.put(keys.index(id_, part.key), b"")
        store.put(keys.manifest(id_), manifest.sealed())
        store.put(keys.receipt(id_, manifest.copy_id, good=True), StatusRecord(at=at).sealed())

    run_lanes(4, saves, add)
