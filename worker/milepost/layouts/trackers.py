"""Reads trackers: files beside the checkpoints, such as `latest`, that name the last save to have ended."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from milepost.errors import os_errors
from milepost.format.file_tree import Tree
from milepost.layouts.flaws import newer_than
from milepost.layouts.pointers import read_pointer

ITERATION = "latest_checkpointed_iteration.txt"


def read(tracker: Path) -> str | None:
    """Returns a tracker's text, or None if it does not exist."""
    with os_errors(f"read {tracker}"), suppress(FileNotFoundError):
        return text.strip() if (text := read_pointer(tracker)) else text
    return None


def tracked_iteration(directory: Path, step: int) -> int | None:
    """Returns the tracked step. An empty tracker gives `step`, since it is being rewritten after a save has ended."""
    text = read(directory / ITERATION)
    return step if text == "" else int(text) if text and re.fullmatch(r"\d{1,15}", text) else None


def not_reached(
    tree: Tree, step: int, tracker: str, tracked: int | None, payload: Iterable[str], clock_slack: float
) -> str | None:
    """Says why a tracker does not confirm a save. Its mtime counts too: after a rollback, its step may be ahead."""
    path = tree.root.with_name(tracker)
    with os_errors(f"read {path}"), suppress(FileNotFoundError):
        if tracked is not None and tracked >= step:
            return newer_than(tree, tracker, path.lstat().st_mtime_ns, payload, clock_slack)
    return f"{tracker} has not reached it"
