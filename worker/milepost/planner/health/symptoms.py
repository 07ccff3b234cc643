"""Compares a checkpoint with earlier, healthy ones, and words what is wrong with it."""

import math
import re
from collections.abc import Iterator, Sequence
from operator import sub
from typing import NamedTuple

from milepost.archive.components import Component
from milepost.format.checkpoint import Checkpoint
from milepost.format.statistics import SCALE_OF_ONE, SCALES_PER_DOUBLING, NonFinite, Statistics, pattern_and_slot

# How far each measure may rise from one checkpoint to the next. docs/health.md has the rules, and how they have fared.
WEIGHT_FACTOR, SECOND_MOMENT_FACTOR, GRADIENT_FACTOR = 4, 50, 20
LOSS_FACTOR, LOSS_MARGIN = 1.5, 0.5
_LOSS = re.compile(r"((train(ing)?|eval|val(id(ation)?)?)[_/])?loss(_step|_epoch)?")
_GRADIENT_NORM = re.compile(r"(train[_/])?grad(ient)?_norm")
_PARAMETER = re.compile(r"weight|bias|kernel|embed|flat_param|lora|running_", re.IGNORECASE)
_ALL_WEIGHTS = Component.WEIGHTS, Component.MASTERS
_MOMENTS = Component.FIRST_MOMENT, Component.SECOND_MOMENT


class MeasuredSave(NamedTuple):
    """A checkpoint and its statistics."""

    checkpoint: Checkpoint
    statistics: Statistics


def why_diverged(statistics: Statistics, before: MeasuredSave | None) -> str | None:
    """Names a tensor with NaNs or infinities that the run did not have `before`. It prefers weights."""
    usual = {(pattern_and_slot(t.name)[0], t.component): t for t in before.statistics.non_finite} if before else {}
    for tensor in sorted(statistics.non_finite, key=lambda tensor: tensor.component != Component.WEIGHTS):
        # Tensors whose names say nothing count only if no others are known as weights. They may be a replay buffer.
        if tensor.component == Component.OTHER_TENSORS and statistics.totals.keys() & set(_ALL_WEIGHTS):
            continue
        if before and tensor.component in before.statistics.totals:
            earlier = usual.get((pattern_and_slot(tensor.name)[0], tensor.component), NonFinite("", "", 0, 0))
            nans, infinities = tensor.nans * (not earlier.nans), tensor.infinities * (not earlier.infinities)
            history = f"; it had none at step {before.checkpoint.step}"
        else:
            # With nothing to compare with, only what is never done on purpose counts. A buffer may be a mask.
            is_trained = tensor.component != Component.WEIGHTS or bool(_PARAMETER.search(tensor.name))
            nans, infinities, history = tensor.nans * is_trained, tensor.infinities * (tensor.component in _MOMENTS), ""
        if nans or infinities:
            counts = [f"{nans:,} NaN{'s' * (nans > 1)}"] * bool(nans)
            counts += [f"{infinities:,} {'infinities' if infinities > 1 else 'infinity'}"] * bool(infinities)
            return f"{tensor.name} has {' and '.join(counts)}{history}"
    return None


def why_suspect(save: MeasuredSave, healthy: Sequence[MeasuredSave]) -> str | None:
    """Names a measure that has jumped since the last `healthy` saves, which are oldest first."""
    if not (healthy := [before for before in healthy if _is_same_model(save.statistics, before.statistics)]):
        return None
    return next((reason for find in (_weights, _metrics, _second_moments) for reason in find(save, healthy)), None)


def _is_same_model(one: Statistics, other: Statistics) -> bool:
    """Whether they have as many weights. A model that has been resized may well have other scales."""
    return all(one.totals[c][0] == other.totals[c][0] for c in _ALL_WEIGHTS if c in one.totals and c in other.totals)


def _times_as_many_steps(save: MeasuredSave, before: MeasuredSave) -> float:
    """Weights and moments grow as a run goes on, most of all at its start. So the limits widen with this ratio."""
    return max(1, (save.checkpoint.step or 0) / max(before.checkpoint.step or 0, 1))


def _weights(save: MeasuredSave, healthy: Sequence[MeasuredSave]) -> Iterator[str]:
    before = healthy[-1]
    limit = SCALES_PER_DOUBLING * math.log2(WEIGHT_FACTOR * math.sqrt(_times_as_many_steps(save, before)))
    # A tensor that starts near zero, such as a bias or LoRA's B, may grow freely up to the size of an average weight.
    average = min(filter(None, map(before.statistics.mean, _ALL_WEIGHTS)), default=1)
    floor = SCALE_OF_ONE + SCALES_PER_DOUBLING * math.log2(average)
    jumps: list[tuple[float, str, int, int]] = []
    for pattern, text in save.statistics.scales.items():
        now, then = bytes.fromhex(text), bytes.fromhex(before.statistics.scales.get(pattern, ""))
        if max(map(sub, now, then), default=0) > limit:
            pairs = enumerate(zip(now, then, strict=False))
            jumps += [(new - max(old, floor), pattern, slot, new) for slot, (new, old) in pairs if old]
    if jumps and (worst := max(jumps))[0] > limit:
        _, pattern, slot, new = worst
        old = bytes.fromhex(before.statistics.scales[pattern])[slot]
        values = f"about {_mean_of(new):.2g}; it had {_mean_of(old):.2g} at step {before.checkpoint.step}"
        yield f"{pattern.replace('*', str(slot), 1)} has a mean magnitude of {values}"


def _mean_of(scale: int) -> float:
    return float(2 ** ((scale - SCALE_OF_ONE) / SCALES_PER_DOUBLING)) if scale > 1 else 0


def _second_moments(save: MeasuredSave, healthy: Sequence[MeasuredSave]) -> Iterator[str]:
    # They are taken together, since those of one expert or one embedding rightly jump when it is first used.
    now, then = (
        save.statistics.mean(Component.SECOND_MOMENT),
        [h.statistics.mean(Component.SECOND_MOMENT) for h in healthy],
    )
    highest = healthy[then.index(max(then))]
    if now > SECOND_MOMENT_FACTOR * _times_as_many_steps(save, highest) * max(then) > 0:
        yield f"the second moments average {now:.3g}; that was {max(then):.3g} at step {highest.checkpoint.step}"


def _metrics(save: MeasuredSave, healthy: Sequence[MeasuredSave]) -> Iterator[str]:
    # Only for losses, since a loss scaler's gradients overflow on purpose.
    for name in filter(_LOSS.fullmatch, save.checkpoint.non_finite_metrics):
        for before in [h.checkpoint for h in healthy if name in h.checkpoint.metrics][-1:]:
            yield f"{name} is not finite; it was {before.metrics[name]:.4g} at step {before.step}"
    for name, value in save.checkpoint.metrics.items():
        is_a_loss = _LOSS.fullmatch(name)
        if not (is_a_loss or _GRADIENT_NORM.fullmatch(name)):
            continue
        earlier = [(h.checkpoint.metrics[name], h.checkpoint.step) for h in healthy if name in h.checkpoint.metrics]
        if not earlier:
            continue
        highest, step = max(earlier, key=lambda pair: abs(pair[0]))
        if value > LOSS_FACTOR * abs(highest) + LOSS_MARGIN if is_a_loss else value > GRADIENT_FACTOR * highest > 0:
            yield f"{name} is {value:.4g}; it was {highest:.4g} at step {step}"
        elif is_a_loss and value == 0 and min(loss for loss, _ in earlier) > 0.01:
            yield f"{name} is exactly 0, which is how Trainer logs a NaN; it was {highest:.4g} at step {step}"
