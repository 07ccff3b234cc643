"""The plan as `milepost plan` shows it: with what pruning frees, and without the actions that sync would refuse."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from milepost.archive.read.reader import Archive
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.range_readers import ArchiveRangeReader, DiskRangeReader, RangeReader
from milepost.codec.cpu import CpuBackend
from milepost.errors import MilepostError
from milepost.inventory.scanner import InventoryScanner
from milepost.layouts.compact import roundings_in
from milepost.layouts.optimizer_state import Inseparable
from milepost.layouts.weights import NamedExtents, check_names
from milepost.planner.actions import Action, Plan
from milepost.planner.inventory import Inventory
from milepost.planner.plan import make_plan
from milepost.sync.lesser_forms import inseparable_annotation
from milepost.units import format_bytes


class Freed(NamedTuple):
    """The bytes that one prune frees, after those before it in the plan."""

    size: int
    has_deltas: bool
    may_be_borrowed: bool
    """Whether the plan first writes to that tier. The new archives may need some of those bytes."""

    def describe(self) -> str:
        return f", which frees {'at most ' * self.may_be_borrowed}{format_bytes(self.size)}" * self.has_deltas


def freed_by_pruning(inventory: Inventory, actions: Sequence[Action]) -> dict[tuple[str | None, ...], Freed]:
    """What each prune frees, by the action's key."""
    freed: dict[tuple[str | None, ...], Freed] = {}
    for name, tier in inventory.tiers.items():
        held, here = tier.whole.contents, [action for action in actions if action.tier == name]
        prunes = [action for action in here if action.deletes and action.checkpoint.id in held.copies]
        sizes = held.space.freed_in_turn([action.checkpoint.id for action in prunes])
        is_written_to = any(not action.deletes and action.kind != "verify" for action in here)
        for action in prunes:
            id_ = action.checkpoint.id
            freed[action.key] = Freed(sizes[id_], held.copies[id_].manifest.has_deltas, is_written_to)
    return freed


def preview(scanner: InventoryScanner, inventory: Inventory, now: float) -> Plan:
    """Plans, and drops the archives that cannot be made. It reads only tensor names, and writes nothing."""
    plan, tiers = make_plan(scanner.spec, inventory, now), dict(inventory.tiers)
    reductions = [action for action in plan.actions if action.original]
    for action in reductions:
        try:
            with suppress(MilepostError):  # That is for sync to report.
                original, precision = _original(scanner, inventory, action), action.checkpoint.precision
                roundings_in(NamedExtents(original), precision) if precision else check_names(original)
        except Inseparable as reason:
            tier = tiers[name := str(action.tier)]
            annotations = [*tier.contents.annotations, inseparable_annotation(action.checkpoint, reason)]
            tiers[name] = replace(tier, contents=replace(tier.contents, annotations=annotations))
    return make_plan(scanner.spec, replace(inventory, tiers=tiers), now) if reductions else plan


def _original(scanner: InventoryScanner, inventory: Inventory, action: Action) -> RangeReader:
    tier, id_ = action.reads
    if tier is None:
        return DiskRangeReader(FileSource(inventory.source.raw(id_).tree))
    manifest = inventory.tiers[tier].contents.copies[id_].manifest
    return ArchiveRangeReader(Archive(scanner.tiers.catalogs[tier].store, manifest), CpuBackend(1))
