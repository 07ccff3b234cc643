"""Tracks the damaged copies that a pass of a sync finds, to report which were repaired and which remain."""

from collections.abc import Collection, Iterator

from milepost.errors import Corrupt
from milepost.planner.inventory import Inventory
from milepost.repository.contents import Copy

CopyKey = tuple[str, str]
"""A tier's name and a checkpoint's id."""


class DamageReport:
    """The damaged copies of one pass. Their receipts are written by `archive.damage`."""

    def __init__(self) -> None:
        self.errors: dict[CopyKey, Corrupt] = {}
        self._copy_ids: dict[CopyKey, str | None] = {}
        self._known_since: dict[CopyKey, float | None] = {}

    def note(self, place: CopyKey, error: Corrupt, inventory: Inventory) -> None:
        copy = _copy_at(place, inventory)
        self.errors[place] = Corrupt(f"tier {place[0]}: {error}")
        self._copy_ids[place] = copy.manifest.copy_id if copy else None
        self._known_since.setdefault(place, copy.damaged_at if copy else None)

    def forget(self, places: Collection[CopyKey]) -> None:
        """Drops copies that have been repaired in their place, and so have kept their ids."""
        self.errors = {place: error for place, error in self.errors.items() if place not in places}
        self._copy_ids = {place: id_ for place, id_ in self._copy_ids.items() if place not in places}

    def unrecorded(self, inventory: Inventory) -> set[CopyKey]:
        """The damaged copies that the inventory still shows as good, because their tier is read-only."""
        return {place for place, id_ in self._copy_ids.items() if id_ and _unmarked_copy_id(place, inventory) == id_}

    def outcomes(
        self, inventory: Inventory, pruned: Collection[CopyKey]
    ) -> Iterator[tuple[CopyKey, Corrupt, str | None]]:
        """Yields each copy, its error, and what became of it. That is None if it remains and is an error."""
        for place, error in self.errors.items():
            is_repaired = _unmarked_copy_id(place, inventory) not in (None, self._copy_ids[place])
            if is_repaired or place in pruned:
                yield place, error, "repaired" if is_repaired else "pruned"
            else:
                yield place, error, "reported before" if self._is_old_news(place, inventory) else None

    def _is_old_news(self, place: CopyKey, inventory: Inventory) -> bool:
        """Whether the copy was known to be damaged before this pass, and has only failed a repeated check."""
        before, copy = self._known_since[place], _copy_at(place, inventory)
        return before is not None and copy is not None and (copy.damaged_at or 0) > before


def _copy_at(place: CopyKey, inventory: Inventory) -> Copy | None:
    return inventory.tiers[place[0]].contents.copies.get(place[1])


def _unmarked_copy_id(place: CopyKey, inventory: Inventory) -> str | None:
    copy = _copy_at(place, inventory)
    return copy.manifest.copy_id if copy and not copy.damaged else None
