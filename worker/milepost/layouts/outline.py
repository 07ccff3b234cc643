"""Outlines which files a save has, and compares outlines to find a save that was cut short.

Most saves have no marker, and one that was killed between two files looks complete by itself.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from milepost.format.checkpoint import Files, Outline
from milepost.format.file_tree import Tree, reading
from milepost.layouts import roles
from milepost.layouts.contents import has_optimizer, records_a_step
from milepost.layouts.names import pattern_of, without_decimals

ONE_SAVE_SECONDS = 600
"""The longest pause between two files of one save."""
FIRST_ENTRY = "*"
_MOST_PATTERNS, _LONGEST_PATTERN = 128, 256
_LARGEST_JSON_CHECKED, _MOST_FILES_CHECKED = 1 << 20, 256
_CHECKED_WITHOUT_EXTENTS = (".distcp", ".h5", ".hdf5", ".keras", ".zip", ".npz", ".pkl")
_PICKLE_HEADS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MAY_BE_COMPRESSED = re.compile(r"(^|/)[\d.]+$")  # the chunks of a Zarr array
_SMALLEST_COMPARED, _LEAST_SHARE = 1024, 0.9
# Shards that the save's own metadata counts. Fewer of them than before only means that the job has fewer ranks.
_COUNTED_ELSEWHERE = re.compile(r"\.distcp$|zero_pp_rank_|#-of-#|/ocdbt\.process_#/")
_GROWS_AND_SHRINKS = re.compile(r"(^|/)d/#$")  # Orbax's data files


class ReferenceSave(NamedTuple):
    """The save that another is compared with, usually the one before it."""

    name: str
    outline: Outline


class MissingFiles(NamedTuple):
    """What a save lacks, compared with a reference save."""

    reason: str
    is_only_state: bool = False
    """Whether the weights are all there, and only the optimizer's and the trainer's state is missing."""
    is_empty: bool = False
    """Whether a file exists, but is empty or cut short."""


def outline_of(tree: Tree, first: str, fresh_after: float | None = None, can_read: bool = True) -> Outline:
    """Counts a save's files by the patterns of their names. `first` is the path of its first entry.

    If the save overwrites the one before, state that was last written by `fresh_after` is left over, and is not
    counted.
    """
    paths = [path for path in tree.files if fresh_after is None or not _is_stale(tree, path, fresh_after)]
    names: dict[str, dict[str, str]] = defaultdict(dict)
    together, expected = set(_written_together(tree, paths)), set[str]()
    for path in paths:
        name = _name_of(path, first, bool(tree.members))
        own_name = name.rpartition("/")[2]
        if not (roles.is_result(name) or roles.is_ignored(own_name, False)) and len(name) <= _LONGEST_PATTERN:
            entry, slash, inside = name.partition("/")
            names[pattern_of(name)][without_decimals(entry) + slash + inside] = path
            expected |= {pattern_of(name)} if path in together else set()
    files, unread = {}, _MOST_FILES_CHECKED * can_read
    for pattern in sorted(names, key=lambda pattern: (pattern.count("/"), pattern))[:_MOST_PATTERNS]:
        found = list(names[pattern].values())
        to_check = [path for path in found if tree.files[path].size and not tree.parsed[path].extents]
        unread -= len(to_check)
        cut = [path for path in to_check if unread >= 0 and not _ends_properly(tree, path)]
        filled = [path for path in found if tree.files[path].size and path not in cut]
        unchecked = sum(tree.files[path].size for path in found if can_read and _is_unchecked(tree, path))
        files[pattern] = Files(len(found), len(filled), unchecked)
    return Outline(files=files, occasional=sorted(files.keys() - expected), has_optimizer=has_optimizer(tree, paths))


def with_new_files_occasional(outline: Outline, before: ReferenceSave | None) -> Outline:
    """Marks the patterns that the save before lacks as occasional, so that the next save need not have them."""
    new = outline.files.keys() - before.outline.files.keys() if before else set()
    return outline.replace(occasional=sorted({*outline.occasional, *new}))


def only_tensor_files(outline: Outline) -> Outline:
    files = {pattern: files for pattern, files in outline.files.items() if roles.may_hold_tensors(pattern)}
    return outline.replace(files=files)


def missing_files(ours: Outline, reference: ReferenceSave, trusts_marker: bool = False) -> MissingFiles | None:
    """Returns what a save lacks of the reference's files, if that shows it to be cut short.

    With `trusts_marker`, a layout has checked which files the first entry has, so there they only need to be filled.
    """
    theirs, missing = reference.outline, dict[str, str]()
    has_shrunk = any(
        _is_counted_elsewhere(pattern) and files.found < theirs.files.get(pattern, files).found
        for pattern, files in ours.files.items()
    )
    has_others = any(roles.is_model_file(pattern) for pattern in ours.files.keys() - theirs.files.keys())
    for pattern, expected in theirs.files.items():
        files, shown = ours.files.get(pattern), _shown(pattern)
        is_checked_by_layout = trusts_marker and pattern.partition("/")[0] == FIRST_ENTRY
        if files and files.filled < files.found and expected.filled == expected.found:
            return MissingFiles(f"{shown} is empty or cut short, but whole in {reference.name}", is_empty=True)
        if is_checked_by_layout or pattern in theirs.occasional or _GROWS_AND_SHRINKS.search(pattern):
            continue
        if files is None:
            if not (has_others and roles.is_model_file(pattern) and not roles.is_state(pattern)):
                missing[pattern] = f"it lacks {shown}, which {reference.name} has"
        elif files.found < expected.found and not has_shrunk and not _is_counted_elsewhere(pattern):
            return MissingFiles(f"it has {files.found} of the {expected.found} {shown} that {reference.name} has")
        elif _has_lost_bytes(files, expected):
            return MissingFiles(f"{shown} is much smaller than in {reference.name}", is_empty=True)
    if not missing:
        return None
    worst = min(missing, key=lambda pattern: (roles.is_state(pattern), roles.is_text(pattern), pattern))
    is_only_state = theirs.has_optimizer and not ours.has_optimizer and _has_weights(ours)
    return MissingFiles(missing[worst], is_only_state and all(roles.is_state(p) or roles.is_text(p) for p in missing))


def have_same_files(ours: Outline, other: Outline) -> bool:
    """Whether two saves have the same files. Two such saves in a row show that the trainer has changed its files."""
    first, second = (ReferenceSave("", outline.replace(occasional=[])) for outline in (ours, other))
    return not (missing_files(first.outline, second) or missing_files(second.outline, first))


def suspect_files(tree: Tree, first: str) -> dict[str, str]:
    """Returns the files of a save that are empty or have a temporary name, such as `.incomplete`, by pattern."""
    names = ((_name_of(path, first, bool(tree.members)), path) for path in tree.files)
    return {pattern_of(name): path for name, path in names if roles.is_temporary(name) or not tree.files[path].size}


def tensors_written_since(tree: Tree, time: float) -> bool:
    written = (path for path, entry in tree.files.items() if entry.mtime_ns / 1e9 > time)
    return any(not roles.is_text(path) and _is_rewritten_each_time(tree, path) for path in written)


def _is_counted_elsewhere(pattern: str) -> bool:
    """Whether a layout counts these shards. Layouts check only the first entry, and not a critic's beside it."""
    return pattern.startswith(FIRST_ENTRY) and bool(_COUNTED_ELSEWHERE.search(pattern))


