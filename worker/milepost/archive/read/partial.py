"""Restores some of a checkpoint's files, or some of its tensors. Only the blocks that hold them are fetched."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from milepost.archive.read.extraction import extract_ranges, finish_ranges, finish_tree
from milepost.archive.read.gathering import Gatherer
from milepost.archive.read.memory_reader import MemoryReader
from milepost.archive.read.reader import Archive
from milepost.archive.read.target import set_attributes
from milepost.archive.read.tensor_export import TensorExport
from milepost.codec.base import Backend
from milepost.errors import Invalid, NotFound
from milepost.format.file_tree import Entry
from milepost.lanes import Advance
from milepost.stores.files import is_there, opened

TENSOR_FILE = "model.safetensors"


@dataclass(frozen=True)
class PartialRestore:
    """Globs, in which `*` also matches `/` and `.`."""

    include: Sequence[str] = ()
    tensors: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.tensors)

    def name_for(self, name: str, is_file: bool) -> str:
        return f"{PurePosixPath(name).stem}.safetensors" if is_file and self.tensors else name


def extract_partial(archive: Archive, partial: PartialRestore, root: Path, backend: Backend, advance: Advance) -> None:
    """Only without `tensors` may `root` be there already, as an interrupted call for the same excerpt has left it."""
    reader, name = MemoryReader(archive), archive.manifest.checkpoint.name
    gatherer, entries = Gatherer(reader, backend, advance), _included(archive.entries, partial.include, name)
    export = None
    if partial.tensors:
        holders = {entry.path for entry in entries if TensorExport.holds_tensors(reader, entry.path)}
        export = TensorExport(reader, backend, holders or set(reader.files), partial.tensors)
        path = TENSOR_FILE if archive.entries[0].kind == "directory" else ""
        entries = [entry for entry in entries if entry.path not in {*holders, path}]
        exported = Entry(path, "file", 0o644, archive.entries[0].mtime_ns)
    wanted = {parent for entry in entries for parent in _with_parents(entry.path)} | {""}
    directories = [entry for entry in archive.entries if entry.kind == "directory" and entry.path in wanted]
    files, links = ([entry for entry in entries if entry.kind == kind] for kind in ("file", "link"))
    if is_there(root):
        _continue(archive, [*directories, *files, *links], root, backend, advance)
        return
    for directory in directories:
        (root / directory.path).mkdir()
    for entry in files:
        (root / entry.path).touch(0o600)
        gatherer.copy(entry.path, 0, entry.size, root / entry.path, 0)
    if export:
        export.write(root / exported.path, gatherer)
        files.append(exported)
    gatherer.flush()
    for entry in files:
        with opened(root / entry.path, os.O_WRONLY) as descriptor:
            os.fsync(descriptor)
            set_attributes(descriptor, entry)
    finish_tree(root, [*directories, *links])


def _continue(archive: Archive, entries: list[Entry], root: Path, backend: Backend, advance: Advance) -> None:
    """Compares what is there with the archive's checksums, and fetches what is missing or wrong."""
    ranges = {entry.path: [(0, entry.size)] for entry in entries if entry.size}
    extract_ranges(archive, root, ranges, backend, advance, continuing=True)
    wanted = {entry.path for entry in entries}
    for entry in reversed(archive.entries):  # That has made every directory of the checkpoint.
        if entry.kind == "directory" and entry.path not in wanted:
            (root / entry.path).rmdir()
    finish_ranges(root, entries)


def _included(entries: list[Entry], patterns: Sequence[str], name: str) -> list[Entry]:
    """A pattern that matches a directory takes all that is in it."""
    chosen: set[str] = set()
    for given in patterns:
        pattern = given.removeprefix("./").rstrip("/")
        if not pattern or pattern.startswith("/"):
            raise Invalid(f"--include {given!r}: give a path inside the checkpoint, such as '*.json'")
        found = {
            entry.path
            for entry in entries
            if (entry.path or entry.kind == "file")
            and any(p == pattern or fnmatchcase(p, pattern) for p in _with_parents(entry.path or name))
        }
        if not found:
            files = [entry.path or name for entry in entries if entry.kind == "file"]
            raise NotFound(
                f"{name} has no file like {given!r}; it has {', '.join(files[:8])}" + ", ..." * (len(files) > 8)
            )
        chosen |= found
    return [entry for entry in entries if entry.path in chosen]


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
