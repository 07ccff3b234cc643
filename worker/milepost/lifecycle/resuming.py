"""Makes the source ready for the framework's own auto-resume."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from milepost.archive.manifest import Checkpoint, Fork, PointerKind, Rollback, new_token
from milepost.archive.tree import scan
from milepost.errors import Corrupt, MilepostError, NotFound, Unsupported
from milepost.layouts import FRAMEWORKS, NUMBERED
from milepost.layouts.base import Layout, Preparation, Scene
from milepost.layouts.pointers import is_pointer_name
from milepost.lifecycle.aiming import aim, copy_into_place
from milepost.lifecycle.engine import Engine
from milepost.lifecycle.journal import Choice, Start
from milepost.lifecycle.restoring import Origin, has_archived_bytes, origins_in, publish, stage
from milepost.lifecycle.selection import Selector
from milepost.lifecycle.survey import Survey
from milepost.lifecycle.workspace import remove
from milepost.planner import history
from milepost.planner.inventory import Inventory, Raw, Unfinished
from milepost.policy import models
from milepost.stores.files import is_there, sync_directory


@dataclass
class Resumed:
    checkpoint: Choice | None = None
    """None means that the run has no history, and starts from its beginning."""
    origin: Origin | None = None
    """None if it was already in the source."""
    moved_aside: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rollback: str | None = None
    """The id of the one that was carried out."""
    joined: bool = False
    """Whether others had already made the decision."""
    is_provisional: bool = False
    """Whether an unfinished save was left in place, which may yet be finished."""

    def as_start(self, seconds: float, pod: str | None, member: str | None = None) -> Start:
        return Start(
            id=new_token(),
            at=time.time(),
            member=member,
            pod=pod,
            joined=self.joined,
            checkpoint=self.checkpoint,
            tier=self.origin and self.origin.tier,
            seconds=seconds,
            rollback=self.rollback,
            moved_aside=[path.name for path in self.moved_aside],
            warnings=self.warnings,
        )


class Resume:
    """For one use, with the workspace locked. Methods raise OSError."""

    def __init__(self, survey: Survey, engine: Engine, inventory: Inventory) -> None:
        self._survey, self._engine, self._inventory = survey, engine, inventory
        self._workspace, self._journal = survey.require_source().workspace, survey.require_source().journal
        self._result = Resumed()
        self._check_visibility(inventory)
        # There is nothing to wait for once the trainer has stopped: a complete save counts, settled or not.
        self._checkpoints = list(inventory.complete().values())
        self.forks = inventory.forks(self._checkpoints)

    def latest(self, promised: str | None = None, beside_a_trainer: bool = False) -> Resumed:
        """`promised` is the id that ranks which are already waiting were given.

        Beside a trainer, nothing is moved aside, and nothing changes unless the checkpoint is missing.
        """
        candidates, damage, source = self._newest_first(), [], self._inventory.source
        self._result.is_provisional = beside_a_trainer and bool(source.unfinished)
        for checkpoint in sorted(candidates, key=lambda candidate: candidate.id != promised):
            try:
                self._take(checkpoint)
            except Corrupt as error:
                damage.append(str(error))
                self._result.warnings.append(f"{error}; falling back to an earlier checkpoint")
                continue
            if not beside_a_trainer:
                self._clear_the_way(checkpoint)
            if not beside_a_trainer or self._result.origin:
                self._finish(checkpoint, beside_a_trainer)
            return self._result
        self._check_is_new(damage, self._journal.starts())
        if not beside_a_trainer:
            self._clear_for_a_new_run()
        return self._result

    def newest_in_source(self) -> str | None:
        raws = {found.checkpoint.id for found in self._inventory.source.raws}
        return next((checkpoint.id for checkpoint in self._newest_first() if checkpoint.id in raws), None)

    def find(self, selector: Selector) -> Checkpoint:
        # A time means the last one by then that will do, and a step or a name means that very one.
        usable = [c for c in self._checkpoints if history.in_history(c) and (c.resumable or selector.as_of is None)]
        picked = selector.pick(usable, self._inventory.rollbacks(), {}, "the policy")
        if picked.weights_of:
            raise NotFound(f"only the weights of {picked.name} are left, so training cannot go on from it")
        return picked

    def pending_rollback(self) -> models.Rollback | None:
        """The policy's, unless it has been carried out."""
        asked = self._survey.spec.restore.rollback
        return asked if asked and all(fork.rollback != asked.id for fork in self.forks) else None

    def target_of(self, asked: models.Rollback) -> Checkpoint:
        try:
            return self.find(Selector(step=asked.step))
        except NotFound as error:
            raise NotFound(f"spec.restore.rollback: {error}") from None

    def abandoned_by_going_to(self, target: Checkpoint) -> list[Checkpoint]:
        forks = [*self.forks, Fork(step=(target.step or 0) + 1, at=0, parent=target.timeline)]
        return [c for c in history.saves(self._checkpoints, self.forks) if history.abandoned_by(c, forks)]

    def rollback_to(self, target: Checkpoint, id_: str) -> Rollback:
        at = max(self._workspace.now(), *(checkpoint.saved_at + 0.001 for checkpoint in self._checkpoints))
        fork = Fork(step=(target.step or 0) + 1, at=at, parent=target.timeline, rollback=id_)
        return Rollback(forks=[*self.forks, fork])

    def roll_back(self, target: Checkpoint, id_: str) -> Resumed:
        """It has happened once the journal has it. After a crash from there on, any resume does the rest."""
        self._take(target)
        self._journal.record_rollback(rollback := self.rollback_to(target, id_))
        self.forks = rollback.forks
        if self._survey.spec.suspend:
            self._result.warnings.append("the policy is suspended, so only the source knows of the rollback for now")
        else:
            self._result.warnings += map(str, self._survey.tiers.spread([rollback], self._inventory.tiers))
        self._result.rollback = id_
        self._clear_the_way(target)
        self._finish(target)
        copies = (copy for tier in self._inventory.tiers.values() for copy in tier.contents.copies.values())
        stored = {copy.checkpoint.name for copy in copies if not copy.checkpoint.weights_of}
        complete = {found.checkpoint.name for found in self._inventory.source.raws}
        for path in self._result.moved_aside:
            if path.name in complete - stored:
                self._result.warnings.append(
                    f"{path} has no archive; to return to it, first move it back to the source"
                )
        return self._result

    def _newest_first(self) -> list[Checkpoint]:
        return history.lineage(self._checkpoints, self.forks)[::-1]

    def _take(self, checkpoint: Checkpoint) -> None:
        self._result.origin = self._put_in_place(checkpoint)
        self._result.checkpoint = Choice.of(checkpoint)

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

    def _put_in_place(self, checkpoint: Checkpoint) -> Origin | None:
        inventory = self._inventory
        origins = origins_in(self._survey.tiers, inventory.tiers, checkpoint.id)
        path = self._workspace.directory / checkpoint.name
        if any(
            found.checkpoint.id == checkpoint.id and self._is_sound(found, origins) for found in inventory.source.raws
        ):
            return None
        staged = stage(origins, self._workspace, self._engine, self._result.warnings)
        self._move_aside(checkpoint.name)
        publish(staged, path)
        self._journal.vouch_for(scan(path))
        return staged.origin

    def _is_sound(self, found: Raw, origins: list[Origin]) -> bool:
        if not origins or self._journal.is_as_archived(found):
            return True
        try:
            matches = has_archived_bytes(origins, found.tree.root, self._engine)
        except Corrupt:
            return True  # It is the archive that is damaged.
        if matches:
            self._journal.vouch_for(found.tree)
        else:
            self._result.warnings.append(f"{found.tree.root} has its archive's sizes and times, but other bytes")
        return matches

    def _clear_the_way(self, chosen: Checkpoint) -> None:
        """Frameworks resume from the highest number, whether or not it is complete or was abandoned."""
        source, step = self._inventory.source, chosen.step or 0
        entries: list[Checkpoint | Unfinished] = [*(found.checkpoint for found in source.raws), *source.unfinished]
        in_the_way = [entry for entry in entries if (entry.step or 0) > step and entry.name != chosen.name]
        if in_the_way:  # After a kill, a pointer that leads nowhere could not be told from any other file.
            pointers = self._preparation(chosen, source.pointers.to_latest).pointers
            self._aim({name: kind for name, kind in pointers.items() if name in source.pointers.to_latest}, chosen)
        for entry in in_the_way:
            self._move_aside(entry.name)
            if isinstance(entry, Unfinished) and entry.was_finished:
                self._result.warnings.append(f"{entry.name} is passed over: {entry.reason}")
        for name in source.pointers.opaque if self._result.moved_aside else ():
            if name not in self._layout(chosen).trackers:
                self._result.warnings.append(
                    f"{name} may still lead past {chosen.name}; if the trainer reads it, correct it"
                )

    def _clear_for_a_new_run(self) -> None:
        source = self._inventory.source
        unfinished = (found.name for found in source.unfinished)
        for name in (*source.pointers.to_latest, *unfinished, *self._preparation(None, {}).aside):
            self._move_aside(name)

    def _finish(self, chosen: Checkpoint, beside_a_trainer: bool = False) -> None:
        source, directory = self._inventory.source, self._workspace.directory
        candidates = self._newest_first()
        # Trainer's load_best_model_at_end and Lightning's best_model_path lead to these when training ends.
        for best_name in (chosen.best, *chosen.also_best):
            best = next((c for c in candidates if c.name == best_name), None)
            if best and not is_there(directory / best.name):
                try:
                    self._put_in_place(best)
                except MilepostError as error:
                    self._result.warnings.append(f"the trainer's best checkpoint was not restored: {error}")
        # A manifest must not have any other file of the run replaced.
        recorded = {n: kind for n, kind in (candidates[0].pointers | chosen.pointers).items() if is_pointer_name(n)}
        preparation = self._preparation(chosen, recorded | source.pointers.to_latest)
        self._result.warnings += preparation.warnings
        for name in () if beside_a_trainer else preparation.aside:
            self._move_aside(name)
        staged = self._workspace.path / "pointer"
        for name, original in () if beside_a_trainer and preparation.aside else preparation.copies.items():
            remove(staged)
            copy_into_place(original, directory / name, staged)
        self._aim(preparation.pointers, chosen)

    def _aim(self, pointers: dict[str, PointerKind], chosen: Checkpoint) -> None:
        directory, staged = self._workspace.directory, self._workspace.path / "pointer"
        remove(staged)
        for name, kind in pointers.items():
            aim(directory / name, kind, chosen.name, chosen.step or 0, staged)
        sync_directory(directory)

    def _layout(self, chosen: Checkpoint | None) -> Layout:
        """Of these, only the archive knows it once the source is lost."""
        names = (self._survey.require_source().spec.layout, self._inventory.source.layout, chosen and chosen.layout)
        return next((layout for name in names for layout in FRAMEWORKS if layout.name == name), NUMBERED)

    def _preparation(self, chosen: Checkpoint | None, pointers: dict[str, PointerKind]) -> Preparation:
        source, directory = self._inventory.source, self._workspace.directory
        gone = {path.name for path in self._result.moved_aside}
        complete = {raw.checkpoint.name: raw.checkpoint for raw in source.raws if raw.checkpoint.name not in gone}
        complete |= {chosen.name: chosen} if chosen else {}
        known = {*(checkpoint.name for checkpoint in self._checkpoints), *(found.name for found in source.unfinished)}
        return self._layout(chosen).prepare(Scene(directory, chosen, complete, known, pointers))

    def _check_is_new(self, damage: list[str], starts: list[Start]) -> None:
        inventory = self._inventory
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
            *(f"{c.name}: {_why_unusable(c)}" for c in inventory.checkpoints().values()),
            *(f"{name} points to a checkpoint that is gone" for name in source.pointers.dangling),
            *(
                f"tier {name} has receipts, but no manifests"
                for name, tier in tiers.items()
                if tier.contents.has_receipts
            ),
        ]
        if resumed := [start.checkpoint.name for start in starts if start.checkpoint]:
            fix = f"to begin again, remove {self._where_starts_are()}"
            signs_of_history.append(f"it was resumed from {resumed[-1]} before; {fix}")
        if signs_of_history:
            raise Corrupt(f"no checkpoint can be used, and this is not a new run: {signs_of_history[0]}")
        if self._survey.spec.restore.required:
            raise NotFound("there is no checkpoint to resume from, and spec.restore.required is true")

    def _where_starts_are(self) -> str:
        return str(self._workspace.path / "starts")

    def _move_aside(self, name: str) -> None:
        if is_there(path := self._workspace.directory / name):
            self._result.moved_aside.append(self._workspace.move_aside(path))


def _why_unusable(checkpoint: Checkpoint) -> str:
    if checkpoint.weights_of:
        return "only its weights are left"
    return checkpoint.flaw or ("it has no step" if checkpoint.step is None else "it was abandoned")
