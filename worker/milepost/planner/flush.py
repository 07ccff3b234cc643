"""Plans a flush: the quickest way to get the newest complete checkpoint into the last tier without a GPU."""

from milepost.format.manifest import Checkpoint
from milepost.planner import history
from milepost.planner.actions import Action
from milepost.planner.desired_state import DesiredState
from milepost.planner.inventory import Inventory
from milepost.planner.run_files import file_of

_REASON = "training was disrupted"


def plan_flush(desired: DesiredState) -> list[Action]:
    inventory, last = desired.inventory, desired.spec.tiers[-1].name
    raws = {raw.checkpoint.id: raw.checkpoint for raw in inventory.source.raws if raw.settled or raw.sealed}
    usable = [c for c in (raws | desired.checkpoints).values() if c.id not in desired.lost]
    lineage = history.lineage(usable, inventory.forks(usable))
    if desired.spec.suspend or inventory.tiers[last].error or not lineage:
        return []
    newest = lineage[-1]
    rest = [c for c in usable if c.rest_of == newest.id]
    # The source may be lost in the disruption, so the run files that a resume reads go too, settled or not.
    versions = [raw.checkpoint for raw in inventory.source.run_files]
    needed = [version for version in versions if file_of(version).role != "model"]
    in_source = raws.keys() | {version.id for version in needed}
    return [action for c in (newest, *rest, *needed) for action in _to_tier(inventory, c, last, c.id in in_source)]


def _to_tier(inventory: Inventory, checkpoint: Checkpoint, last: str, is_in_source: bool) -> list[Action]:
    sound = inventory.sound_copies(checkpoint.id)
    if last in sound or checkpoint.id in inventory.tiers[last].contents.unreadable:
        return []
    if origin := next((name for name, copy in sound.items() if not copy.manifest.needs_gpu), None):
        return [Action("copy", checkpoint, _REASON, last, origin, stage="flush")]
    return [Action("archive", checkpoint, _REASON, last, stage="flush")] if is_in_source else []
