"""Repairs the shared packs that are known to be damaged, before a plan would write their archives again."""

from collections.abc import Iterator
from typing import NamedTuple

from milepost.archive.deltas.repair import Donor, repair_pack
from milepost.errors import MilepostError
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.inventory import Inventory
from milepost.planner.warnings import first_few
from milepost.repository.catalog import names_pack

# How many of a tier's last written archives are searched for a pack's blocks. That reads their indexes.
_RECENT = 4


class PackRepair(NamedTuple):
    """The outcome of one try. `ids` has the checkpoints that need the pack, if it has been repaired."""

    tier: str
    ids: list[str]
    message: str


class PackRepairs:
    """One run's repairs. A pack that could not be repaired is tried again once the tiers have other archives."""

    def __init__(self, scanner: InventoryScanner) -> None:
        self._catalogs = scanner.tiers.catalogs
        self._tried: dict[tuple[str, str], object] = {}

    def carry_out(self, inventory: Inventory) -> Iterator[PackRepair]:
        held = {name: tier.whole.contents for name, tier in inventory.tiers.items()}
        damaged = [(tier, *pack) for tier in held for pack in held[tier].damaged_packs.items()]
        for name, key, failed_at in damaged:
            twins: list[Donor] = [(self._catalogs[n].store, m) for n in held for m in held[n].manifests()]
            state = failed_at, hash(frozenset(manifest.copy_id for _, manifest in twins))
            users = [manifest for manifest in held[name].manifests() if names_pack(manifest, key)]
            if not users or self._tried.get((name, key)) == state:
                continue
            self._tried[name, key] = state
            catalog, copies = self._catalogs[name], (copy for copy in held[name].copies.values() if not copy.damaged)
            newest = sorted(copies, key=lambda copy: -copy.committed_at)[:_RECENT]
            recent = [(catalog.store, copy.manifest) for copy in newest]
            what = f"tier {name}: {key}, which {first_few([user.checkpoint.label for user in users])} need,"
            try:
                if repair_pack(catalog, key, users, twins, recent):
                    ids = [user.checkpoint.id for user in users]
                    yield PackRepair(name, ids, f"{what} was damaged; it has been repaired")
            except MilepostError as error:
                yield PackRepair(name, [], f"{what} is damaged, and has not been repaired: {error}")
