"""Repairs the shared packs that are known to be damaged, before a plan would write their archives again."""

from collections.abc import Iterator
from typing import NamedTuple

from milepost.archive.deltas.repair import PackRepairer
from milepost.errors import MilepostError
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.history import oldest_first
from milepost.planner.inventory import Inventory
from milepost.planner.warnings import first_few


class PackRepair(NamedTuple):
    """The outcome of one try. `ids` has the checkpoints that need the pack, if it has been repaired."""

    tier: str
    ids: list[str]
    message: str


class PackRepairs:
    """One run's repairs. A pack is tried again once it has failed another check, or the tiers have other archives."""

    def __init__(self, scanner: InventoryScanner) -> None:
        self._catalogs = scanner.tiers.catalogs
        self._tried: dict[tuple[str, str], tuple[float, int]] = {}

    def carry_out(self, inventory: Inventory) -> Iterator[PackRepair]:
        held = {name: tier.whole.contents for name, tier in inventory.tiers.items()}
        for tier, contents in ((name, contents) for name, contents in held.items() if contents.damaged_packs):
            archives = hash(frozenset(manifest.copy_id for one in held.values() for manifest in one.manifests()))
            others = [(self._catalogs[name].store, one) for name, one in held.items() if name != tier]
            repairer = PackRepairer(self._catalogs[tier], contents, others)
            for key, users in repairer.users.items():
                if self._tried.get((tier, key)) == (state := (contents.damaged_packs[key], archives)):
                    continue
                self._tried[tier, key] = state
                needing = oldest_first(user.checkpoint for user in users)
                what = f"tier {tier}: the pack {key} of {first_few([checkpoint.label for checkpoint in needing])}"
                try:
                    if repairer.repair(key):
                        yield PackRepair(tier, [c.id for c in needing], f"{what} was damaged; it has been repaired")
                except MilepostError as error:
                    yield PackRepair(tier, [], f"{what} is damaged, and has not been repaired: {error}")
