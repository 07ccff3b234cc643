"""Assigns each new save to a timeline. Contents and steps decide, since anyone can change a file's time.

1. A save that has been seen before keeps its time and its timeline, even if it was copied, touched or edited since.
2. A save with a higher step than the latest continues the timeline, unless it is a renamed copy of an older save.
3. Any other save starts a timeline only if it is newer than the latest and training has evidently gone back: a known
   step was saved again with other contents, or the latest was removed or overwritten in the source.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from milepost.format.checkpoint import OPTIMIZER_SAMPLE, Checkpoint, Fork, ObservedSave, Rollback, checkpoint_id
from milepost.format.identities import FOR_EVER
from milepost.layouts import roles
from milepost.layouts.names import ranks_in, series
from milepost.planner import history
from milepost.planner.history import is_same_bytes, is_same_files

_RECENT_SAVES, _MOST_SAVES = 32, 128
"""A manifest's `observed` has the 32 newest saves and those that are in the source, but at most 128."""
_MANIFESTS_READ, _FILES_COMPARED = 8, 4


def place(
    new: Sequence[Checkpoint],
    archived: Collection[Checkpoint],
    rollbacks: Collection[Rollback],
    file_times: Mapping[str, Collection[float]],
    in_source: Collection[Checkpoint],
) -> list[Checkpoint]:
    """Places the `new` saves, which no tier has. `in_source` has the source's others, and `file_times` is by id."""
    if not new:
        return []
    forks = history.current_forks(archived, rollbacks)
    return _Placement(archived, rollbacks, forks, is_explicit=False).place(new, file_times, in_source)


def place_alone(
    save: Checkpoint, archived: Collection[Checkpoint], rollbacks: Collection[Rollback], file_times: Collection[float]
) -> Checkpoint:
    """Places a save that a user or a trainer writes straight into a store, by the saves of its own series of names.

    The first save of a series is compared with the other steps of every series, unless its name is like `best`.
    """
    alike = [checkpoint for checkpoint in archived if _series(checkpoint.name) == _series(save.name)]
    forks = history.current_forks(archived, rollbacks)
    if not (history.saves(alike, forks) or _is_a_result(save.name)):
        of_its_rank = [c for c in archived if ranks_in(c.name) == ranks_in(save.name) and not _is_a_result(c.name)]
        alike = [checkpoint for checkpoint in of_its_rank if checkpoint.step != save.step]
    return _Placement(alike, rollbacks, forks, is_explicit=True).place([save], {save.id: file_times}, ())[0]


def observed(checkpoints: Iterable[Checkpoint]) -> list[ObservedSave]:
    return [
        ObservedSave(c.step or 0, c.saved_at, c.sample, c.timeline, c.file_samples[:_FILES_COMPARED])
        for c in checkpoints
        if history.in_history(c)
    ]


