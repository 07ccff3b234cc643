"""Gives a resumed trainer the run's own files: those that were lost, and shared ones as they go with its checkpoint."""

from collections.abc import Callable, Collection
from pathlib import Path

from milepost.archive.manifest import Checkpoint, Fork
from milepost.errors import MilepostError
from milepost.planner.inventory import Inventory
from milepost.planner.run_files import SHARED, Versions, file_of
from milepost.stores.files import is_there


class RunFileResume:
    """For one use, with the workspace locked. Methods raise OSError."""

    def __init__(
        self,
        directory: Path,
        inventory: Inventory,
        latest: Checkpoint | None,
        restore: Callable[[Checkpoint], object],
        warnings: list[str],
    ) -> None:
        """`restore` puts an archive into the source, and moves aside whatever has its name."""
        self._directory, self._inventory, self._latest = directory, inventory, latest
        self._restore, self._warnings = restore, warnings
        self._archived = {id_ for tier in inventory.tiers.values() for id_ in tier.contents.copies}
        self._all = [
            *(inventory.run_files() | {r.checkpoint.id: r.checkpoint for r in inventory.source.run_files}).values()
        ]
        self.present = {raw.checkpoint.paths[0]: raw.checkpoint for raw in inventory.source.run_files}
        """The whole version that the source has at each path."""
        self.restored: list[str] = []

    def restore_lost(self, forks: list[Fork], everything: bool) -> None:
        """Without `everything`, only what a resume reads: on an intact volume, the rest was deleted on purpose."""
        versions = Versions([v for v in self._all if v.id in self._archived], forks, self._latest)
        for version in versions.current():
            file, is_abandoned = file_of(version), versions.abandoned_by(version)
            is_needed = file.role in (*SHARED, "pointer")
            is_cut = file.slot in self._inventory.source.cut_run_files and file.role != "file"
            is_lost = (everything or is_needed) and not any(is_there(self._directory / p) for p in version.paths)
            would_mislead = is_abandoned and (file.role in SHARED or _is_numbered(version))
            if (is_cut or is_lost) and not would_mislead and self._put(version) and is_cut:
                self._warnings.append(f"{version.paths[0]} was half-written, and is now its last whole version")

    def match(self, chosen: Checkpoint, forks: list[Fork], move_aside: Callable[[Collection[str]], None]) -> list[str]:
        """Makes the shared files those of this checkpoint. Returns the paths that must become copies of it."""
        versions, copies = Versions(self._all, forks, self._latest), []
        # With newer weights beside it, an optimizer's file is theirs.
        has_newer_weights = any(
            file_of(v).role in ("model", "last") and v.saved_at > chosen.changed_at and not versions.abandoned_by(v)
            for v in self.present.values()
        )
        for path, version in list(self.present.items()):
            file, fork = file_of(version), versions.abandoned_by(version)
            lead = (file.goes_with or 0) - (chosen.step or 0)
            right = versions.saved_with(file.slot, chosen)
            if file.role == "copy" and (fork or lead < 0) and not chosen.entries:
                copies.append(path)
            elif fork and fork.rollback and _is_numbered(version):
                move_aside(version.paths)
            elif file.role in SHARED and (fork or _is_ahead(version, lead, has_newer_weights)) and right != version:
                is_replaced = right and right.id in self._archived and self._put(right)
                fix = "if the trainer reads it, correct it"
                self._warnings += [] if is_replaced else [f"{path} may still lead past {chosen.name}; {fix}"]
        return copies

    def linked(self) -> set[str]:
        """The names of the checkpoints that its links and lists lead to."""
        return {name for version in self.present.values() for name in file_of(version).targets}

    def pointers(self) -> list[str]:
        return [path for path, version in self.present.items() if file_of(version).role == "pointer"]

    def models_since(self, chosen: Checkpoint, forks: list[Fork]) -> set[str]:
        """The names of those that were saved after this checkpoint, such as a final one."""
        versions = Versions(self._all, forks, self._latest)
        models = (v for v in self.present.values() if file_of(v).has_tensors and not versions.abandoned_by(v))
        return {version.name for version in models if version.saved_at >= chosen.saved_at}

    def _put(self, version: Checkpoint) -> bool:
        """A file that a resume reads must come back. Any other must not keep the job from starting."""
        try:
            self._restore(version)
        except MilepostError as error:
            if file_of(version).role in SHARED and error.reason != "Corrupt":
                raise
            self._warnings.append(f"{version.paths[0]} was not restored: {error}")
            return False
        self.present[version.paths[0]] = version
        self.restored.append(version.paths[0])
        return True


def _is_numbered(version: Checkpoint) -> bool:
    return "#" in file_of(version).slot and file_of(version).slot not in version.paths


def _is_ahead(version: Checkpoint, lead: int, has_newer_weights: bool) -> bool:
    """A whole state such as `last.pt` may be ahead of the checkpoint, since the trainer then loses less."""
    file = file_of(version)
    if file.role == "part" and file.has_tensors:
        return lead >= 0 and not has_newer_weights
    return file.role in ("part", "index") and lead > 0
