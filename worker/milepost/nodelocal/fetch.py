"""Restores a checkpoint to one node: fetches what its ranks will read, and reuses the files that it still has."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile

from milepost.archive.read.extraction import Ranges, differing, extract_ranges, finish_ranges
from milepost.archive.read.memory_reader import MemoryReader
from milepost.archive.read.reader import Archive
from milepost.archive.transfer import Transfer
from milepost.codec.base import Backend
from milepost.errors import MilepostError
from milepost.format.file_tree import Entry, Tree, scan
from milepost.inventory.node_volume import NodeVolume, Piece, pattern_of
from milepost.lanes import Advance
from milepost.nodelocal.placeholders import can_omit_items, mark_omitted
from milepost.restore.origins import Origin
from milepost.restore.staging import publish, stage
from milepost.stores.files import is_there
from milepost.tensorfiles import dcp
from milepost.tensorfiles.base import NotUnderstood, NotWhole, Window
from milepost.workspace.directory import Workspace, move, remove

ALL = "all"
"""The value of `Piece.fetched` for a whole checkpoint."""


class Fetch:
    """One restore to a node's volume. The caller holds the workspace's lock, and handles OSError."""

    def __init__(self, workspace: Workspace, volume: NodeVolume, transfer: Transfer, rank: str, only_own: bool) -> None:
        self._workspace, self._volume, self._transfer, self._rank = workspace, volume, transfer, rank
        self._only_own, self._selection = only_own, f"{rank}'s" if only_own else ALL
        self._own: set[str] = set()
        self._kept: set[str] = set()
        self._has_fetched = False
        self.moved_aside: list[Path] = []

    def put_in_place(self, origins: Sequence[Origin], warnings: list[str]) -> Origin | None:
        """Restores the checkpoint and returns the copy that was read, or None if nothing had to be fetched."""
        checkpoint = origins[0].copy.checkpoint
        path, piece = self._workspace.directory / checkpoint.name, self._volume.piece(checkpoint.name)
        old = None
        with suppress(MilepostError):  # It is not there, or cannot be read.
            old = scan(path)
        is_unchanged = old and piece and (piece.inode_digest, piece.checkpoint) == (old.inode_digest, checkpoint.id)
        verified = piece if is_unchanged else None
        if verified and self._suffices(verified.fetched):
            return None

        def write(archive: Archive, staging: Path, _: Backend, advance: Advance) -> None:
            self._write(archive, staging, advance, old, verified)

        staged = stage(origins, self._workspace, self._transfer, warnings, write)
        if old and (verified or all(e.path in self._kept for e in old.entries if e.kind != "directory")):
            move(path, discarded := staged.path.with_name("replaced"))
            remove(discarded)
        elif is_there(path):
            self.moved_aside.append(self._workspace.move_aside(path))
        publish(staged, path)
        tree = scan(path)
        files, selection = [*tree.files.values()], self._selection
        piece = Piece(inode_digest=tree.inode_digest, checkpoint=checkpoint.id, inherited=files, fetched=selection)
        self._volume.write_piece(checkpoint.name, piece)
        return staged.origin if self._has_fetched else None

    def _suffices(self, fetched: str | None) -> bool:
        return fetched == self._selection

    def _write(
        self, archive: Archive, staging: Path, advance: Advance, old: Tree | None, verified: Piece | None
    ) -> None:
        parts = zip(archive.manifest.parts, archive.indexes, strict=True)
        self._own = {entry.path for part, index in parts if part.node == self._rank for entry in index.entries}
        ranges, holes = _wanted(archive, self._own if self._only_own else set(), self._transfer.backend)
        self._kept = self._still_there(archive, old, verified) if old else set()
        continuing = self._tidy(staging, ranges)
        missing = {path: found for path, found in ranges.items() if path not in self._kept}
        self._has_fetched = bool(missing)
        extract_ranges(archive, staging, missing, self._transfer.backend, advance, continuing)
        for path in holes.keys() & missing:
            mark_omitted(f"{staging}/{path}", holes[path])
        self._link_kept(staging, archive.manifest.checkpoint.name)
        finish_ranges(staging, [e for e in archive.entries if not e.size or e.path in ranges or e.path in self._kept])

    def _tidy(self, staging: Path, wanted: Collection[str]) -> bool:
        """Removes what an interrupted restore has staged and this one cannot use. Returns whether there was one."""
        continuing = staging.exists()
        for entry in scan(staging).files.values() if continuing else ():
            # A staged file with several links is the trainer's own, from an interrupted restore. Never write to it.
            if os.lstat(entry.under(staging)).st_nlink > 1 or entry.path not in wanted:
                os.unlink(entry.under(staging))
        return continuing

    def _link_kept(self, staging: Path, name: str) -> None:
        for path in self._kept:
            (staging / path).unlink(missing_ok=True)
            os.link(self._workspace.directory / name / path, staging / path)

    def _still_there(self, archive: Archive, old: Tree, verified: Piece | None) -> set[str]:
        alike = [e for e in archive.entries if (found := old.files.get(e.path)) and same_listing(found, e)]
        # Only the files that this rank drained itself skip the comparison. Fetched files may have holes.
        doubtful = [entry for entry in alike if not verified or verified.fetched or entry.path not in self._own]
        return {entry.path for entry in alike} - differing(archive, old.root, doubtful, self._transfer.threads)


def same_listing(found: Entry, archived: Entry) -> bool:
    return (found.kind, found.size, found.mtime_ns) == (archived.kind, archived.size, archived.mtime_ns)


def _wanted(archive: Archive, own: set[str], backend: Backend) -> tuple[Ranges, dict[str, list[dcp.Item]]]:
    """The byte ranges to fetch, and the DCP items between them.

    That is all but other nodes' files and DCP tensors that have a counterpart in `own`.
    """
    files = [entry for entry in archive.entries if entry.size]
    sizes, holes = {file.path: file.size for file in files}, {}
    patterns = set(map(pattern_of, own))
    ranges: dict[str, list[tuple[int, int]]] = {
        file.path: [(0, file.size)]
        for file in files
        if file.path in own
        or file.path.endswith((dcp.SHARD_SUFFIX, dcp.METADATA))
        or pattern_of(file.path) not in patterns
    }
    for file in files if own else ():
        if PurePosixPath(file.path).name == dcp.METADATA:
            shards = _items(archive, file, backend)
            ours = {item.name for path, items in shards.items() if path in own for item in items}
            for path, items in shards.items():
                if path in ranges and path not in own and can_omit_items(items, sizes[path]):
                    holes[path] = [item for item in items if item.name in ours]
                    ranges[path] = sorted((i.offset, i.offset + i.length) for i in items if i.name not in ours)
    return ranges, holes


def _items(archive: Archive, metadata: Entry, backend: Backend) -> dict[str, list[dcp.Item]]:
    with TemporaryFile() as file:
        file.write(MemoryReader(archive).read(backend, metadata.path, metadata.size, 0))
        file.flush()
        try:
            shards = dcp.parse_metadata(Window(file.fileno(), 0, metadata.size))
        except (NotUnderstood, NotWhole):
            return {}
    return {str(PurePosixPath(metadata.path).parent / name): items for name, items in shards.items()}
