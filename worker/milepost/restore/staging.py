"""Stages a restore in the workspace, where no trainer can see it, and then renames it into place."""

import stat
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from milepost.archive.read.extraction import extract
from milepost.archive.read.partial import PartialRestore, extract_partial
from milepost.archive.read.reader import Archive
from milepost.archive.read.target import set_attributes
from milepost.archive.transfer import Transfer
from milepost.codec.base import Backend
from milepost.errors import NO_ROOM
from milepost.format.checkpoint import Checkpoint
from milepost.format.file_tree import Entry, digest_of
from milepost.lanes import Advance
from milepost.restore.origins import Origin, from_first_good
from milepost.stores.files import is_there, make_directories, names_in
from milepost.workspace.directory import Workspace, check_not_through_a_link, move, remove

STAGING, _PART = "staging", ".part-"


class StagedRestore(NamedTuple):
    """A checkpoint that is written and checked in the workspace, and ready to be renamed into place."""

    path: Path
    root: Entry
    origin: Origin


def stage(
    origins: Sequence[Origin],
    workspace: Workspace,
    transfer: Transfer,
    warnings: list[str],
    write: Callable[[Archive, Path, Backend, Advance], None] = extract,
    partial: PartialRestore | None = None,
) -> StagedRestore:
    """Stages a checkpoint by calling `write`, which by default writes all of it. The caller holds the workspace's lock.

    What an earlier try wrote is still there. `write` must compare it with the archive's checksums, and fetch only what
    is missing or wrong.
    """
    checkpoint = origins[0].copy.checkpoint
    path = staging_path(workspace, checkpoint, partial)
    workspace.subdirectory(STAGING)
    if not checkpoint.run_file:  # A resume restores run files first, and must not lose its staged checkpoint.
        clear_staging(workspace, but=checkpoint, partial=partial)
    was_there, has_written = is_there(path), False

    def read(archive: Archive, advance: Advance) -> None:
        def note(count: int) -> None:
            nonlocal has_written
            has_written = True
            advance(count)

        write(archive, path, transfer.backend, note)

    try:
        archive, origin = from_first_good(origins, transfer, warnings, read)
    except Exception as error:
        workspace.check_lock_is_held()  # What is staged may be another process's by now.
        # Keep what is staged for the next try, unless it fills the volume that the trainer needs, or an earlier try's
        # files may be the cause of this error.
        is_in_the_way = isinstance(error, OSError) and (error.errno in NO_ROOM or was_there)
        if is_in_the_way or not (was_there or has_written):
            remove(path)
        raise
    return StagedRestore(path, archive.entries[0], origin)


def stage_partial(
    origins: Sequence[Origin], workspace: Workspace, transfer: Transfer, warnings: list[str], partial: PartialRestore
) -> StagedRestore:
    """Stages some files or tensors. Tensors always start from scratch: the archive has no checksums for their file."""

    def write(archive: Archive, path: Path, backend: Backend, advance: Advance) -> None:
        if partial.tensors:
            remove(path)
        extract_partial(archive, partial, path, backend, advance)

    try:
        return stage(origins, workspace, transfer, warnings, write, partial)
    except Exception:
        if partial.tensors:
            remove(staging_path(workspace, origins[0].copy.checkpoint, partial))
        raise


def staging_path(workspace: Workspace, checkpoint: Checkpoint, partial: PartialRestore | None = None) -> Path:
    """Where a restore is staged. For an archive of remaining entries, the name begins with its checkpoint's id."""
    part = _PART + digest_of(map(repr, astuple(partial)))[:16] if partial else ""
    return workspace.path / STAGING / (".".join(filter(None, (checkpoint.rest_of, checkpoint.id))) + part)


def clear_staging(workspace: Workspace, but: Checkpoint | None = None, partial: PartialRestore | None = None) -> None:
    """Removes unfinished restores, which may hold terabytes. The caller holds the workspace's lock.

    What was staged for the checkpoint `but` stays, if it was for a whole restore or for this `partial` one.
    """
    for name in names_in(workspace.path / STAGING):
        is_whole = but and name.startswith(but.rest_of or but.id) and _PART not in name
        if not (is_whole or (but and name == staging_path(workspace, but, partial).name)):
            remove(workspace.path / STAGING / name)


def publish(staged: StagedRestore, target: Path) -> None:
    """Renames a staged file or directory to `target`, with its archived mode and time."""
    # Set the time before the rename too: Hugging Face's Trainer rotates checkpoints by mtime, and we may be killed
    # right after the rename.
    writable = stat.S_IRWXU * (staged.root.kind == "directory")
    set_attributes(staged.path, staged.root._replace(mode=staged.root.mode | writable))
    move(staged.path, target)
    set_attributes(target, staged.root)


def publish_into(staged: StagedRestore, directory: Path) -> None:
    """Renames the staged entries that `directory` lacks into it. The first, which trainers look for, goes last."""
    checkpoint = staged.origin.copy.checkpoint
    if not checkpoint.entries:
        publish(staged, directory / checkpoint.name)
        return
    for path in reversed(checkpoint.entries):
        check_not_through_a_link(staged.path, path)
        check_not_through_a_link(directory, path)
        if is_there(staged.path / path) and not is_there(directory / path):
            make_directories((directory / path).parent)
            move(staged.path / path, directory / path)
    remove(staged.path)
