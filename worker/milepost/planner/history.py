"""Orders checkpoints by timeline. Going back to an earlier step starts a timeline, and abandons the later steps."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from itertools import filterfalse

from milepost.format.annotations import Annotation
from milepost.format.checkpoint import Checkpoint, Fork, ObservedSave, Rollback

_EXACT = (23, 23)


def in_history(checkpoint: Checkpoint) -> bool:
    return checkpoint.step is not None and checkpoint.flaw is None


def position(checkpoint: Checkpoint) -> tuple[int, int]:
    """The timeline and step. Checkpoints with the same position are variants of one save, with more or fewer files."""
    return len(checkpoint.forks) + 1, checkpoint.step or 0


def oldest_first(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Sorts by timeline and step, with a save's fullest exact variant last. Flawed or stepless saves fit in by time.

    Run files come first, so that the last item is never a run file if there is a checkpoint.
    """
    ordered = sorted(checkpoints, key=_sort_key)
    if not (others := sorted(filterfalse(in_history, ordered), key=lambda c: c.saved_at)):
        return ordered
    merged = heapq.merge(filter(in_history, ordered), (c for c in others if not c.run_file), key=lambda c: c.saved_at)
    return [*(c for c in others if c.run_file), *merged]


def _sort_key(c: Checkpoint) -> tuple[object, ...]:
    bits = (c.precision.master_bits, c.precision.moment_bits) if c.precision else _EXACT
    return len(c.forks), c.step or 0, not (c.lacks or c.rest_of), bits, c.saved_at, c.file_count, c.changed_at, c.id


def current_forks(checkpoints: Iterable[Checkpoint], rollbacks: Iterable[Rollback] = ()) -> list[Fork]:
    histories = [*(r.forks for r in rollbacks), *(c.forks for c in checkpoints if c.forks and in_history(c))]
    return max(histories, key=lambda forks: (len(forks), forks[-1].at), default=[])


def abandoned_by(checkpoint: Checkpoint, forks: Sequence[Fork]) -> Fork | None:
    """The fork that cut the checkpoint off from the newest timeline, or None if it still leads there."""
    culprit = None
    for count in range(len(forks), len(checkpoint.forks), -1):
        if _leads_to(checkpoint, forks[:count]):
            break
        culprit = forks[count - 1]
    return culprit


def is_abandoned(checkpoint: Checkpoint, forks: Sequence[Fork]) -> bool:
    return in_history(checkpoint) and abandoned_by(checkpoint, forks) is not None


def _leads_to(checkpoint: Checkpoint, forks: Sequence[Fork]) -> bool:
    timeline = len(forks) + 1
    while timeline > checkpoint.timeline:
        fork = forks[timeline - 2]
        if fork.step <= (checkpoint.step or 0):
            return False
        timeline = min(fork.parent or timeline, timeline - 1)
    return timeline == checkpoint.timeline


def has_one_name(checkpoints: Iterable[Checkpoint], forks: Sequence[Fork]) -> bool:
    """Whether the trainer only ever saves one step under one name, as with `G_2333333.pth`.

    Each save then looks like a return to that step, but the keep rules should treat the saves as one series.
    """
    names = {(c.name, c.step) for c in checkpoints if in_history(c)}
    steps = {*(step for _, step in names), *(fork.step for fork in forks)}
    return len(forks) > 1 and len(names) == len(steps) == 1 and not any(fork.rollback for fork in forks)


def saves(checkpoints: Collection[Checkpoint], forks: Sequence[Fork]) -> list[Checkpoint]:
    """The checkpoints that are not abandoned, oldest first, including those that cannot be resumed from."""
    return oldest_first(c for c in checkpoints if in_history(c) and not (forks and abandoned_by(c, forks)))


def lineage(checkpoints: Collection[Checkpoint], forks: Sequence[Fork]) -> list[Checkpoint]:
    """The checkpoints that are not abandoned and can be resumed from, oldest first."""
    return [checkpoint for checkpoint in saves(checkpoints, forks) if checkpoint.resumable]


