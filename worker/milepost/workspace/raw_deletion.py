"""Deletes a raw checkpoint: it is renamed away, checked again where the trainer cannot reach it, and then removed."""

from collections.abc import Callable
from pathlib import Path

from milepost.errors import Conflict, SourceChanged, describe_os_error, os_errors
from milepost.format.checkpoint import new_token
from milepost.format.file_tree import Tree, scan
from milepost.planner.inventory import Raw
from milepost.repository.deletion import log_deletion
from milepost.stores.files import is_there, names_in
from milepost.workspace.directory import Workspace, move, remove
from milepost.workspace.journal import Journal

_CHECKING, _TRASH = "checking", "trash"
_SLASH = "\x01"
"""Replaces `/` in the name of an entry that is moved out of a subdirectory. No checkpoint's path contains it."""


def delete_raw(
    workspace: Workspace, raw: Raw, resumed: object, has_archived_bytes: Callable[[Path], bool], may_wait: bool
) -> None:
    """Deletes a raw checkpoint from the source, unless it has changed or training has restarted since the plan.

    `resumed` is the journal's version at the time of the plan. `has_archived_bytes` compares the files with the
    archive, and is called unless they are the very files that were archived.
    """
    locations, journal = raw.tree.locations, Journal(workspace)
    path = locations[0]

    def on_waiting() -> None:
        if not may_wait:  # A restore can take hours, and other runs need the worker.
            raise SourceChanged("the run is being resumed")

    with os_errors(f"delete {path}"), workspace.locked(on_waiting):
        if not any(map(is_there, locations)):
            return
        journal.check_not_resumed_since(resumed)
        raw.tree.check_unchanged()
        if not journal.is_as_archived(raw) and not has_archived_bytes(raw.tree.root):
            raise Conflict(f"{path} has its archive's sizes and times but other bytes, so it stays; see which is right")
        recover(workspace)
        before, checking = {location: scan(location) for location in locations}, workspace.subdirectory(_CHECKING)
        raw.tree.check_unchanged()
        try:
            for location, tree in before.items():
                move(location, held := checking / str(location.relative_to(workspace.directory)).replace("/", _SLASH))
                if not _same_files(scan(held), tree):
                    raise SourceChanged(f"{path} was saved again just now, so it stays")
            # One rename, so that the entries of a checkpoint all go or are all put back.
            move(checking, trashed := workspace.subdirectory(_TRASH) / new_token())
            remove(trashed)
        finally:
            recover(workspace)


def _same_files(after: Tree, before: Tree) -> bool:
    # The rename itself moves the ctime of the root.
    return after.fingerprint == before.fingerprint and after.inodes[1:] == before.inodes[1:]


def has_leftovers(workspace: Workspace) -> bool:
    """Whether a deletion was interrupted, and `recover` has work to do."""
    return bool(names_in(workspace.path / _CHECKING) or names_in(workspace.path / _TRASH))


def clear_leftovers(workspace: Workspace) -> list[str]:
    """Takes the lock and calls `recover`."""
    with os_errors(f"clear {workspace.path}"), workspace.locked():
        return recover(workspace)


def recover(workspace: Workspace) -> list[str]:
    """Finishes interrupted deletions: puts back what was not checked yet, and removes the rest. Returns warnings.

    The caller holds the workspace's lock.
    """
    for name in names_in(workspace.path / _CHECKING):
        held = workspace.path / _CHECKING / name
        try:
            move(held, workspace.directory / name.replace(_SLASH, "/"))
        except (FileExistsError, FileNotFoundError):
            workspace.move_aside(held)
    warnings = []
    for name in names_in(workspace.path / _TRASH):
        try:
            remove(workspace.path / _TRASH / name)
            log_deletion(name, workspace.path / _TRASH, "the deletion of this raw checkpoint was interrupted")
        except OSError as error:
            warnings.append(str(describe_os_error(f"remove {workspace.path / _TRASH / name}", error)))
    return warnings
