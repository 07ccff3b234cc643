"""What a save's own bytes say of it, whatever wrote it: its step, and whether it has optimizer state."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from milepost.archive.components import Component, component_of
from milepost.errors import MilepostError
from milepost.format.file_tree import Tree, scan
from milepost.layouts import roles
from milepost.layouts.listing import SourceEntry
from milepost.layouts.reading import read_json, saved_values, whole_number

# In order of preference.
_STEP_KEYS = (
    *("global_step", "iter_num", "step", "steps", "num_updates", "updates", "iteration", "iter", "batch_idx_train"),
    *("epoch", "current_epoch"),
)
_SECTIONS = ("meta", "extra_state", "state", "trainer_state", "train_state", "reporter")
_MOST_FILES_READ = 8
OPTIMIZER_STATE = {Component.FIRST_MOMENT, Component.SECOND_MOMENT, Component.OTHER_OPTIMIZER_STATE}


def has_optimizer(tree: Tree, paths: Iterable[str]) -> bool:
    """Among these of its files."""
    for path in paths:
        name = path or tree.root.name
        if roles.is_optimizer_state(name) and not roles.is_text(name):
            return True
        if any(component_of("", extent.name or "") in OPTIMIZER_STATE for extent in tree.parsed[path].extents):
            return True
    return False


def holds_optimizer(entry: SourceEntry) -> bool:
    return entry.usage.has_model and _holds_optimizer(entry.location, entry.usage.size, entry.usage.written_at)


@lru_cache(maxsize=256)
def _holds_optimizer(path: Path, size: int, written_at: float) -> bool:
    with suppress(MilepostError):
        return has_optimizer(tree := scan(path), tree.files)
    return False


def records_a_step(tree: Tree, path: str) -> bool:
    """Whether this JSON file does, and so changes with each save."""
    return not (read_json(tree, path) or {}).keys().isdisjoint(_STEP_KEYS)


def step_inside(tree: Tree) -> int | None:
    """The step, or else the epoch, that a torch.save file or a JSON file of the save records."""
    values: list[dict[str, Any]] = []
    states = [path for path in tree.files if path.endswith(".json") and roles.is_state(path)]
    tensors = [path for path in tree.files if roles.may_hold_tensors(path or tree.root.name)]
    for path in (*states[:_MOST_FILES_READ], *tensors[:_MOST_FILES_READ]):
        location = Path(tree.files[path].under(tree.root))
        saved = read_json(tree, path) if path in states else saved_values(location, *_STEP_KEYS, *_SECTIONS)
        values += [found for found in (saved, *map((saved or {}).get, _SECTIONS)) if isinstance(found, dict)]
    for key in _STEP_KEYS:
        if steps := [step for found in values if (step := whole_number(found.get(key))) is not None]:
            return max(steps)
    return None
