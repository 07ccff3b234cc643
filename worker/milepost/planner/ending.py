"""Decides whether a run has ended, and which keep rules apply then.

Only a record shows an end: one of `milepost finish`, or of a job that Kubernetes has completed. The record says how far
the run had come, and counts only until there is evidence of more: a later save, a rollback or a start.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from milepost.format.annotations import Annotation, Ending, reopening, standing_ends
from milepost.format.checkpoint import Checkpoint, checkpoint_id
from milepost.format.identities import FOR_EVER
from milepost.planner import history
from milepost.planner.hooks.results import unrecorded_outcomes
from milepost.planner.inventory import Inventory, annotations_in
from milepost.planner.run_files import file_of
from milepost.policy.keep import Keep
from milepost.policy.models import PolicySpec
from milepost.policy.tier import Tier
from milepost.units import seconds

# A job's last save may be dated after its completion, since the two times come from different clocks.
_CLOCK_ERROR_SECONDS = 600


class End(NamedTuple):
    """The end of a run that is in force."""

    token: str
    at: float
    facts: Ending

    def due(self, tier: Tier) -> float:
        """When the tier's afterFinish begins to apply. That is never, if it has none."""
        if tier.after_finish is None:
            return math.inf
        return min(max(self.at, self.facts.saved_at) + seconds(tier.after_finish.after), FOR_EVER)


def end_of(spec: PolicySpec, inventory: Inventory) -> End | None:
    """The run's end. A job that waits to start suspends it, and so does a rollback that waits for that start."""
    if inventory.workload.is_unfinished or not (end := recorded_end(inventory)):
        return None
    asked = spec.restore.rollback
    if asked and all(fork.rollback != asked.id for fork in inventory.forks(inventory.complete().values())):
        return None
    return end


def recorded_end(inventory: Inventory) -> End | None:
    """The newest end on record that nothing contradicts, even if a waiting job suspends it."""
    return max((end for end, _, holds in _ends(inventory) if holds), key=lambda end: end.at, default=None)


def ending_record(inventory: Inventory, reason: str, at: float) -> Annotation | None:
    """The record that the run has ended where it is now. None if it has neither a checkpoint nor a model."""
    checkpoints = list(inventory.complete().values())
    forks, models = inventory.forks(checkpoints), _models(inventory)
    saves = [save for save in history.saves(checkpoints, forks) if not save.rest_of]
    candidates = [*sorted(models, key=lambda model: model.saved_at), *saves, *(s for s in saves if not s.lacks)]
    if not candidates:
        return None
    last = candidates[-1]
    times = [*(c.saved_at for c in (*checkpoints, *models)), *(u.written_at for u in inventory.source.unfinished)]
    facts = Ending(
        reason=reason,
        timeline=len(forks) + 1,
        step=max((save.step or 0 for save in saves), default=0),
        saved_at=min(max(times), FOR_EVER),
        start=inventory.source.start,
        best=list(filter(None, (last.best, *last.also_best))),
    )
    # Two workers that record one completion write the same key, and one that was reopened is not recorded again.
    token = checkpoint_id(last.whole_id, repr((at, facts.timeline, facts.step, facts.saved_at)))
    return Annotation(token=token, checkpoint=last.whole_id, at=at, metrics={}, ending=facts)


def due_records(inventory: Inventory, now: float) -> list[Annotation]:
    """What a sync has to record: that a run has gone on after its end, its job has completed, or a hook has ended."""
    if inventory.errors():
        return []
    ends, workload = list(_ends(inventory)), inventory.workload
    # The evidence that the run went on may be lost with the source, and the end must not come back then.
    records = [reopening(record, now) for _, record, holds in ends if not holds]
    completed_at = None if workload.is_unfinished or any(holds for *_, holds in ends) else workload.completed_at
    if completed_at and inventory.source.started_at <= completed_at:
        record = ending_record(inventory, "its job has completed", min(completed_at, FOR_EVER))
        if record and record.ending and record.ending.saved_at <= completed_at + _CLOCK_ERROR_SECONDS:
            records += [record] * all(known.token != record.token for known in annotations_in(inventory.tiers))
    return [*records, *unrecorded_outcomes(inventory, now).values()]


def with_rules_after_finish(spec: PolicySpec, tiers: Collection[str]) -> PolicySpec:
    """The spec in which afterFinish has taken the place of these tiers' keep rules."""

    def thinned(tier: Tier) -> Tier:
        assert tier.after_finish
        keep, later = tier.after_finish.keep or Keep.model_construct(), tier.after_finish
        if not keep.abandoned and tier.keep and tier.keep.abandoned:
            keep = keep.model_copy(update={"abandoned": tier.keep.abandoned})
        return tier.model_copy(
            update={"keep": keep, "keep_compact": later.keep_compact, "keep_weights": later.keep_weights}
        )

    return spec.model_copy(update={"tiers": [thinned(t) if t.name in tiers else t for t in spec.tiers]})


def _ends(inventory: Inventory) -> Iterator[tuple[End, Annotation, bool]]:
    """The ends of this source's run that have not been reopened, each with whether the run is still where it says."""
    records = standing_ends(annotations_in(inventory.tiers))
    present = ending_record(inventory, "", 0) if records else None
    own = inventory.whole_ids() | inventory.run_files().keys() if records else ()
    for record in records:
        if (then := record.ending) and record.checkpoint in own and present and (now := present.ending):
            has_saved = (now.timeline, now.step) > (then.timeline, then.step) or now.saved_at > then.saved_at
            yield End(record.token, record.at, then), record, not has_saved and now.start in (None, then.start)


def _models(inventory: Inventory) -> list[Checkpoint]:
    versions = [*inventory.run_files().values(), *(raw.checkpoint for raw in inventory.source.run_files)]
    return [version for version in versions if file_of(version).has_tensors]
