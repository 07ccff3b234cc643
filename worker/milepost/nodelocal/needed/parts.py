"""Opens only those parts of an archive that have the files which a node wants."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from milepost.archive.read.reader import Archive, DamagedCopy, Pack
from milepost.errors import Corrupt
from milepost.format.checkpoint import RelativePath, Size
from milepost.format.file_tree import Entry
from milepost.format.index import Index
from milepost.format.manifest import Manifest, Part
from milepost.stores.base import Store


class _ListedFile(NamedTuple):
    path: RelativePath
    mode: int
    mtime_ns: int
    size: Size
    parts: Annotated[list[Size], Field(min_length=1)]


_LISTING = TypeAdapter(tuple[list[Size], list[_ListedFile]])
_Indexes = dict[str, tuple[bytes, Index]]


def list_parts(store: Store, manifest: Manifest) -> bytes:
    """Reads every index, and returns which parts have entries without bytes, and which parts have each file."""
    bare, parts = set(), defaultdict(list)
    for number, index in enumerate(Archive(store, manifest).indexes):
        for entry in index.entries:
            if entry.size:
                parts[entry].append(number)
            else:
                bare.add(number)
    files = sorted((entry.path, entry.mode, entry.mtime_ns, entry.size, found) for entry, found in parts.items())
    return json.dumps([sorted(bare), files]).encode()


class SomeParts(Archive):
    """An archive of only some of a copy's parts. Damage in them is reported as damage of the whole copy."""

    def __init__(self, store: Store, manifest: Manifest, numbers: Iterable[int], known: _Indexes) -> None:
        """`known` has the indexes that have been read already, by part, and gains the others."""
        self._copy_id, self._known = manifest.copy_id, known
        super().__init__(store, manifest.replace(parts=[manifest.parts[number] for number in sorted(numbers)]))

    def _fetch_index(self, part: Part) -> tuple[bytes, Index]:
        if part.key not in self._known:
            self._known[part.key] = super()._fetch_index(part)
        return self._known[part.key]

    @contextmanager
    def labelling_errors(self, pack: Pack | None = None, suspects: Iterable[str] = ()) -> Iterator[None]:
        try:
            with super().labelling_errors(pack, suspects):
                yield
        except DamagedCopy as damage:
            damage.copy_id = self._copy_id
            raise


class PartListing:
    """A copy's files that have bytes, from the result of `list_parts`."""

    def __init__(self, store: Store, manifest: Manifest, listed: bytes) -> None:
        self._store, self._manifest, self._indexes = store, manifest, _Indexes()
        try:
            self._bare, files = _LISTING.validate_python(json.loads(listed))
        except (ValueError, ValidationError):
            raise Corrupt(f"the first tier's list of the files of {manifest.checkpoint.name} is not valid") from None
        self.files = {f.path: Entry(f.path, "file", f.mode, f.mtime_ns, f.size) for f in files}
        self.writers = {file.path: manifest.parts[file.parts[0]].node for file in files}
        """The rank of the node that each file was drained from."""
        self._parts = {file.path: file.parts for file in files}
        self._joined: dict[int, set[int]] = defaultdict(set)  # A copy that was made in shares splits files.
        for file in files:
            for number in file.parts:
                self._joined[number].update(file.parts)

    def open(self, paths: Iterable[str]) -> SomeParts:
        """Opens the parts that have these files, and those with the directories, links and empty files."""
        numbers, waiting = set[int](), {*self._bare, *(number for path in paths for number in self._parts[path])}
        while waiting:
            numbers.add(number := waiting.pop())
            waiting |= self._joined[number] - numbers
        return SomeParts(self._store, self._manifest, numbers, self._indexes)
