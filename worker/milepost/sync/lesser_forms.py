"""Archives a checkpoint in a lesser form: compact, or as its weights alone. The plan prunes the original later."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from milepost.archive.damage import opened
from milepost.archive.shares import Share
from milepost.archive.transfer import Transfer
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.range_readers import ArchiveRangeReader, DiskRangeReader, RangeReader
from milepost.archive.write.splicing import SplicedSource
from milepost.codec.base import Backend
from milepost.codec.cpu import CpuBackend
from milepost.format.annotations import Annotation
from milepost.format.checkpoint import Checkpoint
from milepost.format.file_tree import Tree, digest_of
from milepost.format.manifest import Manifest
from milepost.inventory.scanner import InventoryScanner
from milepost.layouts.compact import following_zips, with_rounded_state
from milepost.layouts.optimizer_state import Inseparable
from milepost.layouts.weights import without_optimizer_state
from milepost.planner.actions import Action
from milepost.planner.inventory import Inventory
from milepost.policy.models import Algorithm
from milepost.units import bytes_per_second


class Reducer:
    """Carries out `compact` and `strip` actions, from the source or from an archive."""

    def __init__(self, scanner: InventoryScanner, transfer: Transfer) -> None:
        self._scanner, self._transfer = scanner, transfer

    def reduce(
        self, action: Action, inventory: Inventory, algorithm: Algorithm, replacing: Manifest | None, share: Share
    ) -> tuple[Checkpoint, Manifest | None]:
        """Returns the new archive's description, which has its real size, and what `Transfer.archive` returns.

        If it cannot be made, it records that, so that no plan asks again, and raises Inseparable.
        """
        assert action.tier
        catalog = self._scanner.tiers.catalogs[action.tier]
        with self._opened(action, inventory) as original:
            try:
                checkpoint, source = reduced(action.checkpoint, original)
                with following_zips():
                    manifest = self._transfer.archive(
                        catalog, checkpoint, source, algorithm, replacing, share, self._scanner.spec.compression.deltas
                    )
            except Inseparable as reason:
                original.check_unchanged()
                catalog.add(inseparable_annotation(action.checkpoint, reason))
                raise
            return checkpoint, manifest

    @contextmanager
    def _opened(self, action: Action, inventory: Inventory) -> Iterator[RangeReader]:
        tier, id_ = action.reads
        if tier is None:
            rate = bytes_per_second(self._scanner.require_source().spec.max_bandwidth)
            yield DiskRangeReader(FileSource(inventory.source.raw(id_).tree, rate))
            return
        manifest = inventory.tiers[tier].contents.copies[id_].manifest
        with opened(self._scanner.tiers.catalogs[tier], manifest, self._transfer.damaged_copies.add) as archive:
            yield ArchiveRangeReader(archive, self._gpu_decoder if manifest.needs_gpu else self._cpu_decoder)

    @cached_property
    def _cpu_decoder(self) -> Backend:
        """A second back end to decode with, on the CPU, since another on the GPU would double the pinned memory."""
        return CpuBackend(self._transfer.threads)

    @cached_property
    def _gpu_decoder(self) -> Backend:
        return Transfer(self._transfer.backend.device, threads=1).backend


def inseparable_annotation(planned: Checkpoint, reason: Inseparable) -> Annotation:
    """The record that a compact or weights-only archive cannot be made. Every worker gives it the same key."""
    record = Annotation(token=planned.id, checkpoint=planned.whole_id, at=time.time(), metrics={})
    return record.replace(inseparable=str(reason)) if planned.weights_of else record.replace(unroundable=str(reason))


def reduced(planned: Checkpoint, original: RangeReader) -> tuple[Checkpoint, SplicedSource]:
    """The description and the files of a planned archive. It keeps the save's time and sample, which identify it."""
    if planned.precision:
        planned, source = with_rounded_state(original, planned)
    else:
        planned, source = planned.replace(outline=None), without_optimizer_state(original)
    tree, kept = Tree(Path(planned.name), source.entries, []), {entry.path for entry in source.entries}
    described = planned.replace(
        original_bytes=tree.size,
        file_count=len(tree.files),
        fingerprints=tree.fingerprints,
        entries=[path for path in planned.entries if path in kept],
        # No real files have this digest, so files are always compared with this archive byte by byte.
        inode_digest=digest_of([tree.fingerprint, planned.id]),
    )
    return described, source
