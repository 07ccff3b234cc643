"""The planner's entry point, which combines transfers and deletions into one ordered plan."""

from collections.abc import Collection

from milepost.planner.actions import Action, Plan
from milepost.planner.desired_state import DesiredState
from milepost.planner.inventory import Inventory
from milepost.planner.pruning import Pruning
from milepost.planner.transfers import TransferPlanner, copy_states, plan_flush
from milepost.planner.warnings import warnings_about
from milepost.policy.models import PolicySpec


def make_plan(
    spec: PolicySpec, inventory: Inventory, now: float, failed: Collection[tuple[str | None, str]] = ()
) -> Plan:
    """Plans a sync. `failed` has the (tier, id) pairs that have just failed, so that the other tiers can go on."""
    desired = DesiredState(spec, inventory, now)
    planner = TransferPlanner(desired, failed)
    transfers = [] if spec.suspend else planner.for_wanted()
    eventual = Pruning(desired, planner.after)
    decisions = list(eventual.decisions())
    # A deletion is ready only if what is stored and verified now justifies it, whatever becomes of the transfers.
    present = Pruning(desired, copy_states(desired)) if transfers else eventual
    allowed = {(d.checkpoint.id, d.tier) for d in (present.decisions() if transfers else decisions) if not d.keep}
    deletions = [
        Action(
            "prune" if decision.tier else "deleteRaw",
            decision.checkpoint,
            decision.reasons[0],
            decision.tier,
            relies_on=(relies_on := present.relies_on(decision)),
            # A copy that has just failed its check justifies nothing, whatever its last receipt says.
            ready=(decision.checkpoint.id, decision.tier) in allowed and not any(c in failed for c in relies_on),
        )
        for decision in decisions
        if not decision.keep
    ]
    transfers += [] if spec.suspend else planner.for_others_kept(decisions)
    # Deletions come first, to make room. One waits if a transfer reads its copy, or a copy that it relies on.
    to_be_read = {transfer.reads for transfer in transfers}
    early = {d.key for d in deletions if d.ready and to_be_read.isdisjoint((*d.relies_on, (d.tier, d.checkpoint.id)))}
    actions = [*(d for d in deletions if d.key in early), *transfers, *(d for d in deletions if d.key not in early)]
    lineage = [c for c in desired.lineage if not c.rest_of]
    warnings = list(warnings_about(desired, decisions))
    flush = plan_flush(desired)
    return Plan(actions, decisions, warnings, lineage, flush, desired.way_back, desired.end, desired.hook)
