"""Restores some of a checkpoint's files, or some of its tensors. Only the blocks that hold them are fetched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from milepost.archive.read.extraction import extract
from milepost.archive.read.reader import Archive
from milepost.archive.read.tensor_export import file_of_tensors
from milepost.archive.tensors.files import holds_tensors
from milepost.codec.base import Backend
from milepost.errors import Invalid, NotFound
from milepost.format.file_tree import Entry
from milepost.lanes import Advance
from milepost.stores.files import sync_directory

TENSOR_FILE = "model.safetensors"


@dataclass(frozen=True)
class PartialRestore:
    """Selects what to restore by globs of file paths and of tensor names. `*` also matches `/` and `.`."""

    include: Sequence[str] = ()
    tensors: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.tensors)

    def name_for(self, name: str, is_file: bool) -> str:
        return f"{PurePosixPath(name).stem}.safetensors" if is_file and self.tensors else name


def extract_partial(archive: Archive, partial: PartialRestore, root: Path, backend: Backend, advance: Advance) -> None:
    """Writes the selected files as `root`, and the selected tensors as one safetensors file.

    Without `tensors`, this continues from what an interrupted call left at `root`. With them, `root` must not exist.
    """
    entries, top = included(archive.entries, partial.include, archive.manifest.checkpoint.name), archive.entries[0]
    exported = Entry(TENSOR_FILE if top.kind == "directory" else "", "file", 0o644, top.mtime_ns)
    export = None
    if partial.tensors:
        holders = {entry.path for entry in entries if entry.kind == "file" and holds_tensors(archive, entry.path)}
        export = file_of_tensors(archive, backend, holders, partial.tensors)
        entries = [entry for entry in entries if entry.path not in holders and entry.path != exported.path]
    paths = {entry.path for entry in entries}
    parents = {parent for path in paths for parent in _with_parents(path)} | {""}
    wanted = [entry for entry in archive.entries if entry.path in (parents if entry.kind == "directory" else paths)]
    extract(archive, root, backend, advance, wanted)
    if export:
        export.write(root, exported, advance)
        sync_directory((root / exported.path).parent)


def included(entries: list[Entry], patterns: Sequence[str], name: str) -> list[Entry]:
    """The entries that match any pattern. A pattern that matches a directory includes all that is in it."""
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
