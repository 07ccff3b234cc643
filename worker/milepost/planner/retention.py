"""Applies the keep rules. Each rule selects saves and says why, and a save is kept if any rule selects it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from milepost.format.checkpoint import Checkpoint
from milepost.planner.health.verdicts import Verdicts
from milepost.planner.history import position
from milepost.policy.keep import Best, Keep
from milepost.units import seconds

Reasons = dict[str, list[str]]
Selected = Iterator[tuple[Checkpoint, str]]
_PERIODS = {"hourly": "%Y-%m-%d %Hh", "daily": "%Y-%m-%d", "weekly": "%G-W%V", "monthly": "%Y-%m"}


def select(keep: Keep | None, lineage: Sequence[Checkpoint], now: float, verdicts: Verdicts | None = None) -> Reasons:
    """The reasons for each checkpoint that is kept, by id. `lineage` is oldest first."""
    if keep is None:
        return {checkpoint.id: ["no keep rules, so everything stays"] for checkpoint in lineage}
    if keep.empty_rules:
        return {checkpoint.id: [f"{keep.empty_rules[0]} has no value, so everything stays"] for checkpoint in lineage}
    # The variants of a save count once, and stay or go together.
    saves: dict[tuple[int, int], Checkpoint] = {}
    for variant in lineage:
        # Metrics are merged, since Lightning's last.ckpt lacks those of the numbered file that was saved with it.
        if (earlier := saves.get(position(variant))) and earlier.metrics:
            variant = variant.replace(metrics=earlier.metrics | variant.metrics)
        saves[position(variant)] = variant
    reasons = defaultdict(list)
    for save, reason in _apply(keep, [*saves.values()], now, verdicts or {}):
        reasons[position(save)].append(reason)
    return {checkpoint.id: reasons[position(checkpoint)] for checkpoint in lineage if position(checkpoint) in reasons}


def _apply(keep: Keep, saves: list[Checkpoint], now: float, verdicts: Verdicts) -> Selected:
    if keep.last:
        yield from ((save, f"last {keep.last}") for save in saves[-keep.last :])
    if keep.within:
        oldest = now - seconds(keep.within)
        yield from ((save, f"within {keep.within}") for save in saves if save.saved_at >= oldest)
    if keep.every_steps:
        yield from _every(keep.every_steps, saves)
    for rule, period_format in _PERIODS.items():
        if count := getattr(keep, rule):
            by_time = sorted(saves, key=lambda save: save.saved_at)
            last_saves = {time.strftime(period_format, time.gmtime(save.saved_at)): save for save in by_time}
            yield from ((save, f"{rule} ({period})") for period, save in list(last_saves.items())[-count:])
    if keep.best:
        # A diverged save is never the best. A suspect one may be, but displaces none: its score may be a NaN's 0.
        bad = {save.id: found.health for save in saves if (found := verdicts.get(save.id)) and found.health != "ok"}
        best = {s.id: (s, why) for s, why in _best(keep.best, [s for s in saves if bad.get(s.id) != "diverged"], now)}
        if "suspect" in bad.values() and any(keep.best.metric in s.metrics for s in saves if s.id not in bad):
            best |= {s.id: (s, why) for s, why in _best(keep.best, [s for s in saves if s.id not in bad], now)}
        yield from best.values()


def _every(interval: int, saves: list[Checkpoint]) -> Selected:
    """Selects the first save at or after each multiple, since a trainer that saves by time may never hit one."""
    previous = 0
    for save in saves:
        multiple, beyond = divmod(save.step or 0, interval)
        if multiple > previous or not beyond:
            yield save, f"every {interval} steps"
        previous = multiple


def _best(rule: Best, saves: list[Checkpoint], now: float) -> Selected:
    scored = [save for save in reversed(saves) if rule.metric in save.metrics]
    if not scored:
        # The metric's name may be misspelt, and then any save could be the best.
        yield from ((save, f"best {rule.metric}, which no checkpoint reports") for save in saves)
    for save in saves[saves.index(scored[0]) + 1 :] if scored else ():
        if now - save.saved_at < seconds(rule.wait):
            yield save, f"waits up to {rule.wait} for its {rule.metric}"
    scored.sort(key=lambda save: save.metrics[rule.metric], reverse=rule.mode == "max")
    yield from ((save, f"best {rule.metric} ({save.metrics[rule.metric]:.6g})") for save in scored[: rule.count])
