"""The shortest way to get the newest complete checkpoint into the last tier, with no GPU."""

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
    # The source may not outlive the disruption, so whatever else a resume reads goes too, settled or not.
    versions = [raw.checkpoint for raw in inventory.source.run_files]
    needed = [version for version in versions if file_of(version).role != "model"]
    in_source = raws.keys() | {version.id for version in needed}
    return [action for c in (newest, *rest, *needed) for action in _to_tier(inventory, c, last, c.id in in_source)]


def _to_tier(inventory: Inventory, checkpoint: Checkpoint, last: str, is_in_source: bool) -> list[Action]:
    copies = {name: tier.contents.copies.get(checkpoint.id) for name, tier in inventory.tiers.items()}
    sound = {name: copy.manifest for name, copy in copies.items() if copy and not copy.damaged}
    if last in sound or checkpoint.id in inventory.tiers[last].contents.unreadable:
        return []
    origin = next((name for name, manifest in sound.items() if not manifest.needs_gpu), None)
    if origin:
        return [Action("copy", checkpoint, _REASON, last, origin, stage="flush")]
    return [Action("archive", checkpoint, _REASON, last, stage="flush")] if is_in_source else []
