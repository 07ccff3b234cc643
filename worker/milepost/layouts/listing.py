"""Lists a source: its entries, and those of the directories in it that hold saves, such as `_actor/` or `rollout/`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal

from milepost.layouts import roles
from milepost.layouts.names import date_in, has_step_word, number_in
from milepost.stores.files import READ_PLAIN_FILE, if_there, names_in, opened
from milepost.tensorfiles.torch_save import is_legacy
from milepost.tensorfiles.zips import ZIP_MAGIC
from milepost.units import is_printable

MAX_DEPTH = 3
MAX_FILES = 10_000
"""The most files that are counted in a directory that is not a checkpoint. One with more is taken for a data set."""
_HEAD_BYTES = 300
_FILES_OF_ONE_SAVE = {".metadata", "config.json", "adapter_config.json", "random_states_0.pkl", "_CHECKPOINT_METADATA"}


@dataclass
class DiskUsage:
    """The totals of a file or a whole directory. `written_at` is the newest mtime."""

    size: int = 0
    files: int = 0
    written_at: float = 0
    has_model: bool = False
    is_counted_in_full: bool = True
    ignored: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SourceEntry:
    """One file, directory or link in the source. `path` is relative to the source."""

    source: "Listing"
    path: str
    kind: Literal["file", "directory", "link", "special"]

    @cached_property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @cached_property
    def parent(self) -> str:
        return self.path.rpartition("/")[0]

    @cached_property
    def location(self) -> Path:
        return self.source.directory / self.path

    @cached_property
    def usage(self) -> DiskUsage:
        usage, pending, seen = DiskUsage(), [self], 0
        while pending and seen <= MAX_FILES:
            entry, seen = pending.pop(), seen + 1
            if entry.kind == "directory":
                pending += self.source.children(entry.path, usage.ignored.append)
                continue
            with if_there(f"look at {entry.location}"):
                status = os.lstat(entry.location)
                usage.size, usage.files = usage.size + status.st_size * (entry.kind == "file"), usage.files + 1
                usage.written_at = max(usage.written_at, status.st_mtime)
                usage.has_model = usage.has_model or (entry.kind == "file" and roles.is_model_file(entry.path))
        usage.is_counted_in_full = not pending
        if self.kind == "file" and not roles.has_known_suffix(self.name):
            usage.has_model = _has_torch_save_header(self.location)
        return usage

    def without_ignored(self) -> list[str]:
        """Returns the fewest paths that cover everything in this entry except what is ignored."""

        def covering(entry: SourceEntry) -> Iterator[str]:
            if any(path.startswith(f"{entry.path}/") for path in self.usage.ignored):
                for child in self.source.children(entry.path):
                    yield from covering(child)
            else:
                yield entry.path

        return list(covering(self))


class Listing:
    """Lists one source. `is_a_save` says whether a directory is one checkpoint, which is then listed as a whole."""

    def __init__(self, directory: Path, ignore: Sequence[str], is_a_save: Callable[[SourceEntry], bool]) -> None:
        self.directory, self._is_a_save = directory, is_a_save
        self._ignore = [glob.removeprefix("./").strip("/").removesuffix("/**").removesuffix("/*") for glob in ignore]

    def entries(self) -> list[SourceEntry]:
        return [entry for child in self.children("") for entry in self._expand(child, 0) or [child]]

    def children(self, parent: str, on_ignored: Callable[[str], None] = lambda _: None) -> list[SourceEntry]:
        found = []
        with if_there(f"list {self.directory / parent}"), os.scandir(self.directory / parent) as entries:
            for entry in entries:
                child = SourceEntry(self, f"{parent}/{entry.name}" if parent else entry.name, _kind(entry))
                on_ignored(child.path) if self._is_ignored(child) else found.append(child)
        return sorted(found, key=lambda child: child.name)

    def _is_ignored(self, entry: SourceEntry) -> bool:
        if any(fnmatchcase(text, glob) for glob in self._ignore for text in (entry.name, entry.path, f"/{entry.path}")):
            return True
        if any(glob.startswith("**/") and fnmatchcase(entry.name, glob[3:]) for glob in self._ignore):
            return True
        is_directory = entry.kind == "directory"
        if roles.is_ignored(entry.name, is_directory):
            return True
        return is_directory and roles.is_for_logs(entry.name) and not entry.usage.has_model

    def _expand(self, entry: SourceEntry, depth: int) -> list[SourceEntry]:
        """Returns the entries to list in place of a directory that holds saves. Empty for any other entry."""
        if entry.kind != "directory" or depth >= MAX_DEPTH or not is_printable(entry.name):
            return []
        if self._is_indivisible(entry) or len(names := names_in(entry.location)) > MAX_FILES:
            return []
        children = self.children(entry.path)
        inside = {child.path: self._expand(child, depth + 1) for child in children}
        is_one_save = not names.isdisjoint(_FILES_OF_ONE_SAVE)
        if any(inside.values()) or any(_looks_like_a_save(child, is_one_save) for child in children):
            return [inner for child in children for inner in inside[child.path] or [child]]
        return []

    def _is_indivisible(self, entry: SourceEntry) -> bool:
        name, number = entry.name, number_in(entry.name)
        if roles.is_temporary(name) or roles.is_alias(name) or name.endswith(".ckpt"):
            return True
        is_a_step = number and (number.has_step_word or number.is_padded)
        if is_a_step or (number and name.isdecimal() and not _holds_named_steps(entry)):
            return True
        if date_in(name) and roles.CHECKPOINT.search(name):
            return True
        return self._is_a_save(entry) or (roles.is_result(name) and not entry.usage.has_model)


def _holds_named_steps(directory: SourceEntry) -> bool:
    """Whether a directory holds names such as `checkpoint-500`. Its own number, as in `2024/`, then names a run."""
    return any(has_step_word(name) for name in names_in(directory.location) if not name.endswith(".json"))


def _looks_like_a_save(entry: SourceEntry, is_inside_a_save: bool) -> bool:
    number = number_in(entry.name)
    if number and number.has_step_word:
        return entry.kind == "directory" or not is_inside_a_save or roles.may_hold_tensors(entry.name)
    if is_inside_a_save:
        return False
    is_named = roles.is_alias(entry.name) or date_in(entry.name)
    return number is not None or bool(is_named and entry.usage.has_model)


def _has_torch_save_header(path: Path) -> bool:
    with if_there(f"read {path}"), opened(path, READ_PLAIN_FILE) as descriptor:
        head = os.read(descriptor, _HEAD_BYTES)
        return is_legacy(head) or (head.startswith(ZIP_MAGIC) and b"/data.pkl" in head)
    return False


def _kind(entry: os.DirEntry[str]) -> Literal["file", "directory", "link", "special"]:
    if entry.is_symlink():
        return "link"
    if entry.is_dir(follow_symlinks=False):
        return "directory"
    return "file" if entry.is_file(follow_symlinks=False) else "special"
