"""What is learnt of a checkpoint after it was archived. Each call is a record, so none is lost to a race."""

from collections.abc import Collection, Iterable

from milepost.format.manifest import Checkpoint, Time, Token
from milepost.format.records import Record


class Annotation(Record):
    token: Token
    checkpoint: Token
    """The whole checkpoint's id, which stands for its weights too."""
    at: Time
    metrics: dict[str, float | None]
    """None stands for a value that is not a number, and withdraws an earlier one."""
    inseparable: str | None = None
    """Why its weights could not be told from its optimizer state, so that it is not tried again and again."""
    unpins: Token | None = None
    """The id of the archive whose pins, in every tier, are lifted if they are older than this record."""
    pins: Token | None = None
    """The id of an archive that has been pinned again after that."""


def annotated(checkpoints: Iterable[Checkpoint], annotations: Iterable[Annotation]) -> list[Checkpoint]:
    supplied: dict[str, dict[str, float | None]] = {}
    for annotation in sorted(annotations, key=lambda annotation: annotation.at):
        supplied.setdefault(annotation.checkpoint, {}).update(annotation.metrics)

    def with_metrics(checkpoint: Checkpoint) -> Checkpoint:
        metrics = checkpoint.metrics | supplied[checkpoint.whole_id]
        return checkpoint.replace(metrics={k: v for k, v in metrics.items() if v is not None})

    return [with_metrics(c) if c.whole_id in supplied else c for c in checkpoints]


def pins_in_force(pins: Iterable[tuple[str, float]], annotations: Collection[Annotation]) -> dict[str, float]:
    """When each archive was last pinned, by id, unless it has been unpinned since."""
    lifted = {found.unpins: found.at for found in sorted(annotations, key=lambda found: found.at) if found.unpins}
    again = ((found.pins, found.at) for found in annotations if found.pins)
    return {id_: at for id_, at in sorted((*pins, *again)) if at > lifted.get(id_, float("-inf"))}


def why_inseparable(annotations: Iterable[Annotation]) -> dict[str, str]:
    return {found.checkpoint: found.inseparable for found in annotations if found.inseparable}
