"""Decides which versions of the run files each tier should hold, and which version belongs with a checkpoint."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from milepost.format.checkpoint import Checkpoint, Fork, RunFile
from milepost.planner import history
from milepost.planner.health.verdicts import Verdicts
from milepost.planner.protections import LAST_GOOD
from milepost.planner.retention import Reasons, select
from milepost.policy.keep import Keep

SHARED = ("last", "copy", "part", "index")
"""The roles of the files that each save overwrites, and that a resume reads."""


def file_of(version: Checkpoint) -> RunFile:
    assert version.run_file
    return version.run_file


def is_numbered(version: Checkpoint) -> bool:
    """Whether each version has a name of its own, as `export-100/` and `export-200/` have."""
    return "#" in file_of(version).slot and file_of(version).slot not in version.paths


def by_slot(versions: Iterable[Checkpoint]) -> dict[str, list[Checkpoint]]:
    """The versions of each run file, oldest first."""
    slots = defaultdict(list)
    for version in sorted(versions, key=lambda version: (version.saved_at, file_of(version).step or 0, version.id)):
        slots[file_of(version).slot].append(version)
    return dict(slots)


class Versions:
    """The known versions of a run's run files. `slots` has each file's versions, oldest first."""

    def __init__(
        self, versions: Collection[Checkpoint], forks: Sequence[Fork], latest: Checkpoint | None, verdicts: Verdicts
    ) -> None:
        self.slots, self._forks = by_slot(versions), forks
        self._diverged = {v.id for v in versions if v.id in verdicts and verdicts[v.id].health == "diverged"}
        self._deleted = set(latest.deleted if latest else ())

    def abandoned_by(self, version: Checkpoint) -> Fork | None:
        """The fork that abandoned the step with which this version was saved, or any since it has diverged."""
        if version.id in self._diverged and self._forks and self._forks[-1].at > version.saved_at:
            return self._forks[-1]
        step = file_of(version).goes_with
        return None if step is None else history.abandoned_by(version.replace(step=step), self._forks)

    @cached_property
    def left_behind(self) -> dict[str, Fork]:
        """The older versions that a fork has abandoned, by id, each with that fork. Copies and pointers are left out.

        They stay as long as abandoned checkpoints do, so a new run in an old directory spares the old final model.
        """
        older = (v for versions in self.slots.values() for v in versions[:-1])
        return {v.id: f for v in older if file_of(v).role not in ("copy", "pointer") and (f := self.abandoned_by(v))}

    def overwritten_since(self, latest: Checkpoint | None) -> list[Checkpoint]:
        """The files such as `last.pt` that hold a later state than the latest checkpoint."""
        newest = (usable[-1] for slot in self.slots if (usable := self.usable(slot)))
        states = (v for v in newest if file_of(v).role == "last" and file_of(v).has_tensors)
        return [version for version in states if latest and version.saved_at > latest.saved_at]

    def usable(self, slot: str) -> list[Checkpoint]:
        return [version for version in self.slots.get(slot, ()) if not self.abandoned_by(version)]

    def current(self) -> list[Checkpoint]:
        """The newest version of each run file that the source had when it was last seen."""
        # A deleted pointer still counts, since a trainer removes a pointer only to make it again.
        newest = (versions[-1] for versions in self.slots.values())
        slots = (file_of(v).slot for v in newest if v.id not in self._deleted or file_of(v).role == "pointer")
        # If every version is abandoned, such as a final model after a rollback, the newest still belongs to the run.
        return [(self.usable(slot) or self.slots[slot])[-1] for slot in slots]

    def saved_with(self, slot: str, checkpoint: Checkpoint) -> Checkpoint | None:
        """The version that goes with the checkpoint's step. Of several, it is the one nearest to it in time."""
        alike = [
            version
            for version in self.slots.get(slot, ())
            if file_of(version).goes_with == checkpoint.step and version.timeline <= checkpoint.timeline
            if not (version.id in self._diverged and self.abandoned_by(version))
            if not is_numbered(version) or file_of(version).is_with_save or file_of(version).step == checkpoint.step
        ]
        return min(alike, key=lambda version: abs(version.saved_at - checkpoint.saved_at), default=None)

    def going_with(self, checkpoints: Iterable[Checkpoint]) -> Reasons:
        """The versions saved with these checkpoints, apart from plain copies, which a resume can make again."""
        newest = (versions[-1] for versions in self.slots.values())
        slots = [file_of(v).slot for v in newest if file_of(v).role in SHARED or file_of(v).targets or is_numbered(v)]
        found = ((self.saved_with(slot, checkpoint), checkpoint) for checkpoint in checkpoints for slot in slots)
        return {v.id: [f"saved with {c.name}"] for v, c in found if v and file_of(v).role != "copy"}

    def wanted(self, keep: Keep | None, checkpoints: Iterable[Checkpoint], now: float) -> Reasons:
        """The versions that a tier should hold, given its keep rules and the checkpoints that it should hold."""
        reasons = self.going_with(checkpoints)
        for slot, versions in self.slots.items():
            usable = self.usable(slot)
            if file_of(versions[-1]).has_tensors and file_of(versions[-1]).role != "copy":
                # A version has no metrics, so `best` would keep them all.
                reasons |= select(keep and keep.without_best(), _numbered(usable), now)
            if usable and usable[-1].id in self._diverged:
                reasons |= {v.id: [LAST_GOOD] for v in [v for v in usable if v.id not in self._diverged][-1:]}
            reasons |= {newest.id: ["the run's own file"] for newest in (*usable[-1:], versions[-1])}
        return reasons


def _numbered(versions: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Gives the versions rising steps on one timeline, so that the keep rules can be applied to them."""
    numbered, step = [], 0
    for version in versions:
        step = max(step + 1, file_of(version).step or 0)
        numbered.append(version.replace(step=step, forks=[]))
    return numbered
