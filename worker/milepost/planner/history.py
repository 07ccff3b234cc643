"""Timelines. Training that goes back to an earlier step starts a new one, and abandons the steps that it repeats."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, takewhile

from milepost.archive.manifest import Checkpoint, Fork, Rollback, Sighting

_MAX_SIGHTINGS = 256


def in_history(checkpoint: Checkpoint) -> bool:
    return checkpoint.step is not None and checkpoint.flaw is None


def position(checkpoint: Checkpoint) -> tuple[int, int]:
    """Checkpoints with the same position are variants of one save: files were added to it, or removed, afterwards."""
    return checkpoint.timeline, checkpoint.step or 0


def oldest_first(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """By timeline and step, the fullest variant last. Those without a step fit in by their save time.

    The run's own files come before all of them, so that the last is still the latest checkpoint.
    """
    ordered = sorted(
        checkpoints,
        key=lambda c: (position(c), not (c.lacks or c.rest_of), c.saved_at, c.file_count, c.changed_at, c.id),
    )
    others = sorted((c for c in ordered if not in_history(c)), key=lambda c: c.saved_at)
    merged = heapq.merge(filter(in_history, ordered), (c for c in others if not c.run_file), key=lambda c: c.saved_at)
    return [*(c for c in others if c.run_file), *merged]


def current_forks(checkpoints: Iterable[Checkpoint], rollbacks: Iterable[Rollback] = ()) -> list[Fork]:
    histories = [*(r.forks for r in rollbacks), *(c.forks for c in checkpoints if in_history(c) and c.forks)]
    return max(histories, key=lambda forks: (len(forks), forks[-1].at), default=[])


def abandoned_by(checkpoint: Checkpoint, forks: Sequence[Fork]) -> Fork | None:
    """The fork since which it has not led to the newest timeline, if it does not."""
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
    """Whether the trainer only ever saves one step, under one name, as with `G_2333333.pth`.

    Its saves are then versions of one checkpoint, to which the keep rules apply, and not returns to an earlier step.
    """
    names = {(c.name, c.step) for c in checkpoints if in_history(c)}
    steps = {*(step for _, step in names), *(fork.step for fork in forks)}
    return len(forks) > 1 and len(names) == len(steps) == 1 and not any(fork.rollback for fork in forks)


def saves(checkpoints: Collection[Checkpoint], forks: Sequence[Fork]) -> list[Checkpoint]:
    """Those that lead to the latest one, oldest first, whether they are whole or weights only."""
    return oldest_first(c for c in checkpoints if in_history(c) and not abandoned_by(c, forks))


def lineage(checkpoints: Collection[Checkpoint], forks: Sequence[Fork]) -> list[Checkpoint]:
    """Those of the saves that can be resumed from."""
    return [checkpoint for checkpoint in saves(checkpoints, forks) if checkpoint.resumable]


def lacking_since(saves: Sequence[Checkpoint]) -> Checkpoint | None:
    """The trainer's newest save, if that lacks state, such as the optimizer's, and so is not the latest checkpoint."""
    latest = next((c for c in reversed(saves) if c.resumable), None)
    later = (c for c in saves if latest is None or _comes_after(c, latest))
    return max((c for c in later if c.lacks and not c.weights_of), key=lambda c: c.saved_at, default=None)


def _comes_after(save: Checkpoint, other: Checkpoint) -> bool:
    if save.is_overwritten:  # Its step may be in a file that the save did not reach.
        return position(save) >= position(other) and save.changed_at > other.changed_at
    return position(save) > position(other) and save.saved_at >= other.saved_at


def reconcile(checkpoints: Iterable[Checkpoint], rollbacks: Iterable[Rollback] = ()) -> list[Checkpoint]:
    """Start the timelines that these checkpoints show, and move each to the one in which it was saved.

    A save shows that training went back if it appeared after another had been archived, and did not pass its step.
    That is usually found before it is archived, but not if the tier that held the other one was out of reach.
    """
    result = list(checkpoints)
    forks = current_forks(result, rollbacks)
    while True:
        result = [_on_its_timeline(c, forks) if in_history(c) else c for c in result]
        # A save that cannot be resumed from neither takes training forward nor shows that it went back.
        whole = (c for c in result if in_history(c) and not c.lacks and len(c.forks) == len(forks))
        seen = sorted(whole, key=lambda c: c.seen_until)
        horizons, highest = [c.seen_until for c in seen], list(accumulate((c.step or 0 for c in seen), max))
        # A file that is overwritten may record only its epoch, and be saved several times in one.
        repeats = [
            c
            for c in seen
            if (earlier := bisect_left(horizons, c.saved_at))
            and (c.step or 0) + c.is_overwritten <= highest[earlier - 1]
        ]
        at = min((c.saved_at for c in repeats), default=None)
        if at is None or (forks and at <= forks[-1].at):
            return result
        forks = [*forks, Fork(step=min(c.step or 0 for c in repeats), at=at)]


def _on_its_timeline(checkpoint: Checkpoint, forks: list[Fork]) -> Checkpoint:
    begun = list(takewhile(lambda fork: fork.at <= checkpoint.saved_at, forks))
    return checkpoint.model_copy(update={"forks": begun}) if len(begun) > len(checkpoint.forks) else checkpoint


def place(
    new: Sequence[Checkpoint],
    archived: Collection[Checkpoint],
    file_times: Mapping[str, Collection[float]],
    rollbacks: Collection[Rollback] = (),
) -> list[Checkpoint]:
    """Give each checkpoint that is not archived yet its timeline. `file_times` has the mtimes in each, by id.

    Among saves that are first seen together the steps decide, since a copy may have shuffled their mtimes.
    """
    if not new:
        return []
    forks, sightings = current_forks(archived, rollbacks), defaultdict(list)
    for c in filter(in_history, archived):
        for sighting in (*c.seen, Sighting(c.step or 0, c.saved_at, c.sample)):
            sightings[sighting.step].append(sighting)

    def first_saved(c: Checkpoint) -> float:
        """A save that has been copied, touched or added to is not a new one."""
        for seen in sorted(sightings.get(c.step or 0, ()), reverse=True):
            is_abandoned = any(fork.at > seen.saved_at and fork.step <= seen.step for fork in forks)
            if seen.saved_at in file_times.get(c.id, ()) or (seen.sample == c.sample and not is_abandoned):
                return seen.saved_at
        return c.saved_at

    dated = [c.model_copy(update={"saved_at": first_saved(c)}) for c in new]
    together = max(c.saved_at for c in dated)
    placed = reconcile([*(c.model_copy(update={"seen_until": together}) for c in dated), *archived], rollbacks)[
        : len(new)
    ]
    newest = {c.timeline: c.saved_at for c in sorted(placed, key=lambda c: c.saved_at)}
    seen = [Sighting(c.step or 0, c.saved_at, c.sample) for c in oldest_first(filter(in_history, placed))][
        -_MAX_SIGHTINGS:
    ]
    return [
        c.model_copy(
            update={"seen_until": max(given.seen_until, newest[c.timeline]), "seen": seen if len(new) > 1 else []}
        )
        for c, given in zip(placed, new, strict=True)
    ]
