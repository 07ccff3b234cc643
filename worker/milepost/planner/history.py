"""Timelines. Training that goes back to an earlier step starts a new one, and abandons the steps that it repeats."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from milepost.archive.manifest import Checkpoint, Fork


def in_history(checkpoint: Checkpoint) -> bool:
    return checkpoint.step is not None and checkpoint.flaw is None


def position(checkpoint: Checkpoint) -> tuple[int, int]:
    """Checkpoints with the same position are variants of one save: files were added to it, or removed, afterwards."""
    return checkpoint.timeline, checkpoint.step or 0


def oldest_first(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """By timeline and step, with the fullest variant last. Those without a step fit in by their save time."""
    ordered = sorted(checkpoints, key=lambda c: (position(c), c.saved_at, c.original_bytes, c.id))
    others = sorted((c for c in ordered if not in_history(c)), key=lambda c: c.saved_at)
    return list(heapq.merge(filter(in_history, ordered), others, key=lambda c: c.saved_at))


def current_forks(checkpoints: Iterable[Checkpoint]) -> list[Fork]:
    return max((c.forks for c in checkpoints if in_history(c)), key=len, default=[])


def abandoned_by(checkpoint: Checkpoint, forks: Sequence[Fork]) -> Fork | None:
    return next((fork for fork in forks[len(checkpoint.forks) :] if fork.step <= (checkpoint.step or 0)), None)


def lineage(checkpoints: Collection[Checkpoint], forks: Sequence[Fork]) -> list[Checkpoint]:
    """The saves that lead to the latest one, oldest first."""
    return oldest_first(c for c in checkpoints if in_history(c) and not abandoned_by(c, forks))


def place(new: Sequence[Checkpoint], archived: Collection[Checkpoint]) -> list[Checkpoint]:
    """Give each checkpoint that is not archived yet its timeline.

    Among saves that are first seen together the steps decide, since a copy may have shuffled their mtimes. Only one
    that appears after an archived checkpoint, without passing its step, shows that training went back.
    """
    if not new:
        return []
    forks = current_forks(archived)
    past = lineage(archived, forks)
    by_time = {(c.step, c.saved_at): c for c in archived if in_history(c)}
    by_content = {(c.step, c.sample): c for c in past}
    twins = {c.id: by_time.get((c.step, c.saved_at)) or by_content.get((c.step, c.sample)) for c in new}
    saves = [c for c in new if in_history(c) and not twins[c.id]]

    if past:
        seen_until = max(c.seen_until for c in past if c.timeline == past[-1].timeline)
        if repeats := [c for c in saves if c.saved_at > seen_until and position(c)[1] <= position(past[-1])[1]]:
            forks = [*forks, Fork(step=min(position(c)[1] for c in repeats), at=min(c.saved_at for c in repeats))]

    own_forks = {c.id: list(takewhile(lambda fork: fork.at <= c.saved_at, forks)) for c in saves}  # noqa: B023
    newest = {len(own_forks[c.id]): c.saved_at for c in sorted(saves, key=lambda c: c.saved_at)}

    def placed(c: Checkpoint) -> Checkpoint:
        if twin := twins[c.id]:
            return c.model_copy(update={"forks": twin.forks, "saved_at": twin.saved_at, "seen_until": twin.seen_until})
        if c.id not in own_forks:
            return c
        return c.model_copy(
            update={"forks": own_forks[c.id], "seen_until": max(c.seen_until, newest[len(own_forks[c.id])])}
        )

    return [placed(c) for c in new]
