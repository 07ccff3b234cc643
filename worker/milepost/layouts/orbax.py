"""The layout of Orbax and MaxText."""

import re
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import finite, read_json, saved_at
from milepost.layouts.flaws import broken_file
from milepost.layouts.names import directory_step
from milepost.stores.files import names_in

_NAME = re.compile(r"(?:.+_)?(\d{1,15})")
_METADATA, _COMMIT, _MANIFEST = "_CHECKPOINT_METADATA", "commit_success.txt", "manifest.ocdbt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_PROCESS = re.compile(r"(.*/)?ocdbt\.process_\d+")


class Orbax(Layout):
    """Directories such as `500/`, renamed into place when complete, or else ended by `commit_success.txt`."""

    name = "orbax"

    def step(self, path: Path, guessing: bool) -> int | None:
        match = _NAME.fullmatch(path.name)
        if not (match and directory_step(path.name, guessing) and path.is_dir()):
            return None
        return int(match[1]) if not guessing or {_METADATA, _COMMIT} & names_in(path) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        metadata = read_json(tree, _METADATA) or {}
        if not (_COMMIT in tree.files or metadata.get("commit_timestamp_nsecs")):
            return SaveInfo(saved_at(tree), f"{_COMMIT} has not been written")
        items = metadata.get("item_handlers")
        flaw = _missing_part(tree, list(items) if isinstance(items, dict) else []) or broken_file(tree)
        return SaveInfo(saved_at(tree, _METADATA), flaw, True, finite(read_json(tree, "metrics/metrics") or {}))


def _missing_part(tree: Tree, items: list[str]) -> str | None:
    """Checks that each item still has data. Orbax deletes old saves in place, so the marker can outlive the data."""
    if leftover := next((entry.path for entry in tree.entries if _TEMPORARY in entry.path), None):
        return f"{leftover} shows that a save has not finished"
    data = [path for path in tree.files if path.rpartition("/")[2] not in (_METADATA, _COMMIT)]
    processes = [entry.path for entry in tree.entries if _PROCESS.fullmatch(entry.path)]
    for directory in (*items, *processes):
        if not any(path.startswith(f"{directory}/") for path in data):
            return f"{directory} is missing or empty"
    for process in processes:
        if (manifest := str(Path(process).with_name(_MANIFEST))) not in tree.files:
            return f"{manifest} is missing"
    return None if data else "it is empty"
