"""Carries out planned deletions. It first checks that the copies which justify a deletion are still good."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from milepost.archive.transfer import Transfer
from milepost.errors import Conflict, Corrupt, SourceChanged
from milepost.format.annotations import statistics_annotation
from milepost.format.checkpoint import Checkpoint
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.actions import Action
from milepost.planner.ending import end_of
from milepost.planner.inventory import Inventory
from milepost.repository import deletion
from milepost.repository.catalog import Catalog, stored_objects
from milepost.repository.contents import Copy
from milepost.repository.deletion_log import entry_for_raw, logged
from milepost.restore.origins import has_archived_bytes, origins_in
from milepost.workspace import raw_deletion


class CopyNotConfirmed(Exception):
    """A copy that a deletion relies on is gone or damaged."""

    def __init__(self, tier: str, id_: str, damage: Corrupt | None = None) -> None:
        self.copy, self.damage = (tier, id_), damage


class Deleter:
    """Carries out the deletions of one plan. It checks each copy that they rely on once."""

    def __init__(
        self,
        scanner: InventoryScanner,
        transfer: Transfer,
        inventory: Inventory,
        verify: Callable[[Catalog, Copy], object],
    ) -> None:
        self._scanner, self._transfer, self._inventory, self._verify = scanner, transfer, inventory, verify
        self._catalogs = scanner.tiers.catalogs
        self._confirmed: set[tuple[str, str]] = set()
        self._end = end_of(scanner.spec, inventory)

    def delete(self, action: Action) -> bool:
        """Deletes a raw checkpoint or a copy. Returns False if it has been pinned or opened since the plan was made."""
        id_, tiers, source = action.checkpoint.id, self._inventory.tiers, self._inventory.source
        for tier, relied_on in set(action.relies_on) - self._confirmed:
            self.confirm(tier, relied_on)
        if any(self._catalogs[name].has_pin(id_) for name, tier in tiers.items() if tier.has_store):
            return False
        self._check_has_not_gone_on()
        if action.tier is None:
            origins = [o for o in origins_in(self._scanner.tiers, tiers, id_) if (o.tier, id_) in action.relies_on]
            with self._logged_raw(action):
                raw_deletion.delete_raw(
                    self._scanner.require_source().workspace,
                    source.raw(id_),
                    source.resumed,
                    lambda path: not origins or has_archived_bytes(origins, path, self._transfer),
                    may_wait=not self._scanner.is_one_of_many,
                )
            return True
        if self._scanner.source:
            self._scanner.source.journal.check_not_resumed_since(source.resumed)
        try:
            manifest, undo = tiers[action.tier].contents.copies[id_].manifest, self._scanner.tiers.undo[action.tier]
            deletion.delete(self._catalogs[action.tier], id_, manifest, undo, action.reason)
        except Conflict:
            return False
        self._keep_statistics(action.tier, manifest.checkpoint, action)
        return True

    def _check_has_not_gone_on(self) -> None:
        """Fails if the end that the plan was made for has been withdrawn, as a start on any machine does."""
        stores = (self._catalogs[name] for name, tier in self._inventory.tiers.items() if tier.has_store)
        if self._end and any(found.reopens == self._end.token for store in stores for found in store.annotations()):
            raise SourceChanged("the run has gone on since that was planned")

    def _logged_raw(self, action: Action) -> AbstractContextManager[None]:
        """The last tier logs the source's deletions, but not those of a node's piece, which every node would log."""
        name, last = [*self._inventory.tiers.items()][-1]
        if self._scanner.spec.pod_volume or not last.has_store:
            return nullcontext()
        return logged(self._catalogs[name].store, entry_for_raw(action.checkpoint, action.reason))

    def _keep_statistics(self, tier: str, pruned: Checkpoint, action: Action) -> None:
        """Keeps the verdict of a raw checkpoint that has lost its last archive.

        It could otherwise pass for the best or the last good one, and be archived and pruned again for ever.
        """
        raws = (raw for raw in self._inventory.source.raws if raw.checkpoint.id == pruned.id)
        has_a_copy = any(id_ == pruned.id for _, id_ in action.relies_on)
        if pruned.statistics and not has_a_copy and any(raw.tree.locations[0].exists() for raw in raws):
            self._catalogs[tier].add(statistics_annotation(pruned, pruned.statistics))

    def confirm(self, tier: str, id_: str) -> None:
        """Checks that a copy is still there, and verifies it again if its data was modified after its receipt."""
        catalog, copy = self._catalogs[tier], self._inventory.tiers[tier].contents.copies[id_]
        if not catalog.confirms(copy.manifest):
            raise CopyNotConfirmed(tier, id_)
        try:
            written = max(found.modified for found in stored_objects(catalog.store, copy.manifest))
        except Corrupt:
            written = float("inf")
        if written > (copy.verified_at or 0):
            try:
                self._verify(catalog, copy)
            except Corrupt as damage:
                raise CopyNotConfirmed(tier, id_, damage) from damage
        self._confirmed.add((tier, id_))
