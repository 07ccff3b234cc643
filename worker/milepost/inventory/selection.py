"""Picks one checkpoint by name, id, step or time."""

from collections.abc import Collection
from dataclasses import dataclass

from milepost.errors import Conflict, Invalid, MilepostError, NotFound
from milepost.format.annotations import Annotation
from milepost.format.manifest import Checkpoint, Rollback
from milepost.layouts import roles
from milepost.planner import history
from milepost.planner.ownership import RunFilter, run_filter_for
from milepost.repository.contents import Contents, Copy
from milepost.units import format_time


@dataclass(frozen=True)
class Selector:
    """What a user asks for with `--name`, `--id`, `--step` or `--as-of`. With nothing set, it means the latest."""

    name: str | None = None
    id: str | None = None
    """The id, or its first characters."""
    step: int | None = None
    as_of: float | None = None

    @property
    def is_default(self) -> bool:
        return self == Selector()

    def pick(
        self,
        checkpoints: Collection[Checkpoint],
        rollbacks: Collection[Rollback],
        unreadable: dict[str, MilepostError],
        where: str,
    ) -> Checkpoint:
        """Picks the newest matching checkpoint that was not abandoned. `where` names the place in errors.

        A compact archive is picked only if the whole checkpoint is gone, and weights alone only if both are.
        """
        matching = history.oldest_first(filter(self._matches, checkpoints))
        if not self.id:  # One that cannot be resumed from is picked only if nothing else matches.
            named = [c for c in matching if not c.rest_of and (self.name or not c.run_file)]
            matching = [c for c in named if not (c.lacks or c.run_file)] or named
        if self.is_default:  # A `best` model is often saved last, but from older weights.
            matching = [c for c in matching if c.step is not None or not roles.BEST.search(c.name)] or matching
        if self.id and len(matching) > 1:
            raise Invalid(f"--id {self.id} matches {len(matching)} checkpoints; give more of it")
        # An archive that cannot be read may be the very one that is meant.
        known = {checkpoint.id for checkpoint in checkpoints}
        for id_, error in unreadable.items():
            if id_ not in known and id_.startswith(self.id or "") and (self.is_default or not matching):
                raise type(error)(f"{error}" + "; pick another with --name or --step" * bool(matching))
        if matching and self.is_default:
            newest, matching = matching[-1], [checkpoint for checkpoint in matching if not checkpoint.weights_of]
            if not matching:  # Not NotFound, which would tell a trainer to start from zero.
                raise Conflict(f"{where} holds only weights, so none is the latest; pick one, such as {newest.name}")
        if matching:
            # Ignore rollbacks: a checkpoint that was abandoned later was still current at the time that is asked for.
            forks = [] if self.as_of else history.current_forks(checkpoints, rollbacks)
            picked = min(reversed(matching), key=lambda c: (bool(c.flaw), history.is_abandoned(c, forks)))
            variants = (c for c in reversed(matching) if history.position(c) == history.position(picked))
            return next((c for c in variants if c.resumable), picked) if picked.weights_of else picked
        if not checkpoints:
            raise NotFound(f"{where} holds no checkpoint")
        if self.is_default:
            names = ", ".join(sorted({checkpoint.name for checkpoint in checkpoints})[:5])
            raise NotFound(f"{where} holds no checkpoint, only the run's own files; pick one with --name: {names}")
        names = ", ".join(list(dict.fromkeys(c.name for c in history.oldest_first(checkpoints)))[-5:])
        raise NotFound(f"{where} holds no checkpoint {self._wanted()}; its newest are {names}")

    def pick_preferring(
        self,
        view: RunFilter,
        checkpoints: Collection[Checkpoint],
        rollbacks: Collection[Rollback],
        unreadable: dict[str, MilepostError],
        where: str,
        annotations: Collection[Annotation] = (),
    ) -> Checkpoint:
        """Picks from this run's checkpoints. Another source's is picked only by id, or if none of ours matches."""
        own = list(filter(view.has, checkpoints))
        if not (self.is_default or (not self.id and any(map(self._matches, own)))):
            return self.pick(checkpoints, rollbacks, unreadable, where)
        picked = self.pick(own, rollbacks := list(filter(view.has, rollbacks)), unreadable, where)
        forks = history.current_forks(own, rollbacks)
        if self.is_default and (last := history.thinned_after(picked, own, forks, annotations)):
            fix = f"pick that, or an earlier one such as {picked.name}"
            raise Conflict(f"the run ended with {last.name}, of which {where} holds only the weights; {fix}")
        return picked

    def pick_copy(self, contents: Contents, where: str) -> Copy:
        """Picks from the archives in one store."""
        view = run_filter_for(contents.source_records)
        held = contents.checkpoints()
        picked = self.pick_preferring(view, held, contents.rollbacks, contents.unreadable, where, contents.annotations)
        return contents.copies[picked.id]

    def _matches(self, checkpoint: Checkpoint) -> bool:
        return (
            self.name in (None, checkpoint.name)
            and self.step in (None, checkpoint.step)
            and checkpoint.id.startswith(self.id or "")
            # Times are shown to the second, so one that is pasted from a listing must match its checkpoint.
            and (self.as_of is None or checkpoint.saved_at // 1 <= self.as_of)
        )

    def _wanted(self) -> str:
        time = None if self.as_of is None else format_time(self.as_of)
        parts = {"named": self.name, "with id": self.id, "of step": self.step, "saved by": time}
        return " ".join(f"{label} {value}" for label, value in parts.items() if value is not None)
