"""Puts transfers and pruning together."""

from collections.abc import Collection

from milepost.planner.actions import Action, Plan
from milepost.planner.desired_state import DesiredState
from milepost.planner.flush import plan_flush
from milepost.planner.inventory import Inventory
from milepost.planner.pruning import Pruning
from milepost.planner.transfers import copy_states, plan_transfers
from milepost.planner.upkeep import plan_upkeep
from milepost.planner.warnings import warnings_about
from milepost.policy.models import PolicySpec


def make_plan(
    spec: PolicySpec, inventory: Inventory, now: float, failed: Collection[tuple[str | None, str]] = ()
) -> Plan:
    """`failed` has the (tier, id) that could not be written or read just now. The other tiers do not wait."""
    desired = DesiredState(spec, inventory, now)
    before = copy_states(desired)
    transfers, after = ([], before) if spec.suspend else plan_transfers(desired, failed)
    eventual = Pruning(desired, after)
    decisions = list(eventual.decisions())
    # A deletion is ready only if what is stored and verified now justifies it, whatever becomes of the transfers.
    present = Pruning(desired, before) if transfers else eventual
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
    transfers += [] if spec.suspend else plan_upkeep(desired, decisions, failed)
    # Deletions come first, since the transfers may need the room; but not those that a transfer could prove wrong.
    to_be_read = {transfer.reads for transfer in transfers}
    early = {d.key for d in deletions if d.ready and to_be_read.isdisjoint((*d.relies_on, (d.tier, d.checkpoint.id)))}
    actions = [*(d for d in deletions if d.key in early), *transfers, *(d for d in deletions if d.key not in early)]
    return Plan(
        actions,
        decisions,
        list(warnings_about(desired, decisions)),
        [c for c in desired.lineage if not c.rest_of],
        plan_flush(desired),
    )
