"""Reports which runs have ended, and when a policy whose runs all have must be looked at again."""

import math
from collections.abc import Sequence

from milepost.planner.actions import ROUTINE_STAGES
from milepost.policy.models import PolicySpec
from milepost.units import format_time, parse_time, seconds
from milepost_operator.objects import RESCAN, annotation, digest
from milepost_operator.policy import EffectivePolicy
from milepost_operator.resources.status import InventoryReport, PolicyStatus
from milepost_operator.watcher.report import RunView

# Rules such as `within` and `undo` go by the clock. A pod without the label may also add a model, mostly soon after the
# end. So each wait for the next look is as long as the time since the end, within these bounds.
_SHORTEST_WAIT, _LONGEST_WAIT = 15 * 60, 24 * 3600


def inputs_of(policy: EffectivePolicy, status: PolicyStatus) -> str:
    """A digest of what a report depends on, apart from storage and time."""
    workloads = status.workloads and status.workloads.document()
    return digest(repr((policy.version, annotation(policy.resource, RESCAN), workloads)))


def add_ends(
    report: InventoryReport, views: Sequence[RunView], policy: EffectivePolicy, status: PolicyStatus, now: float
) -> None:
    before, ends = status.inventory, [view.plan.end for view in views if view.plan.end]
    if report.errors and before:  # The records of ends are in the tiers, and an outage withdraws none.
        report.ended_runs, report.ended_at, report.thins_at = before.ended_runs, before.ended_at, before.thins_at
    if report.errors or not ends:
        return
    due = min((at for end in ends for tier in policy.spec.tiers if (at := end.due(tier)) > now), default=math.inf)
    report.ended_runs, report.thins_at = len(ends), format_time(math.ceil(due)) if due < math.inf else None
    if len(ends) < len(views):
        return
    report.ended_at, report.inputs = format_time(max(end.at for end in ends)), inputs_of(policy, status)
    has_work = report.hook or any(report.pending[stage].actions for stage in ROUTINE_STAGES)
    if not (report.settling or report.unprotected or has_work):
        # The earlier time is kept while it lasts, or the status would change with every scan.
        earlier = parse_time(before.next_look_at) if before and before.next_look_at else 0
        times = earlier if earlier > now else math.inf, due, now + _wait(policy.spec, now - parse_time(report.ended_at))
        report.next_look_at = format_time(math.ceil(min(times)))


def _wait(spec: PolicySpec, since_the_end: float) -> float:
    scrubs = (seconds(tier.verify.every) for tier in spec.tiers if tier.verify)
    return max(min(since_the_end, _LONGEST_WAIT, *scrubs), _SHORTEST_WAIT)
