"""A tracker is a file beside the checkpoints that names the last save to have ended."""

import re
from collections.abc import Iterable
from pathlib import Path

from milepost.errors import os_errors
from milepost.format.file_tree import Tree
from milepost.layouts.flaws import newer_than
from milepost.layouts.pointers import read_pointer

ITERATION = "latest_checkpointed_iteration.txt"


def read(tracker: Path) -> str | None:
    """None if there is none."""
    with os_errors(f"read {tracker}"):
        try:
            return text.strip() if (text := read_pointer(tracker)) else text
        except FileNotFoundError:
            return None


def tracked_iteration(directory: Path, step: int) -> int | None:
    """`step` stands in for an empty tracker: it is emptied only to be rewritten, after a save has ended."""
    text = read(directory / ITERATION)
    return step if text == "" else int(text) if text and re.fullmatch(r"\d{1,15}", text) else None


def not_reached(
    tree: Tree, step: int, tracker: str, tracked: int | None, payload: Iterable[str], clock_slack: float
) -> str | None:
    """After going back, the tracker can be ahead of a save that is under way, so its time counts as well."""
    path = tree.root.with_name(tracker)
    with os_errors(f"read {path}"):
        try:
            if tracked is not None and tracked >= step:
                return newer_than(tree, tracker, path.lstat().st_mtime_ns, payload, clock_slack)
        except FileNotFoundError:
            pass
    return f"{tracker} has not reached it"