def _has_weights(outline: Outline) -> bool:
    return any(not (roles.is_state(pattern) or roles.is_text(pattern)) for pattern in outline.files)


def _has_lost_bytes(files: Files, expected: Files) -> bool:
    is_comparable = files.found == expected.found and expected.unchecked_bytes >= _SMALLEST_COMPARED * expected.found
    return is_comparable and 0 < files.unchecked_bytes < expected.unchecked_bytes * _LEAST_SHARE


def _name_of(path: str, first: str, is_a_set: bool) -> str:
    """Returns the path with FIRST_ENTRY in place of the checkpoint's name, which may hold anything, such as a loss."""
    if not is_a_set:
        return f"{FIRST_ENTRY}/{path}" if path else FIRST_ENTRY
    if path == first or path.startswith(f"{first}/"):
        return FIRST_ENTRY + path.removeprefix(first)
    stem = roles.stem_of(first.rpartition("/")[2])
    return path.replace(stem, "#") if "=" in stem else path


def _shown(pattern: str) -> str:
    return "its file" if pattern == FIRST_ENTRY else pattern.removeprefix(f"{FIRST_ENTRY}/").replace("#", "*")


def _is_rewritten_each_time(tree: Tree, path: str) -> bool:
    if roles.is_text(path):
        return roles.is_state(path) and records_a_step(tree, path)
    return not path or roles.is_model_file(path) or roles.is_state(path) or bool(tree.parsed[path].extents)


def _is_stale(tree: Tree, path: str, fresh_after: float) -> bool:
    return tree.files[path].mtime_ns / 1e9 <= fresh_after and _is_rewritten_each_time(tree, path)


def _written_together(tree: Tree, paths: Collection[str]) -> Sequence[str]:
    """Returns the largest group of files without a long pause. The others, such as an export, were added later."""
    in_order = sorted(paths, key=lambda path: tree.files[path].mtime_ns)
    gaps = (tree.files[later].mtime_ns - tree.files[earlier].mtime_ns for earlier, later in pairwise(in_order))
    pauses = [index for index, gap in enumerate(gaps, 1) if gap > ONE_SAVE_SECONDS * 10**9]
    runs = [in_order[start:end] for start, end in pairwise([0, *pauses, len(in_order)])]
    return max(runs, key=lambda run: (len(run), sum(tree.files[path].size for path in run)))


def _is_unchecked(tree: Tree, path: str) -> bool:
    """Whether only its size can show that this file is cut short: its format cannot, and its size is steady."""
    name = path or tree.root.name
    is_steady = not (roles.is_text(name) or roles.VARIES.search(name) or _MAY_BE_COMPRESSED.search(name))
    return is_steady and not (tree.parsed[path].extents or name.endswith(_CHECKED_WITHOUT_EXTENTS))


def _ends_properly(tree: Tree, path: str) -> bool:
    """Checks that a JSON file or a pickle is not cut short. Any other file passes."""
    size, name = tree.files[path].size, path or tree.root.name
    with reading(tree.root), tree.open(path) as descriptor:
        if not name.endswith(".json"):
            return os.pread(descriptor, 2, 0) not in _PICKLE_HEADS or os.pread(descriptor, 1, size - 1) == b"."
        try:
            json.loads(os.pread(descriptor, size, 0) if size <= _LARGEST_JSON_CHECKED else b"{}")
        except (ValueError, RecursionError):
            return False
    return True
