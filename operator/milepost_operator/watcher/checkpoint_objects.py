"""Builds the Checkpoint objects that show a policy's newest checkpoints in the cluster."""

from collections.abc import Iterator, Sequence

from milepost.format.checkpoint import Checkpoint
from milepost.planner import history
from milepost.planner.inventory import Inventory
from milepost.units import format_bytes, format_time, printable
from milepost_operator.hooks.report import hook_status
from milepost_operator.objects import Object, child, child_name, digest
from milepost_operator.resources.checkpoint import CheckpointSpec, CheckpointStatus, CopyReport
from milepost_operator.resources.status import ParentReport
from milepost_operator.watcher.report import RunView, health_fields

# etcd is no place for a bucket's whole history. `milepost list` shows the rest.
MAX_CHECKPOINT_OBJECTS = 200
_MAX_METRICS = 32
_Reasons = dict[tuple[str, str | None], list[str]]  # by checkpoint id and tier, which is None for the source


def checkpoint_objects(policy: Object, views: Sequence[RunView]) -> list[Object]:
    """The objects of the newest checkpoints, of which each run gets an equal part of the limit.

    If there are more runs than objects, those that saved last get one each.
    """
    if len(views) > MAX_CHECKPOINT_OBJECTS:
        views = sorted(views, key=lambda view: -(view.plan.latest.saved_at if view.plan.latest else 0))
    count = max(MAX_CHECKPOINT_OBJECTS // max(len(views), 1), 1)
    return [found for view in views[:MAX_CHECKPOINT_OBJECTS] for found in _newest(policy, view, count)]


def _newest(policy: Object, view: RunView, count: int) -> Iterator[Object]:
    reasons = {(decision.checkpoint.id, decision.tier): decision.reasons for decision in view.plan.decisions}
    checkpoints = view.inventory.checkpoints().values()
    forks, run = view.inventory.forks(checkpoints), f"{digest(view.run, 6)}-" if view.run else ""
    for checkpoint in history.oldest_first(checkpoints)[-count:]:
        spec = CheckpointSpec(
            id=checkpoint.id,
            name=printable(checkpoint.name),
            step=checkpoint.step,
            policy_name=policy["metadata"]["name"],
            run=view.run,
            timeline=checkpoint.timeline,
            saved_at=format_time(checkpoint.saved_at),
            original_bytes=checkpoint.original_bytes,
            resumable=checkpoint.resumable,
            exact=checkpoint.exact,
            metrics=dict(sorted(checkpoint.metrics.items())[:_MAX_METRICS]) or None,
            parent=checkpoint.parent and ParentReport.of(checkpoint.parent),
        )
        # Padded, so that kubectl's order by name is the order of the steps.
        name = child_name(policy, f"{run}{checkpoint.step or 0:07}-{checkpoint.id[:6]}")
        status = _status(checkpoint, view.inventory, reasons)
        status.abandoned = history.is_abandoned(checkpoint, forks)
        status.on_checkpoint = hook_status(view, checkpoint)
        yield child(policy, "Checkpoint", name, "checkpoint", spec=spec.document(), status=status.document())


def _status(checkpoint: Checkpoint, inventory: Inventory, reasons: _Reasons) -> CheckpointStatus:
    id_ = checkpoint.id
    copies = [
        CopyReport(
            tier=name,
            stored_bytes=copy.manifest.stored_bytes,
            algorithm=copy.manifest.algorithm,
            device=copy.manifest.device,
            verified=copy.verified,
            damaged=copy.damaged,
            reasons=reasons.get((id_, name), []),
        )
        for name, tier in inventory.tiers.items()
        if (copy := tier.contents.copies.get(id_))
    ]
    in_source = (id_, None) in reasons
    return CheckpointStatus(
        in_source=in_source,
        source_reasons=reasons.get((id_, None)),
        copies=copies,
        pinned=id_ in inventory.pins,
        **health_fields(inventory.verdicts.get(id_)),
        places=",".join(["source"] * in_source + [copy.tier + "(damaged)" * copy.damaged for copy in copies]),
        size=format_bytes(checkpoint.original_bytes),
        ratio=f"{checkpoint.original_bytes / copies[0].stored_bytes:.2f}" if copies else None,
    )
