"""The plan as `milepost plan` shows it: without the `compact` and `strip` actions that sync would refuse."""

from contextlib import suppress
from dataclasses import replace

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
from milepost.sync.stripping import inseparable_annotation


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
