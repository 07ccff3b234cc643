"""Annotations: facts that are learnt about a checkpoint after its manifest was written."""

import time
from collections.abc import Collection, Iterable
from typing import Literal

from milepost.format.checkpoint import Checkpoint, Step, Time, Token, checkpoint_id, weights_id
from milepost.format.records import Record
from milepost.format.statistics import Statistics

Health = Literal["ok", "suspect", "diverged"]


class Ending(Record):
    """Says that a run has ended, and how far it had come. Whatever goes beyond that shows that it has gone on."""

    reason: str
    timeline: int
    step: Step
    saved_at: Time
    """The time of the newest save or model, finished or not."""
    start: str | None = None
    """The id of the last start in the source's journal."""
    best: list[str] = []
    """The trainer's best checkpoints, as the latest names them. Its weights alone would not."""


class HookOutcome(Record):
    """How `spec.onCheckpoint` has ended for a checkpoint."""

    state: str
    """`Succeeded`, `Failed` or `TimedOut`."""
    revision: str
    """Identifies the edit of the hook that ran."""
    attempts: int = 1
    message: str | None = None
    job: str | None = None
    """The name of its Job, if it ran on a cluster."""

    @property
    def has_succeeded(self) -> bool:
        return self.state == "Succeeded"


class Annotation(Record):
    """A new fact about a checkpoint, such as a metric or a pin. It is never edited, so writers cannot race."""

    token: Token
    checkpoint: Token
    """The id of the full checkpoint. The annotation also applies to its compact and weights-only archives."""
    at: Time
    metrics: dict[str, float | None]
    """None stands for a value that is not a number, and withdraws the metric's earlier value."""
    inseparable: str | None = None
    """Why the weights could not be separated from the optimizer state, so that sync does not try again."""
    unroundable: str | None = None
    """Why the compact archive whose id is `token` could not be made, so that sync does not try again."""
    unpins: Token | None = None
    """The id of an archive whose pins are lifted in every tier, if they are older than this annotation."""
    pins: Token | None = None
    """The id of an archive that is pinned in every tier, until a later annotation unpins it."""
    health: str | None = None
    """The `Health` that a user has given it. Any other word, such as `auto`, leaves the verdict to Milepost again."""
    measured: Token | None = None
    statistics: Statistics | None = None
    """The summary of the checkpoint with the id `measured`, if its manifest has none or has been pruned."""
    ending: Ending | None = None
    """Set if the run ended with this checkpoint, at the time `at`."""
    reopens: Token | None = None
    """The token of an annotation whose `ending` this withdraws."""
    hook: HookOutcome | None = None
    """Set if `spec.onCheckpoint` has ended for the checkpoint. `metrics` are then those that it wrote."""


def statistics_annotation(checkpoint: Checkpoint, statistics: Statistics) -> Annotation:
    """Every process gives it the same token, so that a store holds it once."""
    token = checkpoint_id("statistics", checkpoint.id)
    return Annotation(
        token=token,
        checkpoint=checkpoint.whole_id,
        at=time.time(),
        metrics={},
        measured=checkpoint.id,
        statistics=statistics,
    )


def annotated(checkpoints: Iterable[Checkpoint], annotations: Iterable[Annotation]) -> list[Checkpoint]:
    """The checkpoints with their annotated metrics. Of two values for one metric, the later counts."""
    supplied: dict[str, dict[str, float | None]] = {}
    for annotation in sorted(annotations, key=lambda annotation: annotation.at):
        supplied.setdefault(annotation.checkpoint, {}).update(annotation.metrics)

    def with_metrics(checkpoint: Checkpoint) -> Checkpoint:
        metrics = checkpoint.metrics | supplied[checkpoint.whole_id]
        return checkpoint.replace(metrics={k: v for k, v in metrics.items() if v is not None})

    return [with_metrics(c) if c.whole_id in supplied else c for c in checkpoints]


def pins_in_force(pins: Iterable[tuple[str, float]], annotations: Collection[Annotation]) -> dict[str, float]:
    """When each archive was last pinned, by id. An archive that has been unpinned since is left out."""
    lifted = {found.unpins: found.at for found in sorted(annotations, key=lambda found: found.at) if found.unpins}
    again = ((found.pins, found.at) for found in annotations if found.pins)
    return {id_: at for id_, at in sorted((*pins, *again)) if at > lifted.get(id_, float("-inf"))}


def why_inseparable(annotations: Iterable[Annotation]) -> dict[str, str]:
    """Why a checkpoint can only be kept whole, by its id."""
    return {found.checkpoint: why for found in annotations if (why := found.inseparable or found.unroundable)}


def why_not_made(annotations: Collection[Annotation]) -> dict[str, str]:
    """Why a compact or weights-only archive cannot be made, by the id that it would have."""
    weights = {weights_id(found.checkpoint): found.inseparable for found in annotations if found.inseparable}
    return weights | {found.token: found.unroundable for found in annotations if found.unroundable}


def standing_ends(annotations: Collection[Annotation]) -> list[Annotation]:
    """The annotations with an `ending` that no other has withdrawn."""
    reopened = {found.reopens for found in annotations}
    return [found for found in annotations if found.ending and found.token not in reopened]


def reopening(end: Annotation, at: float) -> Annotation:
    """The record that withdraws an end. Every process gives it the same token, so that a store holds it once."""
    token = checkpoint_id("reopens", end.token)
    return Annotation(token=token, checkpoint=end.checkpoint, at=at, metrics={}, reopens=end.token)
