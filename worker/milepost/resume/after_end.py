"""What a start must do in a run that has ended, and that afterFinish may have thinned out."""

from milepost.errors import Conflict
from milepost.format.checkpoint import Checkpoint
from milepost.inventory.scanner import InventoryScanner
from milepost.operations.finishing import reopen
from milepost.planner import history
from milepost.planner.inventory import Inventory, annotations_in


def go_on_after_end(
    scanner: InventoryScanner, inventory: Inventory, chosen: Checkpoint, is_rolling_back: bool
) -> list[str]:
    """Withdraws the run's end before `chosen` is restored, so that no worker thins it further. Returns warnings.

    If only the weights of the last save are left, going on from an earlier one must be asked for with a rollback. The
    exception is a checkpoint in the source, from which the trainer would have resumed without Milepost too.
    """
    checkpoints, warnings = inventory.complete().values(), []
    last = history.thinned_after(chosen, checkpoints, inventory.forks(checkpoints), annotations_in(inventory.tiers))
    if last and not is_rolling_back:
        what = f"the run ended with {last.name}, of which only the weights are left"
        if all(raw.checkpoint.id != chosen.id for raw in inventory.source.raws):
            raise Conflict(f"{what}; to go on from {chosen.name}, roll back to step {chosen.step}")
        warnings.append(f"{what}, so training goes on from {chosen.name}")
    return warnings + ([] if scanner.spec.suspend else [*map(str, reopen(scanner, inventory))])
