"""What is learnt of a checkpoint after it was archived. Each call is a record, so none is lost to a race."""

from collections.abc import Iterable

from milepost.archive.manifest import Checkpoint, Time, Token
from milepost.archive.records import Record


class Annotation(Record):
    token: Token
    checkpoint: Token
    """The whole checkpoint's id, which stands for its weights too."""
    at: Time
    metrics: dict[str, float | None]
    """None stands for a value that is not a number, and withdraws an earlier one."""
    inseparable: str | None = None
    """Why its weights could not be told from its optimizer state, so that it is not tried again and again."""


def annotated(checkpoints: Iterable[Checkpoint], annotations: Iterable[Annotation]) -> list[Checkpoint]:
    supplied: dict[str, dict[str, float | None]] = {}
    for annotation in sorted(annotations, key=lambda annotation: annotation.at):
        supplied.setdefault(annotation.checkpoint, {}).update(annotation.metrics)

    def with_metrics(checkpoint: Checkpoint) -> Checkpoint:
        metrics = checkpoint.metrics | supplied[checkpoint.whole_id]
        return checkpoint.model_copy(update={"metrics": {k: v for k, v in metrics.items() if v is not None}})

    return [with_metrics(c) if c.whole_id in supplied else c for c in checkpoints]


def why_inseparable(annotations: Iterable[Annotation]) -> dict[str, str]:
    return {found.checkpoint: found.inseparable for found in annotations if found.inseparable}
