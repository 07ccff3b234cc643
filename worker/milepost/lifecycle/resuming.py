"""Makes the source ready for the framework's own auto-resume."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from milepost.archive.manifest import Checkpoint
from milepost.errors import Corrupt, MilepostError, NotFound, Unsupported, os_errors
from milepost.layouts.pointers import aim
from milepost.lifecycle import raw
from milepost.lifecycle.engine import Engine
from milepost.lifecycle.restoring import Origin, origins_in, publish, stage
from milepost.lifecycle.survey import Survey
from milepost.planner import history
from milepost.planner.inventory import Inventory, Unfinished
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
                raw.recover(self._workspace)
                self._resume(self._survey.take())
        return self._result

    def _resume(self, inventory: Inventory) -> None:
        self._check_visibility(inventory)
        # The trainer is not running, so there is nothing to wait for: a complete save counts, settled or not.
        checkpoints = {
            found.checkpoint.id: found.checkpoint for found in inventory.source.raws
        } | inventory.checkpoints()
        candidates = history.lineage(checkpoints.values(), history.current_forks(checkpoints.values()))[::-1]
        for checkpoint in candidates:
            try:
                self._result.origin = self._put_in_place(checkpoint, inventory)
            except Corrupt as damage:
                self._result.warnings.append(f"{damage}; falling back to an earlier checkpoint")
                continue
            self._finish(checkpoint, candidates, inventory)
            return
        self._start_afresh(inventory, has_history=bool(checkpoints))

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
        if any(found.checkpoint.id == checkpoint.id for found in inventory.source.raws):
            return None
        origins = origins_in(self._survey.tiers, inventory.tiers, checkpoint.id)
        staged = stage(origins, self._workspace, self._engine, self._result.warnings)
        self._move_aside(checkpoint.name)
        publish(staged, self._workspace.directory / checkpoint.name)
        return staged.origin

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

    def _start_afresh(self, inventory: Inventory, has_history: bool) -> None:
        unfinished, tiers = inventory.source.unfinished, inventory.tiers.values()
        # A kill leaves one unfinished save at most. More than that, or one with its marker, is history.
        has_history = has_history or len(unfinished) > 1 or any(found.was_finished for found in unfinished)
        if has_history or any(tier.error or tier.contents.unreadable for tier in tiers):
            causes = [*self._result.warnings, *(f"{found.name}: {found.reason}" for found in unfinished)]
            cause = causes[0].partition("; falling")[0].partition("; going on")[0] if causes else "none has a step"
            raise Corrupt(f"no checkpoint can be used, and starting again could discard the run's history: {cause}")
        if self._survey.spec.restore.required:
            raise NotFound("there is no checkpoint to resume from, and spec.restore.required is true")
        for found in unfinished:
            self._move_aside(found.name)

    def _move_aside(self, name: str) -> None:
        if os.path.lexists(path := self._workspace.directory / name):
            self._result.moved_aside.append(self._workspace.move_aside(path))
