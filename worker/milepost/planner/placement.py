"""Gives each new save its timeline. Contents and steps decide, since anyone can change a file's time.

1. A save that has been seen before keeps its time and its timeline, however it has been copied, touched or edited.
2. A save with a higher step than the latest goes on from that, unless it is a copy of an older one.
3. Any other starts a timeline only if it is newer than the latest and the trainer has evidently gone back: it has
   saved a known step with other contents, or the latest has been removed or overwritten in the source.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from milepost.format.identities import FOR_EVER
from milepost.format.manifest import OPTIMIZER_SAMPLE, Checkpoint, Fork, ObservedSave, Rollback, checkpoint_id
from milepost.layouts import roles
from milepost.layouts.names import ranks_in, series
from milepost.planner import history
from milepost.planner.history import is_same_bytes, is_same_files

_RECENT_SAVES, _MOST_SAVES = 32, 128
"""A manifest records this many of the newest saves, and those in the source up to the second number."""
_MANIFESTS_READ, _FILES_COMPARED = 8, 4


def place(
    new: Sequence[Checkpoint],
    archived: Collection[Checkpoint],
    rollbacks: Collection[Rollback],
    file_times: Mapping[str, Collection[float]],
    in_source: Collection[Checkpoint],
) -> list[Checkpoint]:
    """For the saves that a source has and no tier does. `in_source` has the others there, and `file_times` is by id."""
    if not new:
        return []
    placement = _Placement(archived, rollbacks, history.current_forks(archived, rollbacks))
    return placement.place(new, file_times, in_source, is_asked_for=False)


def place_alone(
    save: Checkpoint,
    archived: Collection[Checkpoint],
    rollbacks: Collection[Rollback],
    file_times: Collection[float],
) -> Checkpoint:
    """For a save that is written straight into a store. It is compared with the saves of its own series.

    The first of a series is compared with the earlier steps of any, unless it is named as a result, such as `best`.
    Since the save is handed over on purpose, a lower step is evidence enough that training went back.
    """
    alike = [checkpoint for checkpoint in archived if _series(checkpoint.name) == _series(save.name)]
    forks = history.current_forks(archived, rollbacks)
    if not (history.saves(alike, forks) or _is_a_result(save.name)):
        of_its_rank = [c for c in archived if ranks_in(c.name) == ranks_in(save.name) and not _is_a_result(c.name)]
        alike = [checkpoint for checkpoint in of_its_rank if checkpoint.step != save.step]
    placement = _Placement(alike, rollbacks, forks)
    placement.since = placement.latest.seen_until if placement.latest else 0
    return placement.place([save], {save.id: file_times}, (), is_asked_for=True)[0]


def observed(checkpoints: Iterable[Checkpoint]) -> list[ObservedSave]:
    return [
        ObservedSave(c.step or 0, c.saved_at, c.sample, c.timeline, c.file_samples[:_FILES_COMPARED])
        for c in checkpoints
        if history.in_history(c)
    ]


def _is_alike(known: ObservedSave, save: ObservedSave | Checkpoint) -> bool:
    """Whether it is the known save, even if converted: training would have changed the optimizer's state."""
    earlier, later = known.file_samples, save.file_samples
    before, after = ({s for s in samples if s.startswith(OPTIMIZER_SAMPLE)} for samples in (earlier, later))
    is_converted = bool(before and later) and (before <= after or not after)
    return is_same_bytes(known, save) or is_same_files(earlier, later) or is_converted


def on_record(archived: Collection[Checkpoint], rollbacks: Collection[Rollback]) -> list[ObservedSave]:
    """Every save that the archives and the rollbacks know of, in the order of timeline and step."""
    forks = history.current_forks(archived, rollbacks)
    found = [*observed(archived), *(save for rollback in rollbacks for save in rollback.observed)]
    for checkpoint in heapq.nlargest(_MANIFESTS_READ, archived, key=history.position):
        found += checkpoint.observed
        for step, at, sample in checkpoint.seen:
            found.append(ObservedSave(step, at, sample, 1 + sum(fork.at <= at for fork in forks), []))
    return _distinct(found)


