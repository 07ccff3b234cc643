"""Lists the saves that are waiting to be archived, and detects those that the trainer deleted first."""

from collections.abc import Sequence
from typing import NamedTuple

from milepost.format.checkpoint import Checkpoint
from milepost.planner.actions import Plan
from milepost.planner.inventory import Inventory, SourceState
from milepost.policy.models import PolicySpec


class Waiting(NamedTuple):
    """Something in the source that will be archived once it is complete and has settled."""

    name: str
    reason: str
    size: int
    is_settling: bool
    """False for a save that has stopped changing, but is not complete."""
    step: int | None
    paths: Sequence[str]


def waiting_in(spec: PolicySpec, source: SourceState) -> list[Waiting]:
    if spec.source is None:
        return []
    settling = f"changed within the last {spec.source.settle} (spec.source.settle)"
    unfinished = [
        Waiting(u.name, f"not complete: {u.reason}", u.size, not u.settled, u.step, u.paths or [u.name])
        for u in source.unfinished
    ]
    return unfinished + [
        Waiting(raw.checkpoint.name, settling, raw.tree.size, True, raw.checkpoint.step, raw.checkpoint.paths)
        for raw in source.settling()
    ]


def backlog_of(plan: Plan) -> list[Checkpoint]:
    from_source = (a.checkpoint for a in plan.actions if a.reads_the_source and not a.checkpoint.run_file)
    return list({checkpoint.whole_id: checkpoint for checkpoint in from_source}.values())


class MissedSaves:
    """Finds the saves that left the source unarchived. One that comes and goes between two scans is never seen."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, int | None], Checkpoint] = {}

    def since_last(self, inventory: Inventory, plan: Plan) -> list[Checkpoint]:
        # Saves are tracked by name and step, since a save's id changes when it gains a file.
        # A save that is still settling counts too, since the trainer may delete it before it has settled.
        settling = (raw.checkpoint for raw in inventory.source.raws if not raw.settled and raw.checkpoint.resumable)
        self._waiting |= {(c.name, c.step): c for c in (*backlog_of(plan), *settling)}
        if not self._waiting or inventory.errors():
            return []
        stored = {(c.name, c.step) for tier in inventory.tiers.values() for c in tier.contents.checkpoints()}
        present = {(save.name, save.step) for save in inventory.source.saves()}
        missed = [checkpoint for key, checkpoint in self._waiting.items() if key not in stored and key not in present]
        self._waiting = {key: found for key, found in self._waiting.items() if key in present and key not in stored}
        return missed
