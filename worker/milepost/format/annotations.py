"""Annotations: facts that are learnt about a checkpoint after its manifest was written."""

from collections.abc import Collection, Iterable

from milepost.format.manifest import Checkpoint, Time, Token
from milepost.format.records import Record


class Annotation(Record):
    """A checkpoint's new metrics, pin, unpin or failed strip. Annotations are never edited, so writers cannot race."""

    token: Token
    checkpoint: Token
    """The id of the full checkpoint. The annotation also applies to its weights-only archive."""
    at: Time
    metrics: dict[str, float | None]
    """None stands for a value that is not a number, and withdraws the metric's earlier value."""
    inseparable: str | None = None
    """Why the weights could not be separated from the optimizer state, so that sync does not try again."""
    unpins: Token | None = None
    """The id of an archive whose pins are lifted in every tier, if they are older than this annotation."""
    pins: Token | None = None
    """The id of an archive that is pinned in every tier, until a later annotation unpins it."""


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
    return {found.checkpoint: found.inseparable for found in annotations if found.inseparable}
