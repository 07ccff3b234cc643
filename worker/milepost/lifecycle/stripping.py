"""Writes a checkpoint's weights as an archive of their own. The whole one is left for the plan to prune."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from milepost.archive.annotations import Annotation
from milepost.archive.attempt import Attempt, begin
from milepost.archive.manifest import Checkpoint, Manifest, Part, new_manifest
from milepost.archive.originals import InArchive, OnDisk, Original
from milepost.archive.reader import Archive
from milepost.archive.shares import WHOLE, Share, Task
from milepost.archive.source import FileSource
from milepost.archive.splicing import Spliced
from milepost.archive.tree import Tree, digest_of
from milepost.archive.writer import write_part
from milepost.codec.base import Backend
from milepost.codec.cpu import CpuBackend
from milepost.errors import MilepostError
from milepost.layouts.optimizer_state import Inseparable
from milepost.layouts.weights import check_names, weights_of
from milepost.lifecycle.engine import Engine
from milepost.lifecycle.survey import Survey
from milepost.planner.actions import Action
from milepost.planner.inventory import Inventory
from milepost.units import bytes_per_second


class Stripper:
    def __init__(self, survey: Survey, engine: Engine, share: Share) -> None:
        self._survey, self._engine, self._share = survey, engine, share

    def strip(self, action: Action, inventory: Inventory, replacing: Manifest | None) -> Manifest | None:
        """None while a share is missing. Raises Inseparable once that is on record, so that no plan asks again."""
        assert action.tier
        catalog, backend, share = self._survey.tiers.catalogs[action.tier], self._engine.backend, self._share
        algorithm = self._survey.spec.compression.algorithm
        # They outlive the whole checkpoint, and so must not depend on a GPU's library.
        coding = backend.coding("auto" if algorithm == "ans" else algorithm)
        with self._opened(action, inventory) as original:
            try:
                weights = weights_of(original)
            except Inseparable as reason:
                original.check_unchanged()
                catalog.add(_verdict(action.checkpoint, reason))
                raise
            checkpoint = _describe(action.checkpoint, weights)

            def write(attempt: Attempt) -> list[Part]:
                with self._engine.progress(
                    f"strip {checkpoint.name}", checkpoint.original_bytes // share.of
                ) as advance:
                    part = write_part(attempt, weights, backend, coding, advance, share)
                original.check_unchanged()
                return [part]

            if share == WHOLE:
                with begin(catalog, checkpoint.id) as attempt:
                    return attempt.commit(new_manifest(checkpoint, write(attempt), backend.device), replacing)
            task = Task(catalog, checkpoint, share.of, "strip", replacing and replacing.copy_id, original.version)
            task.deliver(share.number, backend, write)
        return task.commit(replacing)

    @contextmanager
    def _opened(self, action: Action, inventory: Inventory) -> Iterator[Original]:
        tier, id_ = action.reads
        if tier is None:
            rate = bytes_per_second(self._survey.require_source().spec.max_bandwidth)
            yield OnDisk(FileSource(inventory.source.raw(id_).tree, rate))
            return
        manifest = inventory.tiers[tier].contents.copies[id_].manifest
        with self._engine.opened(self._survey.tiers.catalogs[tier], manifest) as archive:
            yield InArchive(archive, self._second_gpu_backend if manifest.needs_gpu else self._second_backend)

    @cached_property
    def _second_backend(self) -> Backend:
        """On CPUs, since another set of pinned buffers would double a GPU worker's memory."""
        return CpuBackend(self._engine.threads)

    @cached_property
    def _second_gpu_backend(self) -> Backend:
        return Engine(self._engine.backend.device, threads=1).backend


def foreseen(survey: Survey, inventory: Inventory, strips: list[Action]) -> Inventory:
    """As it will be once sync has found which of these cannot be stripped, as far as the tensors' names show that."""
    tiers = dict(inventory.tiers)
    for action in strips:
        (origin, id_), name = action.reads, str(action.tier)
        try:
            with suppress(MilepostError):  # That is for sync to report.
                if origin is None:
                    original: Original = OnDisk(FileSource(inventory.source.raw(id_).tree))
                else:
                    manifest = inventory.tiers[origin].contents.copies[id_].manifest
                    original = InArchive(Archive(survey.tiers.catalogs[origin].store, manifest), CpuBackend(1))
                check_names(original)
        except Inseparable as reason:
            annotations = [*tiers[name].contents.annotations, _verdict(action.checkpoint, reason)]
            tiers[name] = replace(tiers[name], contents=replace(tiers[name].contents, annotations=annotations))
    return replace(inventory, tiers=tiers)


def _verdict(weights: Checkpoint, reason: Inseparable) -> Annotation:
    return Annotation(
        token=weights.id, checkpoint=weights.whole_id, at=time.time(), metrics={}, inseparable=str(reason)
    )


def _describe(planned: Checkpoint, weights: Spliced) -> Checkpoint:
    """Its time and its sample stay the save's, by which the timelines know it."""
    tree = Tree(Path(planned.name), weights.entries, [])
    facts = {"original_bytes": tree.size, "file_count": len(tree.files), "fingerprints": tree.fingerprints}
    # No files have this witness, so any are compared by their bytes.
    return planned.model_copy(update=facts | {"witness": digest_of([tree.fingerprint, planned.id])})
