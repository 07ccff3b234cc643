"""Applies `source.keep` to one node's volume."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from milepost.archive.transfer import Transfer
from milepost.errors import SourceChanged
from milepost.inventory.node_volume import NodeSave
from milepost.nodelocal.gang_start import JobNode
from milepost.planner.actions import Action
from milepost.planner.backlog import backlog_of
from milepost.planner.inventory import Inventory, Raw
from milepost.planner.plan import make_plan
from milepost.policy.models import PolicySpec
from milepost.sync.deleter import CopyNotConfirmed, Deleter


def prune(node: JobNode, transfer: Transfer, saves: Collection[NodeSave]) -> Iterator[Action]:
    """Yields each deletion once it is done."""
    scanner = node.scanner
    keep, committed = scanner.spec.raw_keep, [found for save in saves if (found := save.as_committed())]
    if keep and sum(save.is_recorded for save in saves) > (keep.last or 1):
        inventory = _with_outlived(scanner.spec, scanner.scan(), committed)
        deleter = Deleter(scanner, transfer, inventory, lambda catalog, copy: transfer.verify(catalog, copy.manifest))
        for action in make_plan(scanner.spec, inventory, time.time()).ready(["tier"]):
            with suppress(CopyNotConfirmed, SourceChanged):
                if action.kind == "deleteRaw" and deleter.delete(action):
                    yield action


def _with_outlived(spec: PolicySpec, inventory: Inventory, committed: list[Raw]) -> Inventory:
    """Adds the pieces whose archives have been pruned since, which would otherwise fill the volume."""

    def adding(raws: list[Raw]) -> Inventory:
        return replace(inventory, source=replace(inventory.source, raws=[*inventory.source.raws, *raws]))

    known = inventory.checkpoints()
    if not (outlived := [found for found in committed if found.checkpoint.id not in known]):
        return inventory
    # One that a tier still wants has lost its archive in another way. It stays, and must not hold the others back.
    plan = make_plan(spec, adding(outlived), time.time())
    wanted = {checkpoint.whole_id for checkpoint in backlog_of(plan)}
    return adding([found for found in outlived if found.checkpoint.id not in wanted])
