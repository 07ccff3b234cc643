"""Carries out a planned deletion, once the copies that justify it have been looked at again."""

from collections.abc import Callable

from milepost.archive import removal
from milepost.archive.attempt import stored_objects
from milepost.archive.manifest import Manifest
from milepost.errors import Conflict, Corrupt
from milepost.lifecycle import raw
from milepost.lifecycle.engine import Engine
from milepost.lifecycle.restoring import has_archived_bytes, origins_in
from milepost.lifecycle.survey import Survey
from milepost.planner.actions import Action
from milepost.planner.inventory import Inventory


class Doubted(Exception):
    """A copy that a deletion relies on is gone or damaged."""

    def __init__(self, tier: str, id_: str, damage: Corrupt | None = None) -> None:
        self.copy, self.damage = (tier, id_), damage


class Deleter:
    """For the deletions of one plan."""

    def __init__(
        self, survey: Survey, engine: Engine, inventory: Inventory, verify: Callable[[str, Manifest], None]
    ) -> None:
        self._survey, self._engine, self._inventory, self._verify = survey, engine, inventory, verify
        self._catalogs = survey.tiers.catalogs
        self._confirmed: set[tuple[str, str]] = set()

    def delete(self, action: Action) -> bool:
        """False if it has been pinned or opened since the plan was made; the next plan will say so."""
        id_, tiers, source = action.checkpoint.id, self._inventory.tiers, self._inventory.source
        for tier, relied_on in set(action.relies_on) - self._confirmed:
            self._confirm(tier, relied_on)
        if any(id_ in self._catalogs[name].pinned() for name, tier in tiers.items() if tier.has_store):
            return False
        if action.tier is None:
            origins = [o for o in origins_in(self._survey.tiers, tiers, id_) if (o.tier, id_) in action.relies_on]
            raw.delete_raw(
                self._survey.require_source().workspace,
                source.raw(id_),
                source.resumed,
                lambda path: not origins or has_archived_bytes(origins, path, self._engine),
                may_wait=not self._survey.is_one_of_many,
            )
            return True
        if self._survey.source:
            self._survey.source.journal.check_not_resumed_since(source.resumed)
        try:
            manifest, undo = tiers[action.tier].contents.copies[id_].manifest, self._survey.tiers.undo[action.tier]
            removal.delete(self._catalogs[action.tier], id_, manifest, undo, action.reason)
        except Conflict:
            return False
        return True

    def _confirm(self, tier: str, id_: str) -> None:
        """A receipt may be old. Before deleting on its word, see that the copy has not been touched since."""
        catalog, copy = self._catalogs[tier], self._inventory.tiers[tier].contents.copies[id_]
        if not catalog.holds(copy.manifest):
            raise Doubted(tier, id_)
        try:
            written = max(found.modified for found in stored_objects(catalog.store, copy.manifest))
        except Corrupt:
            written = float("inf")
        if written > (copy.verified_at or 0):
            try:
                self._verify(tier, copy.manifest)
            except Corrupt as damage:
                raise Doubted(tier, id_, damage) from damage
        self._confirmed.add((tier, id_))