class _Placement:
    def __init__(self, archived: Collection[Checkpoint], rollbacks: Collection[Rollback], forks: list[Fork]) -> None:
        self._forks, self._record = forks, on_record(archived, rollbacks)
        self._by_step: dict[int, list[ObservedSave]] = defaultdict(list)
        for save in self._record:
            self._by_step[save.step].append(save)
        self.latest = next((c for c in reversed(history.saves(archived, forks)) if not c.lacks), None)
        self.since = 0.0
        """A save that is older than this, or than the latest, was there already."""

    def place(
        self,
        new: Sequence[Checkpoint],
        file_times: Mapping[str, Collection[float]],
        in_source: Collection[Checkpoint],
        is_asked_for: bool,
    ) -> list[Checkpoint]:
        placed = {save.id: save for save in new if not history.in_history(save)}
        # If the source has nothing as far on as the latest, a save that turns up there may be the trainer's newest.
        steps = [save.step or 0 for save in (*in_source, *new) if history.in_history(save)]
        is_behind = not is_asked_for and self.latest and max(steps, default=0) < (self.latest.step or 0)
        not_before = _just_after(self.latest) if self.latest and is_behind else -FOR_EVER
        for save in (save for save in new if save.id not in placed):
            if original := None if is_asked_for else self._original_of(save):
                lacks = f"it is a copy of step {original.step}; to go back there, roll back"
                copy = save.replace(lacks=lacks, id=checkpoint_id(save.id, "lacks"))
                placed[save.id] = self._put(copy, _timeline_of(save.step or 0, self._forks), save.changed_at)
            elif known := self._recognise(save, file_times.get(save.id, ()), new):
                is_untouched = known.saved_at in file_times.get(save.id, ())
                at = known.saved_at if is_untouched else max(known.saved_at, not_before)
                placed[save.id] = self._put(save, known.timeline, at)
        present = {history.position(save) for save in (*in_source, *placed.values())}
        unknown = sorted((save for save in new if save.id not in placed), key=lambda save: save.saved_at)
        # A step is only saved again if training had passed it before these saves, and if their times can be believed.
        passed, passed_at = (self.latest.step or 0, self.latest.saved_at) if self.latest else (-1, 0)
        has_clock_stepped = any((save.step or 0) > passed and save.saved_at < passed_at for save in unknown)
        for save in unknown:
            step, at, latest = save.step or 0, save.saved_at, self.latest
            if latest and step <= (latest.step or 0) and not (save.lacks or self._copied_by(save)):
                is_saved_again = step <= passed and any(map(self._is_on_the_line, self._by_step[step]))
                is_a_version = save.is_overwritten and step == latest.step
                has_lost_its_lead = history.position(latest) not in present and self._would_be_known(step)
                has_gone_back = is_asked_for or is_saved_again or has_lost_its_lead or save.name == latest.name
                if has_gone_back and at > max(latest.saved_at, self.since) and not (is_a_version or has_clock_stepped):
                    self._forks, self.latest = [*self._forks, Fork(step=step, at=at)], None
                elif is_saved_again or is_behind or save.name == latest.name:  # It is newer, whatever its time says.
                    at = max(at, _just_after(latest))
            placed[save.id] = self._put(save, _timeline_of(step, self._forks), at)
            present.add(history.position(placed[save.id]))
        return self._with_the_record([placed[save.id] for save in new], in_source)

    def _original_of(self, save: Checkpoint) -> ObservedSave | None:
        """The save that this is a copy of under a higher number, if training has gone on from that."""
        latest = self.latest
        if latest is None or save.lacks or save.is_overwritten or (save.step or 0) <= (latest.step or 0):
            return None
        older = (s for s in self._copied_by(save) if s.file_samples and s.step < (latest.step or 0))
        return None if is_same_bytes(latest, save) else next(older, None)

    def _copied_by(self, save: Checkpoint) -> list[ObservedSave]:
        return [known for known in self._record if is_same_bytes(known, save)]

    def _may_be_repeated(self, known: ObservedSave, new: Sequence[Checkpoint]) -> bool:
        """Training that is deterministic saves the very same bytes again after a rollback, until it diverges."""
        forks = [fork for fork in self._forks[known.timeline - 1 :] if fork.rollback]
        if self._is_on_the_line(known) or not forks:
            return False
        since = [*(s for s in self._record if s.timeline == len(self._forks) + 1), *observed(new)]
        return all(
            any(
                _is_alike(earlier, save) for earlier in self._by_step[save.step] if earlier.timeline <= len(self._forks)
            )
            for save in since
            if self._forks[-1].step <= save.step <= known.step
        )

    def _recognise(
        self, save: Checkpoint, file_times: Collection[float], new: Sequence[Checkpoint]
    ) -> ObservedSave | None:
        for known in reversed(self._by_step[save.step or 0]):
            if known.saved_at in file_times or (_is_alike(known, save) and not self._may_be_repeated(known, new)):
                same = (
                    s for s in self._by_step[known.step] if (s.timeline, s.sample) == (known.timeline, known.sample)
                )
                return min(same, key=lambda one: one.saved_at)
        return None

    def _put(self, save: Checkpoint, timeline: int, at: float) -> Checkpoint:
        save = save.replace(forks=self._forks[: timeline - 1], saved_at=at)
        is_ahead = self.latest is None or history.position(save) > history.position(self.latest)
        if is_ahead and not save.lacks and not history.abandoned_by(save, self._forks):
            self.latest = save
        return save

    def _is_on_the_line(self, save: ObservedSave) -> bool:
        return save.timeline == _timeline_of(save.step, self._forks)

    def _would_be_known(self, step: int) -> bool:
        """Whether the record reaches back to this step, so that a save there cannot be a copy of a forgotten one."""
        recent = heapq.nlargest(_RECENT_SAVES, {save.step for save in self._record if self._is_on_the_line(save)})
        return bool(recent) and step > recent[-1]

    def _with_the_record(self, placed: list[Checkpoint], in_source: Collection[Checkpoint]) -> list[Checkpoint]:
        saves = _distinct([*self._record[-_RECENT_SAVES:], *observed(in_source), *observed(placed)])
        facts = {
            "observed": saves[-_MOST_SAVES:],
            "follows": max((save.saved_at for save in self._record), default=0),
            "seen_until": max(max(save.saved_at, save.seen_until) for save in placed),
        }
        return [save.replace(**facts) for save in placed]


def _just_after(latest: Checkpoint) -> float:
    return max(latest.saved_at, latest.follows) + 0.001


def _timeline_of(step: int, forks: Sequence[Fork]) -> int:
    """The timeline on which the newest one passed this step."""
    timeline = len(forks) + 1
    while timeline > 1 and step < (fork := forks[timeline - 2]).step:
        timeline = max(1, min(fork.parent or timeline, timeline - 1))
    return timeline


def _distinct(saves: Iterable[ObservedSave]) -> list[ObservedSave]:
    by_identity = {(save.timeline, save.step, save.saved_at, save.sample): save for save in saves}
    return [by_identity[key] for key in sorted(by_identity)]


def _is_a_result(name: str) -> bool:
    return bool(roles.BEST_OR_FINAL.search(name) or roles.RESULT.search(re.split(r"[=\d]", name)[0]))


def _series(name: str) -> tuple[str, list[str], bool]:
    """Each rank's files are a series of their own. Lightning adds `-v1` to a name that is taken."""
    return series(re.sub(r"-v\d+(?=\.ckpt$)", "", name)), ranks_in(name), _is_a_result(name)
