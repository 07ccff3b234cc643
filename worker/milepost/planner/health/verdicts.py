"""Gives each checkpoint of a run a verdict, and finds the way back if the newest ones are bad."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from milepost.format.annotations import Annotation, Health
from milepost.format.checkpoint import Checkpoint
from milepost.format.statistics import Statistics
from milepost.planner import history
from milepost.planner.health.symptoms import MeasuredSave, why_diverged, why_suspect

# Losses are noisy, so a checkpoint is compared with the highest value among this many healthy ones.
_RECENT = 3
# Looking for jumps in every save would make each plan of a long history a second slower.
COMPARED_SAVES = 500
_SEVERITY: dict[Health, int] = {"ok": 0, "suspect": 1, "diverged": 2}


class Verdict(NamedTuple):
    """A checkpoint's health. An `ok` has a reason only if a user has set it."""

    health: Health
    reason: str | None = None


_OK = Verdict("ok")
Verdicts = Mapping[str, Verdict]
"""By id. A checkpoint that has not been measured, or has no tensors that Milepost can read, has none."""


class WayBack(NamedTuple):
    """The state of a run whose newest verdict is not `ok`."""

    newest_bad: Checkpoint
    last_good: Checkpoint | None
    kept: list[Checkpoint]
    """What may be the last good one, oldest first: the last that is `ok`, those around it that have no verdict and
    could change that, and the newest that is only suspect."""


def verdicts_of(
    checkpoints: Iterable[Checkpoint],
    annotations: Collection[Annotation],
    measured: Mapping[str, Statistics] | None = None,
) -> dict[str, Verdict]:
    """Judges each save against those before it on its own timeline. `measured` has further statistics, by id.

    The variants of one save, such as Lightning's `last.ckpt` and the numbered file, share their worst verdict.
    """
    statistics = {found.measured: found.statistics for found in annotations if found.statistics} | {**(measured or {})}
    overruled = _overruled(annotations)
    judged: list[tuple[MeasuredSave, Health]] = []
    on_timeline = _Baselines()
    verdicts: dict[str, Verdict] = {}
    timeline, ordered = 1, history.oldest_first(checkpoints)
    # A trainer that only ever saves under one step starts a timeline with each save, and has not gone back.
    is_one_series = history.has_one_name(ordered, history.current_forks(ordered))
    groups = [[*variants] for _, variants in groupby(filter(history.in_history, ordered), history.position)]
    for number, variants in enumerate(groups, -len(groups)):
        saves = [MeasuredSave(c, s) for c in variants if (s := c.statistics or statistics.get(c.id)) and s.totals]
        if variants[0].timeline != timeline and not is_one_series:
            timeline, forks = variants[0].timeline, variants[0].forks
            on_timeline = _Baselines(p for p in judged if not history.abandoned_by(p[0].checkpoint, forks))
        set_by_user = [overruled[c.whole_id] for c in variants if c.whole_id in overruled]
        found = set_by_user or [on_timeline.judge(save, seeks_jumps=number >= -COMPARED_SAVES) for save in saves]
        if verdict := max(found, key=lambda verdict: _SEVERITY[verdict.health], default=None):
            verdicts |= dict.fromkeys((c.id for c in variants), verdict)
            for save in saves[-1:]:
                judged.append((save, verdict.health))
                on_timeline.add(save, verdict.health)
    for c in (c for c in ordered if not history.in_history(c)):  # A final model, for example, is compared with none.
        if c.whole_id in overruled:
            verdicts[c.id] = overruled[c.whole_id]
        elif (own := c.statistics or statistics.get(c.id)) and own.totals:
            verdicts[c.id] = _Baselines().judge(MeasuredSave(c, own))
    return verdicts


def way_back(saves: Sequence[Checkpoint], verdicts: Verdicts) -> WayBack | None:
    """None unless the newest save that has a verdict is suspect or has diverged. `saves` is oldest first.

    One that cannot be resumed from can show that the run is bad, but is no way back.
    """
    good: list[Checkpoint] = []
    bad: list[Checkpoint] = []
    first_judged = next((history.position(c) for c in saves if c.id in verdicts), None)
    for checkpoint in (c for c in saves if not c.rest_of):
        verdict = verdicts.get(checkpoint.id)
        if verdict and verdict.health != "ok":
            bad.append(checkpoint)
        elif not checkpoint.resumable:
            continue
        elif verdict and history.position(checkpoint) != first_judged:
            good, bad = [checkpoint], []
        elif not bad:  # The first with a verdict was compared with none, so it may yet turn out to be a jump.
            good.append(checkpoint)
    if not bad:
        return None
    finite = [c for c in bad if verdicts[c.id].health == "suspect" and c.resumable]
    return WayBack(bad[-1], good[-1] if good else None, good + finite[-1:])


def name_with_step(checkpoint: Checkpoint) -> str:
    """The name, and the step if every save has that name."""
    return checkpoint.name + f" (step {checkpoint.step})" * checkpoint.is_overwritten


def describe_verdict(checkpoint: Checkpoint, verdict: Verdict) -> str:
    state = "has diverged" if verdict.health == "diverged" else f"is {verdict.health}"
    return f"{name_with_step(checkpoint)} {state}" + f": {verdict.reason}" * bool(verdict.reason)


class _Baselines:
    """The saves that the next one on a timeline is compared with."""

    def __init__(self, earlier: Iterable[tuple[MeasuredSave, Health]] = ()) -> None:
        self._healthy: list[MeasuredSave] = []
        self._finite: MeasuredSave | None = None
        for save, health in earlier:
            self.add(save, health)

    def add(self, save: MeasuredSave, health: Health) -> None:
        if health != "diverged":
            self._finite = save
        if health == "ok":
            self._healthy = [*self._healthy, save][-_RECENT:]

    def judge(self, save: MeasuredSave, seeks_jumps: bool = False) -> Verdict:
        if save.statistics.non_finite and (reason := why_diverged(save.statistics, self._finite)):
            return Verdict("diverged", reason)
        reason = why_suspect(save, self._healthy) if seeks_jumps else None
        return Verdict("suspect", reason) if reason else _OK


def _overruled(annotations: Iterable[Annotation]) -> dict[str, Verdict]:
    """The verdicts that users have set, by the id of the whole checkpoint. The latest counts, and `auto` ends one."""
    latest = {found.checkpoint: found.health for found in sorted(annotations, key=lambda a: a.at) if found.health}
    known = ((id_, health) for id_, asked in latest.items() for health in _SEVERITY if health == asked)
    return {id_: Verdict(health, "a user has said so") for id_, health in known}
