"""Tells from scans alone which damaged archives may be repaired with the packs of another tier."""

from collections.abc import Mapping

from milepost.format import keys
from milepost.repository.catalog import users_of
from milepost.repository.contents import Contents
from milepost.repository.lending import PackName, pack_names


class DamagedPacks:
    """The shared packs that are on record as damaged in a policy's tiers. `in` tells whether an archive needs one."""

    def __init__(self, tiers: Mapping[str, Contents]) -> None:
        self._needed: dict[str, dict[str, set[PackName]]] = {}
        """The damaged packs of each archive, by its id and then its tier."""
        bad = {name: set[PackName]() for name in tiers}
        for name, contents in tiers.items():
            for key, users in users_of(contents.manifests(), contents.damaged_packs).items():
                match = keys.SHARED_KEY.fullmatch(key)
                assert match
                bad[name].add(pack := (match[3], int(match[4])))
                for user in users:
                    self._needed.setdefault(user.checkpoint.id, {}).setdefault(name, set()).add(pack)
        origins = {origin for packs in bad.values() for origin, _ in packs}
        self._good = {
            name: pack_names(run for one in contents.manifests() for run in one.runs if run.origin in origins)
            - bad[name]
            for name, contents in (tiers.items() if origins else ())
        }

    def __contains__(self, id_: str) -> bool:
        return id_ in self._needed

    def tiers_to_repair_from(self, id_: str) -> list[str]:
        """The tiers that have good copies of this archive's damaged packs, if some copy of it needs no others."""
        for packs in self._needed.get(id_, {}).values():
            if all(any(pack in good for good in self._good.values()) for pack in packs):
                return [name for name, good in self._good.items() if packs & good]
        return []
