"""Strips a checkpoint: archives its weights without the optimizer state. The plan prunes the whole checkpoint later."""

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
from milepost.format.file_tree import Tree, digest_of
from milepost.format.manifest import Checkpoint, Manifest
from milepost.inventory.scanner import InventoryScanner
from milepost.layouts.optimizer_state import Inseparable
from milepost.layouts.weights import without_optimizer_state
from milepost.planner.actions import Action
from milepost.planner.inventory import Inventory
from milepost.policy.models import Algorithm
from milepost.units import bytes_per_second


class Stripper:
    """Carries out `strip` actions, from the source or from an archive."""

    def __init__(self, scanner: InventoryScanner, transfer: Transfer) -> None:
        self._scanner, self._transfer = scanner, transfer

    def strip(
        self, action: Action, inventory: Inventory, algorithm: Algorithm, replacing: Manifest | None, share: Share
    ) -> tuple[Checkpoint, Manifest | None]:
        """Returns the weights' description, which has their real size, and what `Transfer.archive` returns.

        If the weights cannot be separated, it records that, so that no plan asks again, and raises Inseparable.
        """
        assert action.tier
        catalog = self._scanner.tiers.catalogs[action.tier]
        with self._opened(action, inventory) as original:
            try:
                weights = without_optimizer_state(original)
            except Inseparable as reason:
                original.check_unchanged()
                catalog.add(inseparable_annotation(action.checkpoint, reason))
                raise
            checkpoint = _describe(action.checkpoint, weights)
            return checkpoint, self._transfer.archive(catalog, checkpoint, weights, algorithm, replacing, share)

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


def inseparable_annotation(weights: Checkpoint, reason: Inseparable) -> Annotation:
    """The record that a checkpoint's weights cannot be separated. Every worker gives it the same key."""
    return Annotation(
        token=weights.id, checkpoint=weights.whole_id, at=time.time(), metrics={}, inseparable=str(reason)
    )


def _describe(planned: Checkpoint, weights: SplicedSource) -> Checkpoint:
    """Describes the weights by their own sizes. They keep the save's time and sample, which identify it."""
    tree = Tree(Path(planned.name), weights.entries, [])
    kept = {entry.path for entry in weights.entries}
    return planned.replace(
        original_bytes=tree.size,
        file_count=len(tree.files),
        fingerprints=tree.fingerprints,
        entries=[path for path in planned.entries if path in kept],
        outline=None,
        # No real files have this digest, so files are always compared with this archive byte by byte.
        inode_digest=digest_of([tree.fingerprint, planned.id]),
    )
