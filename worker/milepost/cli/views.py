"""How checkpoints and copies appear in output. The JSON fields are public, and can only be added to."""

from typing import Any

from milepost.format.annotations import annotated
from milepost.format.checkpoint import Checkpoint, Parent
from milepost.format.manifest import Manifest
from milepost.planner.health.verdicts import Verdict
from milepost.planner.history import oldest_first
from milepost.repository.contents import Contents, Copy
from milepost.repository.space import Usage
from milepost.units import format_bytes, format_time


def identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """How a checkpoint is named in JSON. A compact one always says that it is not exact."""
    named = {"id": checkpoint.id, "name": checkpoint.name, "step": step_of(checkpoint)}
    return named if checkpoint.exact else named | {"exact": False}


def step_of(checkpoint: Checkpoint) -> int | None:
    return checkpoint.run_file.step if checkpoint.run_file else checkpoint.step


def archive_json(manifest: Manifest) -> dict[str, Any]:
    checkpoint = manifest.checkpoint
    return {
        **identity(checkpoint),
        "timeline": checkpoint.timeline,
        "savedAt": format_time(checkpoint.saved_at),
        "originalBytes": checkpoint.original_bytes,
        "storedBytes": manifest.stored_bytes,
        "algorithm": manifest.algorithm,
        "device": manifest.device,
        "layout": checkpoint.layout,
        "metrics": checkpoint.metrics,
        "complete": checkpoint.flaw is None,
        "resumable": checkpoint.resumable,
        "exact": checkpoint.exact,
        "weightsOf": checkpoint.weights_of,
        "compactOf": checkpoint.compact_of,
        "compact": checkpoint.precision and checkpoint.precision.model_dump(by_alias=True),
        "entries": checkpoint.paths,
        "runFile": checkpoint.run_file is not None,
        "lacks": checkpoint.lacks,
        "restOf": checkpoint.rest_of,
        "parent": parent_json(checkpoint.parent),
    }


def usage_json(usage: Usage) -> dict[str, int]:
    return {"freedBytes": usage.freed, "sharedBytes": usage.shared}


def parent_json(parent: Parent | None) -> dict[str, Any] | None:
    return parent.model_dump(include=set(Parent.model_fields)) if parent else None


def label_with_id(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.label} ({checkpoint.id})"


def ratio(manifest: Manifest) -> str:
    return f"{manifest.checkpoint.original_bytes / manifest.stored_bytes:.2f}x"


def compression(manifest: Manifest) -> str:
    sizes = f"{format_bytes(manifest.checkpoint.original_bytes)} -> {format_bytes(manifest.stored_bytes)}"
    return f"{sizes} ({ratio(manifest)}, {manifest.algorithm})"


def speed(size: int, seconds: float) -> str:
    return f"{seconds:.1f} s, {format_bytes(size / max(seconds, 0.001))}/s"


def in_order(contents: Contents) -> list[Copy]:
    return [contents.copies[c.id] for c in oldest_first(copy.checkpoint for copy in contents.copies.values())]


def health_json(verdict: Verdict | None) -> dict[str, str | None]:
    return {"health": verdict.health if verdict else None, "healthReason": verdict.reason if verdict else None}


def metrics_in(contents: Contents) -> dict[str, dict[str, float]]:
    checkpoints = annotated((copy.checkpoint for copy in contents.copies.values()), contents.annotations)
    return {checkpoint.id: checkpoint.metrics for checkpoint in checkpoints}