def superseded(checkpoints: Collection[Checkpoint]) -> set[str]:
    """The ids of the compact archives whose checkpoint is also there whole, or with more bits."""
    rounded = {c.compact_of for c in checkpoints if c.compact_of}
    resumable = oldest_first(c for c in checkpoints if c.whole_id in rounded and not c.weights_of) if rounded else []
    best = {c.whole_id: c.id for c in resumable}
    return {c.id for c in resumable if c.id != best[c.whole_id]}


def final_weights(saves: Sequence[Checkpoint], annotations: Iterable[Annotation]) -> list[Checkpoint]:
    """The weights-only archives of the newest save, if the run has ever ended with it. `saves` is oldest first."""
    ended_with = {found.checkpoint for found in annotations if found.ending}
    usable = [c for c in saves if not c.lacks] if ended_with else []
    variants = [c for c in usable if position(c) == position(usable[-1])]
    return [c for c in variants if c.weights_of] if any(c.whole_id in ended_with for c in variants) else []


def thinned_after(
    chosen: Checkpoint, checkpoints: Collection[Checkpoint], forks: Sequence[Fork], annotations: Collection[Annotation]
) -> Checkpoint | None:
    """The weights that are all that is left of a finished run's last save, if that is later than `chosen`."""
    if not any(found.ending for found in annotations):
        return None
    ordered = saves(checkpoints, forks)
    weights = next((c for c in final_weights(ordered, annotations) if position(c) > position(chosen)), None)
    has_whole = weights and any(c.resumable and position(c) == position(weights) for c in ordered)
    return None if has_whole else weights


def lacking_since(saves: Sequence[Checkpoint]) -> Checkpoint | None:
    """The newest save after the latest checkpoint that lacks state, such as the optimizer's, if there is one."""
    latest = next((c for c in reversed(saves) if c.resumable), None)
    later = (c for c in saves if latest is None or _comes_after(c, latest))
    return max((c for c in later if c.lacks and not c.weights_of), key=lambda c: c.saved_at, default=None)


def _comes_after(save: Checkpoint, other: Checkpoint) -> bool:
    if save.is_overwritten:  # The step may be in a file that the interrupted save did not get to rewrite.
        return position(save) >= position(other) and save.changed_at > other.changed_at
    return position(save) > position(other) and save.saved_at >= other.saved_at


def is_same_files(earlier: Sequence[str], later: Sequence[str]) -> bool:
    """Whether two saves' file samples differ at most by files that were added or removed."""
    return bool(earlier and later) and (set(earlier) <= set(later) or set(later) <= set(earlier))


def is_same_bytes(one: ObservedSave | Checkpoint, other: ObservedSave | Checkpoint) -> bool:
    """Whether two saves' samples agree. File samples count only if both have them, which older archives do not."""
    has_both = one.file_samples and other.file_samples
    return one.sample == other.sample and (not has_both or is_same_files(one.file_samples, other.file_samples))


def repeated_since(latest: Checkpoint) -> Fork | None:
    """The rollback that began the latest's timeline, if the latest has the same bytes as a save from before it."""
    if not (latest.forks and latest.forks[-1].rollback):
        return None
    earlier = (s for s in latest.observed if s.timeline < latest.timeline and s.step == latest.step)
    return latest.forks[-1] if any(is_same_bytes(save, latest) for save in earlier) else None


def in_doubt(lineage: Sequence[Checkpoint], forks: Sequence[Fork]) -> list[Checkpoint]:
    """The saves with lower steps that are newer than the latest and any rollback. Training may have gone back."""
    if not lineage:
        return []
    latest = lineage[-1]
    since = max(latest.saved_at, latest.follows, *(fork.at for fork in forks if fork.rollback))
    return [c for c in lineage if c.saved_at > since and position(c) < position(latest)]
