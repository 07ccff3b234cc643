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
from milepost.errors import NO_ROOM
from milepost.format.file_tree import Entry, digest_of
from milepost.format.manifest import Checkpoint
from milepost.lanes import Advance
from milepost.restore.origins import Origin, from_first_good
from milepost.stores.files import is_there, make_directories, names_in
from milepost.workspace.directory import Workspace, check_not_through_a_link, move, remove

_STAGING, _PART = "staging", ".part-"


class StagedRestore(NamedTuple):
    path: Path
    root: Entry
    origin: Origin


def stage(origins: Sequence[Origin], workspace: Workspace, transfer: Transfer, warnings: list[str]) -> StagedRestore:
    def write(archive: Archive, path: Path, advance: Advance) -> None:
        extract(archive, path, transfer.backend, advance)

    return stage_with(write, origins, workspace, transfer, warnings)


def stage_with(
    write: Callable[[Archive, Path, Advance], None],
    origins: Sequence[Origin],
    workspace: Workspace,
    transfer: Transfer,
    warnings: list[str],
    partial: PartialRestore | None = None,
) -> StagedRestore:
    """Writes a checkpoint into the staging directory, with the workspace locked.

    What an attempt that failed or was killed has written stays there. `write` must compare that with the archive's
    checksums, and fetch whatever is missing or wrong.
    """
    checkpoint = origins[0].copy.checkpoint
    path = staging_path(workspace, checkpoint, partial)
    workspace.subdirectory(_STAGING)
    if not checkpoint.run_file:  # A resume restores those first, and then goes on with its checkpoint.
        clear_staging(workspace, but=checkpoint, partial=partial)
    was_there, has_written = is_there(path), False

    def read(archive: Archive, advance: Advance) -> None:
        def note(count: int) -> None:
            nonlocal has_written
            has_written = True
            advance(count)

        write(archive, path, note)

    try:
        archive, origin = from_first_good(origins, transfer, warnings, read)
    except Exception as error:
        # A full volume is the trainer's too. Any other fault of the target may lie in what was staged before.
        is_in_the_way = isinstance(error, OSError) and (error.errno in NO_ROOM or was_there)
        if is_in_the_way or not (was_there or has_written):
            remove(path)
        raise
    return StagedRestore(path, archive.entries[0], origin)


def stage_partial(
    origins: Sequence[Origin], workspace: Workspace, transfer: Transfer, warnings: list[str], partial: PartialRestore
) -> StagedRestore:
    """Chosen tensors are always staged from the beginning: the archive has no checksums for their file."""

    def write(archive: Archive, path: Path, advance: Advance) -> None:
        if partial.tensors:
            remove(path)
        extract_partial(archive, partial, path, transfer.backend, advance)

    try:
        return stage_with(write, origins, workspace, transfer, warnings, partial)
    except Exception:
        if partial.tensors:
            remove(staging_path(workspace, origins[0].copy.checkpoint, partial))
        raise


def staging_path(workspace: Workspace, checkpoint: Checkpoint, partial: PartialRestore | None = None) -> Path:
    """Its name begins with the checkpoint's id, also for the archive that has the rest of that checkpoint's entries."""
    part = _PART + digest_of(map(repr, astuple(partial)))[:16] if partial else ""
    return workspace.path / _STAGING / (".".join(filter(None, (checkpoint.rest_of, checkpoint.id))) + part)


def clear_staging(workspace: Workspace, but: Checkpoint | None = None, partial: PartialRestore | None = None) -> None:
    """With the workspace locked. It may hold terabytes of an unfinished restore that nobody wants any longer.

    Of the checkpoint `but`, what was staged for a whole restore stays, and what was staged for this excerpt.
    """
    for name in names_in(workspace.path / _STAGING):
        is_whole = but and name.startswith(but.rest_of or but.id) and _PART not in name
        if not (is_whole or (but and name == staging_path(workspace, but, partial).name)):
            remove(workspace.path / _STAGING / name)


def publish(staged: StagedRestore, target: Path) -> None:
    # Beforehand too: Trainer rotates by the directories' mtimes, and a kill may follow the move.
    writable = stat.S_IRWXU * (staged.root.kind == "directory")
    set_attributes(staged.path, staged.root._replace(mode=staged.root.mode | writable))
    move(staged.path, target)
    set_attributes(target, staged.root)


def publish_into(staged: StagedRestore, directory: Path) -> None:
    """Each of its entries that is not there yet. The first goes last, since that is the one a trainer looks for."""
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
