"""Applies `source.keep` to one node's volume."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from milepost.archive.transfer import Transfer
from milepost.errors import SourceChanged
from milepost.inventory.node_volume import NodeSave
from milepost.nodelocal.node import JobNode
from milepost.planner.actions import Action
from milepost.planner.backlog import backlog_of
from milepost.planner.inventory import Inventory, Raw
from milepost.planner.plan import make_plan
from milepost.policy.models import PolicySpec
from milepost.sync.deleter import CopyNotConfirmed, Deleter


def prune(node: JobNode, transfer: Transfer, saves: Collection[NodeSave]) -> Iterator[Action]:
    """Deletes the node's pieces that no rule keeps, and yields each deletion once it is done."""
    scanner, keep, recorded = node.scanner, node.scanner.spec.raw_keep, [save for save in saves if save.is_recorded]
    if keep and len(recorded) > (keep.last or 1):
        committed = [save.as_piece_of(save.piece.committed) for save in recorded if save.piece and save.piece.committed]
        inventory = _with_pruned(scanner.spec, scanner.scan(), committed)
        deleter = Deleter(scanner, transfer, inventory, lambda catalog, copy: transfer.verify(catalog, copy.manifest))
        for action in make_plan(scanner.spec, inventory, time.time()).ready(["tier"]):
            with suppress(CopyNotConfirmed, SourceChanged):
                if action.kind == "deleteRaw" and deleter.delete(action):
                    yield action


def _with_pruned(spec: PolicySpec, inventory: Inventory, committed: list[Raw]) -> Inventory:
    """Adds the pieces whose archives have been pruned as raw checkpoints, since they would otherwise stay for ever."""

    def adding(raws: list[Raw]) -> Inventory:
        return replace(inventory, source=replace(inventory.source, raws=[*inventory.source.raws, *raws]))

    known = inventory.checkpoints()
    if not (pruned := [found for found in committed if found.checkpoint.id not in known]):
        return inventory
    # If a tier still wants a piece, its archive was lost, not pruned. Leaving it out keeps it, and blocks no deletion.
    plan = make_plan(spec.model_copy(update={"on_checkpoint": None}), adding(pruned), time.time())
    wanted = {checkpoint.whole_id for checkpoint in backlog_of(plan)}
    return adding([found for found in pruned if found.checkpoint.id not in wanted])
