"""The saves that are waiting to be archived, and those that did not wait long enough."""

from milepost.archive.manifest import Checkpoint
from milepost.planner.actions import Plan
from milepost.planner.inventory import Inventory


def backlog_of(plan: Plan) -> list[Checkpoint]:
    from_source = (action.checkpoint for action in plan.actions if action.reads_the_source)
    return list({checkpoint.whole_id: checkpoint for checkpoint in from_source}.values())


class MissedSaves:
    """Compares one run's successive views. A save that comes and goes between two of them is never known of."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, int | None], Checkpoint] = {}

    def since_last(self, inventory: Inventory, plan: Plan) -> list[Checkpoint]:
        # By name and step, since one that gains a file has a new id.
        self._waiting |= {(checkpoint.name, checkpoint.step): checkpoint for checkpoint in backlog_of(plan)}
        if not self._waiting or inventory.errors():
            return []
        source, copies = inventory.source, (c for t in inventory.tiers.values() for c in t.contents.copies.values())
        stored = {(copy.checkpoint.name, copy.checkpoint.step) for copy in copies}
        present = {(raw.checkpoint.name, raw.checkpoint.step) for raw in source.raws}
        present |= {(found.name, found.step) for found in source.unfinished}
        missed = [checkpoint for key, checkpoint in self._waiting.items() if key not in stored and key not in present]
        self._waiting = {key: found for key, found in self._waiting.items() if key in present and key not in stored}
        return missed
