"""Checks and repairs the copies that stay although no rule selects them, such as pinned, abandoned and damaged ones."""

from collections.abc import Collection, Iterable, Iterator

from milepost.planner.actions import Action, Decision
from milepost.planner.desired_state import DesiredState
from milepost.planner.transfers import DAMAGED, best_origin, is_due, stage_for, verification
from milepost.policy.tier import Tier
from milepost.repository.contents import Copy
from milepost.units import seconds

_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 600, 24 * 3600


def plan_upkeep(
    desired: DesiredState, decisions: Iterable[Decision], failed: Collection[tuple[str | None, str]]
) -> Iterator[Action]:
    kept = {(decision.tier, decision.checkpoint.id) for decision in decisions if decision.keep}
    for tier in desired.spec.tiers:
        name, contents = tier.name, desired.inventory.tiers[tier.name].contents
        # Whether one with a damaged manifest stays is decided once it can be read, and so pruned, again.
        ids = [id_ for id_, error in contents.unreadable.items() if error.reason == "Corrupt"]
        for id_ in (*ids, *(id_ for id_ in contents.copies if (name, id_) in kept)):
            checkpoint, copy = desired.checkpoints.get(id_), contents.copies.get(id_)
            if checkpoint is None or id_ in desired.tiers[name] or (name, id_) in failed:
                continue
            if copy and not copy.damaged:
                if is_due(tier, copy, desired.now):
                    yield verification(checkpoint, name, copy)
            elif origin := best_origin(desired, id_, failed):
                needs_gpu = desired.inventory.tiers[origin].contents.copies[id_].manifest.needs_gpu
                yield Action("copy", checkpoint, DAMAGED, name, origin, stage=stage_for(needs_gpu))
            elif id_ in desired.raw_ids:
                yield Action("archive", checkpoint, DAMAGED, name, stage="compress")
            elif copy and _is_recheck_due(tier, copy, desired.now):
                why = "it failed its last check, and there is nothing to repair it from"
                yield Action("verify", checkpoint, why, name, stage=stage_for(copy.manifest.needs_gpu))


def _is_recheck_due(tier: Tier, copy: Copy, now: float) -> bool:
    """Whether to read a damaged copy again. The fault may have been a reader's, a proxy's or a file server's.

    The wait is the copy's age when it last failed, so it doubles with each failure, and new checkpoints come first.
    """
    failed_at = copy.damaged_at or now
    wait = min(max(failed_at - copy.committed_at, _SOONEST_RECHECK_SECONDS), _LATEST_RECHECK_SECONDS)
    return now - failed_at >= (min(wait, seconds(tier.verify.every)) if tier.verify else wait)
