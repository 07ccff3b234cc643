"""The damaged copies that one pass of a sync has come upon, and what has become of each."""

from collections.abc import Collection, Iterator

from milepost.errors import Corrupt
from milepost.planner.inventory import Inventory
from milepost.repository.contents import Copy

CopyKey = tuple[str, str]
"""A tier, and a checkpoint's id."""


class DamageReport:
    def __init__(self) -> None:
        self.errors: dict[CopyKey, Corrupt] = {}
        self._copy_ids: dict[CopyKey, str | None] = {}
        self._known_since: dict[CopyKey, float | None] = {}

    def note(self, place: CopyKey, error: Corrupt, inventory: Inventory) -> None:
        copy = _copy_at(place, inventory)
        self.errors[place] = Corrupt(f"tier {place[0]}: {error}")
        self._copy_ids[place] = copy.manifest.copy_id if copy else None
        self._known_since.setdefault(place, copy.damaged_at if copy else None)

    def unrecorded(self, inventory: Inventory) -> set[CopyKey]:
        """A read-only tier keeps the good receipt of a copy that has been found damaged."""
        return {place for place, id_ in self._copy_ids.items() if id_ and _unmarked_copy_id(place, inventory) == id_}

    def outcomes(
        self, inventory: Inventory, pruned: Collection[CopyKey]
    ) -> Iterator[tuple[CopyKey, Corrupt, str | None]]:
        """None for one that is still there, and is an error."""
        for place, error in self.errors.items():
            is_repaired = _unmarked_copy_id(place, inventory) not in (None, self._copy_ids[place])
            if is_repaired or place in pruned:
                yield place, error, "repaired" if is_repaired else "pruned"
            else:
                yield place, error, "reported before" if self._is_old_news(place, inventory) else None

    def _is_old_news(self, place: CopyKey, inventory: Inventory) -> bool:
        """Whether a copy that was known to be damaged has failed again, and its receipt has the new time."""
        before, copy = self._known_since[place], _copy_at(place, inventory)
        return before is not None and copy is not None and (copy.damaged_at or 0) > before


def _copy_at(place: CopyKey, inventory: Inventory) -> Copy | None:
    return inventory.tiers[place[0]].contents.copies.get(place[1])


def _unmarked_copy_id(place: CopyKey, inventory: Inventory) -> str | None:
    copy = _copy_at(place, inventory)
    return copy.manifest.copy_id if copy and not copy.damaged else None