def _is_alike(known: ObservedSave, save: ObservedSave | Checkpoint) -> bool:
    """Whether `save` is the known save, perhaps converted. More training would have changed the optimizer state."""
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
    """Places one batch of saves. With `is_explicit`, a lower step alone shows that training went back."""

    def __init__(
        self, archived: Collection[Checkpoint], rollbacks: Collection[Rollback], forks: list[Fork], is_explicit: bool
    ) -> None:
        self._forks, self._known, self._is_explicit = forks, on_record(archived, rollbacks), is_explicit
        self._by_step: dict[int, list[ObservedSave]] = defaultdict(list)
        for save in self._known:
            self._by_step[save.step].append(save)
        self._latest = next((c for c in reversed(history.saves(archived, forks)) if not c.lacks), None)
        self._seen_until = self._latest.seen_until if self._latest and is_explicit else 0

    def place(
        self, new: Sequence[Checkpoint], file_times: Mapping[str, Collection[float]], in_source: Collection[Checkpoint]
    ) -> list[Checkpoint]:
        # If the source has nothing as far on as the latest, a save that turns up there may be the trainer's newest.
        highest = max((save.step or 0 for save in (*in_source, *new) if history.in_history(save)), default=0)
        is_behind = bool(not self._is_explicit and self._latest and highest < (self._latest.step or 0))
        placed = {save.id: save for save in new if not history.in_history(save)}
        placed |= dict(self._place_known(new, file_times, is_behind))
        present = {history.position(save) for save in (*in_source, *placed.values())}
        placed |= dict(self._place_unknown([save for save in new if save.id not in placed], present, is_behind))
        return self._with_observed([placed[save.id] for save in new], in_source)

    def _place_known(
        self, new: Sequence[Checkpoint], file_times: Mapping[str, Collection[float]], is_behind: bool
    ) -> Iterator[tuple[str, Checkpoint]]:
        """Places the saves that have been seen before, and renamed copies of those. Yields each with its former id."""
        not_before = _just_after(self._latest) if self._latest and is_behind else -FOR_EVER
        for save in filter(history.in_history, new):
            times = file_times.get(save.id, ())
            if original := self._original_of(save):
                lacks = f"it is a copy of step {original.step}; to go back there, roll back"
                copy = save.replace(lacks=lacks, id=checkpoint_id(save.id, "lacks"))
                yield save.id, self._put(copy, _timeline_of(save.step or 0, self._forks), save.changed_at)
            elif known := self._recognise(save, times, new):
                at = known.saved_at if known.saved_at in times else max(known.saved_at, not_before)
                yield save.id, self._put(save, known.timeline, at)

    def _place_unknown(
        self, saves: Sequence[Checkpoint], present: set[tuple[int, int]], is_behind: bool
    ) -> Iterator[tuple[str, Checkpoint]]:
        """Places the saves that are really new, oldest first. `present` has the positions that are in the source."""
        passed, passed_at = (self._latest.step or 0, self._latest.saved_at) if self._latest else (-1, 0)
        # A higher step with an earlier time shows that the clock stepped back, so no time here can start a timeline.
        has_clock_stepped = any((save.step or 0) > passed and save.saved_at < passed_at for save in saves)
        for save in sorted(saves, key=lambda save: save.saved_at):
            step, at, latest = save.step or 0, save.saved_at, self._latest
            if latest and step <= (latest.step or 0) and not (save.lacks or self._with_same_bytes(save)):
                is_known_step = step <= passed and any(map(self._is_in_lineage, self._by_step[step]))
                is_saved_again = is_known_step or save.name == latest.name
                if not has_clock_stepped and self._starts_timeline(save, latest, is_saved_again, present):
                    self._forks, self._latest = [*self._forks, Fork(step=step, at=at)], None
                elif is_saved_again or is_behind:  # The save is newer than the latest, whatever its time says.
                    at = max(at, _just_after(latest))
            yield save.id, (placed := self._put(save, _timeline_of(step, self._forks), at))
            present.add(history.position(placed))

    def _starts_timeline(
        self, save: Checkpoint, latest: Checkpoint, is_saved_again: bool, present: set[tuple[int, int]]
    ) -> bool:
        """Whether a new save whose step is not above the latest's shows that training went back."""
        is_a_version = save.is_overwritten and save.step == latest.step
        if is_a_version or save.saved_at <= max(latest.saved_at, self._seen_until):
            return False
        is_latest_gone = history.position(latest) not in present and self._would_be_known(save.step or 0)
        return self._is_explicit or is_saved_again or is_latest_gone

    def _original_of(self, save: Checkpoint) -> ObservedSave | None:
        """The save from before the latest that `save` is a copy of, if the copy has a step above the latest's."""
        latest = None if self._is_explicit else self._latest
        if latest is None or save.lacks or save.is_overwritten or (save.step or 0) <= (latest.step or 0):
            return None
        older = (s for s in self._with_same_bytes(save) if s.file_samples and s.step < (latest.step or 0))
        return None if is_same_bytes(latest, save) else next(older, None)

    def _with_same_bytes(self, save: Checkpoint) -> list[ObservedSave]:
        return [known for known in self._known if is_same_bytes(known, save)]

    def _may_be_repeated(self, known: ObservedSave, new: Sequence[Checkpoint]) -> bool:
        """Whether deterministic training may have produced this abandoned save again after a rollback.

        It may if every save since the last fork, up to this step, matches a save of an earlier timeline.
        """
        forks = self._forks
        if self._is_in_lineage(known) or not any(fork.rollback for fork in forks[known.timeline - 1 :]):
            return False
        since = [*(s for s in self._known if s.timeline == len(forks) + 1), *observed(new)]
        return all(
            any(_is_alike(earlier, save) for earlier in self._by_step[save.step] if earlier.timeline <= len(forks))
            for save in since
            if forks[-1].step <= save.step <= known.step
        )

    def _recognise(self, save: Checkpoint, times: Collection[float], new: Sequence[Checkpoint]) -> ObservedSave | None:
        """The first observation of this save. It is recognised by one of its files' `times`, or by its contents."""
        of_step = self._by_step[save.step or 0]
        for known in reversed(of_step):
            if known.saved_at in times or (_is_alike(known, save) and not self._may_be_repeated(known, new)):
                same = (s for s in of_step if (s.timeline, s.sample) == (known.timeline, known.sample))
                return min(same, key=lambda one: one.saved_at)
        return None

    def _put(self, save: Checkpoint, timeline: int, at: float) -> Checkpoint:
        save = save.replace(forks=self._forks[: timeline - 1], saved_at=at)
        is_ahead = self._latest is None or history.position(save) > history.position(self._latest)
        if is_ahead and not save.lacks and not history.abandoned_by(save, self._forks):
            self._latest = save
        return save

    def _is_in_lineage(self, save: ObservedSave) -> bool:
        return save.timeline == _timeline_of(save.step, self._forks)

    def _would_be_known(self, step: int) -> bool:
        """Whether the known saves reach back past this step, so a save there cannot be a copy of a forgotten one."""
        recent = heapq.nlargest(_RECENT_SAVES, {save.step for save in self._known if self._is_in_lineage(save)})
        return bool(recent) and step > recent[-1]

    def _with_observed(self, placed: list[Checkpoint], in_source: Collection[Checkpoint]) -> list[Checkpoint]:
        """Adds what later placements will need to know of the saves so far."""
        saves = _distinct([*self._known[-_RECENT_SAVES:], *observed(in_source), *observed(placed)])[-_MOST_SAVES:]
        follows = max((save.saved_at for save in self._known), default=0)
        seen_until = max(max(save.saved_at, save.seen_until) for save in placed)
        return [save.replace(observed=saves, follows=follows, seen_until=seen_until) for save in placed]


def _just_after(latest: Checkpoint) -> float:
    return max(latest.saved_at, latest.follows) + 0.001


def _timeline_of(step: int, forks: Sequence[Fork]) -> int:
    """The timeline to which this step belongs in the history that leads to the newest timeline."""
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
    """A key for the save's series. Each rank's files are one series, and Lightning's `-v1` suffix is ignored."""
    return series(re.sub(r"-v\d+(?=\.ckpt$)", "", name)), ranks_in(name), _is_a_result(name)
