"""Reads what a checkpoint says of itself: its files, the values in them, and the time of its save."""

import json
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from milepost.format.file_tree import EARLIEST_TIME, Tree, reading
from milepost.tensorfiles import bounded_json
from milepost.tensorfiles.torch_values import read_values
from milepost.units import is_printable

_MAX_METRICS, _LONGEST_METRIC = 10_000, 256


def files_in(tree: Tree, directory: str) -> list[str]:
    """The names of the files directly in one of its directories."""
    return [name for parent, _, name in (path.rpartition("/") for path in tree.files) if parent == directory]


def read_json(tree: Tree, path: str) -> dict[str, Any] | None:
    """None if it is missing, cut short, or beyond the limits."""
    if path not in tree.files or tree.files[path].size > bounded_json.MAX_BYTES:
        return None
    with reading(tree.root), tree.open(path) as descriptor:
        return parse_json(os.pread(descriptor, tree.files[path].size, 0))


def parse_json(text: bytes) -> dict[str, Any] | None:
    try:
        document = json.loads(text) if bounded_json.is_within_limits(text) else None
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def saved_values(path: Path, *keys: str) -> dict[str, Any]:
    with reading(path):
        return read_values(path, *keys)


def whole_number(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 10**15 else None


def finite(values: Mapping[str, Any]) -> dict[str, float]:
    """The comparison drops NaN and the infinities, so that neither can be the best."""
    numbers = ((name, value) for name, value in values.items() if type(value) in (int, float) and abs(value) < 1e300)
    # A manifest has a limited size, and a checkpoint must be archived whatever it has logged.
    named = ((name, float(value)) for name, value in numbers if len(name) <= _LONGEST_METRIC and is_printable(name))
    return dict(islice(named, _MAX_METRICS))


def saved_at(tree: Tree, marker: str | None = None) -> float:
    largest = max(tree.files.values(), key=lambda entry: entry.size, default=tree.entries[0])
    # Never later than the last change, which is not the case for an mtime from a clock that runs ahead.
    return min(max(tree.files.get(marker or "", largest).mtime_ns / 1e9, EARLIEST_TIME), tree.changed_at)
