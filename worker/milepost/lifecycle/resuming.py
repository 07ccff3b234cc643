"""Makes the source ready for the framework's own auto-resume."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from milepost.archive.manifest import Checkpoint
from milepost.archive.tree import scan
from milepost.errors import Corrupt, MilepostError, NotFound, Unsupported, os_errors
from milepost.layouts.pointers import aim
from milepost.lifecycle import raw
from milepost.lifecycle.engine import Engine
from milepost.lifecycle.restoring import Origin, has_archived_bytes, origins_in, publish, stage
from milepost.lifecycle.survey import Survey
from milepost.planner import history
from milepost.planner.inventory import Inventory, Raw, Unfinished
from milepost.stores.files import make_directories, sync_directory


@dataclass
class Resumed:
    checkpoint: Checkpoint | None = None
    """None means that the run has no history, and starts from its beginning."""
    path: Path | None = None
    origin: Origin | None = None
    """None if it was already in the source."""
    moved_aside: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Resume:
    def __init__(self, survey: Survey, engine: Engine) -> None:
        self._survey, self._engine, self._workspace = survey, engine, survey.workspace
        self._result = Resumed()

    def run(self) -> Resumed:
        directory = self._workspace.directory
        with os_errors(f"prepare {directory}"):
            make_directories(directory)
            with self._workspace.locked():
                self._result.warnings += raw.recover(self._workspace)
                inventory = self._survey.take()
                self._survey.remember_stores()
                self._resume(inventory)
        return self._result

    def _resume(self, inventory: Inventory) -> None:
        self._check_visibility(inventory)
        # The trainer is not running, so there is nothing to wait for: a complete save counts, settled or not.
        checkpoints = {
            found.checkpoint.id: found.checkpoint for found in inventory.source.raws
        } | inventory.checkpoints()
        candidates = history.lineage(checkpoints.values(), history.current_forks(checkpoints.values()))[::-1]
        damage = []
        for checkpoint in candidates:
            try:
                self._result.origin = self._put_in_place(checkpoint, inventory)
            except Corrupt as error:
                damage.append(str(error))
                self._result.warnings.append(f"{error}; falling back to an earlier checkpoint")
                continue
            self._finish(checkpoint, candidates, inventory)
            return
        self._start_afresh(inventory, damage)

    def _check_visibility(self, inventory: Inventory) -> None:
        """What cannot be read might be the latest checkpoint."""
        source, checkpoints = inventory.source, inventory.checkpoints()
        for error in filter(None, (source.error, *(unfinished.error for unfinished in source.unfinished))):
            raise error
        for tier in inventory.tiers.values():
            if tier.error:
                if self._survey.spec.restore.on_unreachable_tier == "Fail":
                    raise type(tier.error)(f"{tier.error} (restore.onUnreachableTier: UseAvailable goes on without it)")
                self._result.warnings.append(f"{tier.error}; going on without it")
            for id_, error in tier.contents.unreadable.items():
                if isinstance(error, Unsupported) and id_ not in checkpoints:
                    raise error
                self._result.warnings.append(str(error))

    def _put_in_place(self, checkpoint: Checkpoint, inventory: Inventory) -> Origin | None:
        origins = origins_in(self._survey.tiers, inventory.tiers, checkpoint.id)
        path = self._workspace.directory / checkpoint.name
        if any(
            found.checkpoint.id == checkpoint.id and self._is_sound(found, origins) for found in inventory.source.raws
        ):
            return None
        staged = stage(origins, self._workspace, self._engine, self._result.warnings)
        self._move_aside(checkpoint.name)
        publish(staged, path)
        self._workspace.vouch_for(scan(path))
        return staged.origin

    def _is_sound(self, found: Raw, origins: list[Origin]) -> bool:
        if not origins or self._workspace.is_as_archived(found):
            return True
        try:
            matches = has_archived_bytes(origins, found.tree.root, self._engine)
        except Corrupt:
            return True  # It is the archive that is damaged.
        if matches:
            self._workspace.vouch_for(found.tree)
        else:
            self._result.warnings.append(f"{found.tree.root} has its archive's sizes and times, but other bytes")
        return matches

    def _finish(self, chosen: Checkpoint, candidates: list[Checkpoint], inventory: Inventory) -> None:
        source, directory, step = inventory.source, self._workspace.directory, chosen.step or 0
        self._result.checkpoint, self._result.path = chosen, directory / chosen.name
        # Frameworks resume from the highest number, whether or not it is complete or was abandoned.
        entries: list[Checkpoint | Unfinished] = [*(found.checkpoint for found in source.raws), *source.unfinished]
        for entry in entries:
            if (entry.step or 0) > step and entry.name != chosen.name:
                self._move_aside(entry.name)
        # Trainer's load_best_model_at_end reads this one when training ends.
        best = next((c for c in candidates if c.name == chosen.best), None)
        if best and not os.path.lexists(directory / best.name):
            try:
                self._put_in_place(best, inventory)
            except MilepostError as error:
                self._result.warnings.append(f"the trainer's best checkpoint was not restored: {error}")
        for name, kind in (candidates[0].pointers | chosen.pointers | source.pointers.to_latest).items():
            aim(directory / name, kind, chosen.name, step, self._workspace.path / "pointer")
        sync_directory(directory)

    def _start_afresh(self, inventory: Inventory, damage: list[str]) -> None:
        source, tiers, unfinished = inventory.source, inventory.tiers, inventory.source.unfinished
        signs_of_history = [
            *damage,
            *(
                str(error)
                for tier in tiers.values()
                for error in (tier.error, *tier.contents.unreadable.values())
                if error
            ),
            # A kill leaves one unfinished save at most, and without its marker.
            *(f"{found.name}: {found.reason}" for found in unfinished if found.was_finished or len(unfinished) > 1),
            *(f"{c.name}: {c.flaw or 'it has no step'}" for c in inventory.checkpoints().values()),
            *(f"{name} points to a checkpoint that is gone" for name in source.pointers.dangling),
            *(
                f"tier {name} has receipts, but no manifests"
                for name, tier in tiers.items()
                if tier.contents.has_receipts
            ),
        ]
        if signs_of_history:
            raise Corrupt(f"no checkpoint can be used, and this is not a new run: {signs_of_history[0]}")
        if self._survey.spec.restore.required:
            raise NotFound("there is no checkpoint to resume from, and spec.restore.required is true")
        for found in unfinished:
            self._move_aside(found.name)

    def _move_aside(self, name: str) -> None:
        if os.path.lexists(path := self._workspace.directory / name):
            self._result.moved_aside.append(self._workspace.move_aside(path))
