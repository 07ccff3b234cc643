"""Brings a checkpoint back: staged out of sight, checked, and then renamed into place."""

import filecmp
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from milepost.archive.read.extraction import differing, extract
from milepost.archive.read.partial import PartialRestore, extract_partial
from milepost.archive.read.reader import Archive
from milepost.archive.read.target import set_attributes
from milepost.archive.transfer import Stopwatch, Transfer
from milepost.errors import NO_ROOM, Conflict, Corrupt, Invalid, MilepostError, NotFound, os_errors
from milepost.format.file_tree import Entry, digest_of, scan
from milepost.format.manifest import Checkpoint
from milepost.inventory.selection import Selector
from milepost.inventory.tiers import Tiers
from milepost.lanes import Advance
from milepost.planner.inventory import TierState, archived, rollbacks_in
from milepost.planner.ownership import run_filter_for
from milepost.policy.models import Restore
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Copy
from milepost.stores.files import is_there, make_directories, names_in
from milepost.workspace.directory import Workspace, check_not_through_a_link, move, remove

_STAGING, _PART = "staging", ".part-"


class Origin(NamedTuple):
    tier: str | None
    catalog: Catalog
    copy: Copy


class Staged(NamedTuple):
    path: Path
    root: Entry
    origin: Origin


@dataclass(frozen=True)
class Restored:
    checkpoint: Checkpoint
    path: Path
    origin: Origin | None
    """None if it was already there."""
    seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    size: int | None = None
    """Where that is not the whole checkpoint's."""
    is_whole: bool = True
    """False for a share of a restore that others have yet to finish."""


def origins_in(tiers: Tiers, states: dict[str, TierState], id_: str) -> list[Origin]:
    """The copies of one checkpoint, nearest first."""
    held = {name: state.contents.copies.get(id_) for name, state in states.items()}
    return [Origin(name, tiers.catalogs[name], copy) for name, copy in held.items() if copy]


def rest_of(origins: Sequence[Origin]) -> list[Origin]:
    """The archive that has the entries which this checkpoint's own archive lacks, in the first store with one."""
    for tier, catalog, copy in origins:
        rests = [found for found in catalog.scan().copies.values() if found.checkpoint.rest_of == copy.checkpoint.id]
        if rests:
            return [
                Origin(
                    tier,
                    catalog,
                    max(rests, key=lambda found: (found.checkpoint.file_count, found.checkpoint.changed_at)),
                )
            ]
    return []


def find_in_tiers(
    tiers: Tiers, rules: Restore, selector: Selector, only: str | None, needs_all: bool = False
) -> tuple[list[Origin], list[str]]:
    """The copies of the checkpoint that is picked from the tiers, and warnings."""
    if only and only not in tiers.catalogs:
        raise Invalid(f"the policy has no tier {only}; it has {', '.join(tiers.catalogs)}")
    states = {name: state for name, state in tiers.scan().items() if only in (None, name)}
    errors = [state.error for state in states.values() if state.error]
    if errors and needs_all:
        raise errors[0]
    # An unreachable tier could hold a later checkpoint, but not a better match for an id.
    if errors and not selector.id and rules.on_unreachable_tier == "Fail":
        raise type(errors[0])(f"{errors[0]}" + " (naming a tier uses that one alone)" * (len(states) > 1))
    unreadable = {id_: error for state in states.values() for id_, error in state.contents.unreadable.items()}
    try:
        where = f"the tier {only}" if only else "the policy"
        view = run_filter_for(
            [source_record for state in states.values() for source_record in state.contents.source_records], tiers.place
        )
        checkpoint = selector.pick_preferring(view, archived(states).values(), rollbacks_in(states), unreadable, where)
    except NotFound as missing:
        raise (errors[0] if errors else missing) from None
    return origins_in(tiers, states, checkpoint.id), [*map(str, errors)]


def restore(
    origins: Sequence[Origin], directory: Path, transfer: Transfer, partial: PartialRestore | None = None
) -> Restored:
    """Restore as `directory/<name>`, from the first of these copies that is good. Nothing is ever overwritten."""
    checkpoint, warnings = origins[0].copy.checkpoint, list[str]()
    with os_errors(f"restore into {directory}"):
        workspace = workspace_of(directory)
        target = workspace.directory / checkpoint.paths[0]
        with workspace.locked():
            if partial:
                return _restore_excerpt(origins, workspace, transfer, partial)
            if is_in_place(origins, workspace.directory, transfer):
                clear_staging(workspace, but=checkpoint)
                remove(_staging_path(workspace, checkpoint))
                return Restored(checkpoint, target, None)
            transfer.backend  # noqa: B018  CUDA's start-up is not part of the restore's time
            watch = Stopwatch()
            try:
                staged = stage(origins, workspace, transfer, warnings)
            except MilepostError as error:
                if is_there(kept := _staging_path(workspace, checkpoint)):
                    raise type(error)(f"{error} (the next try goes on from what is staged in {kept})") from error
                raise
            publish_into(staged, workspace.directory)
    return Restored(checkpoint, target, staged.origin, watch.lap(), warnings)


def workspace_of(directory: Path) -> Workspace:
    if is_there(directory) and not directory.is_dir():
        raise Conflict(f"{directory} is not a directory")
    make_directories(directory)
    return Workspace(Path(os.path.realpath(directory)))


def is_in_place(origins: Sequence[Origin], directory: Path, transfer: Transfer) -> bool:
    """Raises Conflict if something else has its name. An interrupted restore may have left some of its entries."""
    _, catalog, copy = min(origins, key=lambda origin: origin.copy.damaged)
    checkpoint = copy.checkpoint
    if not (there := [path for path in checkpoint.paths if is_there(directory / path)]):
        return False
    if not checkpoint.entries:
        target = directory / checkpoint.name
        is_same = scan(target).fingerprint in checkpoint.fingerprints and has_archived_bytes(origins, target, transfer)
    else:
        archive, tree = Archive(catalog.store, copy.manifest), scan(directory, there)
        tops = tuple(f"{path}/" for path in there)
        archived = [e for e in archive.entries if e.kind == "file" and f"{e.path}/".startswith(tops)]
        is_same = {e.path: e.size for e in archived} == {path: e.size for path, e in tree.files.items()}
        is_same = is_same and not differing(archive, directory, archived, transfer.threads)
    if not is_same:
        raise Conflict(f"{directory / there[0]} exists and is not this checkpoint; move it away, or restore elsewhere")
    return len(there) == len(checkpoint.paths)


def _restore_excerpt(
    origins: Sequence[Origin], workspace: Workspace, transfer: Transfer, partial: PartialRestore
) -> Restored:
    checkpoint, warnings, watch = origins[0].copy.checkpoint, list[str](), Stopwatch()
    staged = _stage_excerpt(origins, workspace, transfer, warnings, partial)
    target = workspace.directory / partial.name_for(checkpoint.name, staged.root.kind == "file")
    size = (tree := scan(staged.path)).size
    if not is_there(target):
        publish(staged, target)
        return Restored(checkpoint, target, staged.origin, watch.lap(), warnings, size)
    try:
        files = tree.files.values()
        if scan(target).fingerprint not in tree.fingerprints or not all(
            filecmp.cmp(file.under(staged.path), file.under(target), shallow=False) for file in files
        ):
            raise Conflict(
                f"{target} exists and is not this part of the checkpoint; move it away, or restore elsewhere"
            )
    finally:
        remove(staged.path)
    return Restored(checkpoint, target, None, size=size)


def stage(origins: Sequence[Origin], workspace: Workspace, transfer: Transfer, warnings: list[str]) -> Staged:
    def write(archive: Archive, path: Path, advance: Advance) -> None:
        extract(archive, path, transfer.backend, advance)

    return stage_by(write, origins, workspace, transfer, warnings)


def stage_by(
    write: Callable[[Archive, Path, Advance], None],
    origins: Sequence[Origin],
    workspace: Workspace,
    transfer: Transfer,
    warnings: list[str],
    partial: PartialRestore | None = None,
) -> Staged:
    """Writes a checkpoint into the staging directory, with the workspace locked.

    What an attempt that failed or was killed has written stays there. `write` must compare that with the archive's
    checksums, and fetch whatever is missing or wrong.
    """
    checkpoint = origins[0].copy.checkpoint
    path = _staging_path(workspace, checkpoint, partial)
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
    return Staged(path, archive.entries[0], origin)


def _stage_excerpt(
    origins: Sequence[Origin], workspace: Workspace, transfer: Transfer, warnings: list[str], partial: PartialRestore
) -> Staged:
    """Chosen tensors are always staged from the beginning: the archive has no checksums for their file."""

    def write(archive: Archive, path: Path, advance: Advance) -> None:
        if partial.tensors:
            remove(path)
        extract_partial(archive, partial, path, transfer.backend, advance)

    try:
        return stage_by(write, origins, workspace, transfer, warnings, partial)
    except Exception:
        if partial.tensors:
            remove(_staging_path(workspace, origins[0].copy.checkpoint, partial))
        raise


def _staging_path(workspace: Workspace, checkpoint: Checkpoint, partial: PartialRestore | None = None) -> Path:
    """Its name begins with the checkpoint's id, also for the archive that has the rest of that checkpoint's entries."""
    part = _PART + digest_of([repr(partial)])[:16] if partial else ""
    return workspace.path / _STAGING / (".".join(filter(None, (checkpoint.rest_of, checkpoint.id))) + part)


def clear_staging(workspace: Workspace, but: Checkpoint | None = None, partial: PartialRestore | None = None) -> None:
    """With the workspace locked. It may hold terabytes of an unfinished restore that nobody wants any longer.

    Of the checkpoint `but`, what was staged for a whole restore stays, and what was staged for this excerpt.
    """
    for name in names_in(workspace.path / _STAGING):
        is_whole = but and name.startswith(but.rest_of or but.id) and _PART not in name
        if not (is_whole or (but and name == _staging_path(workspace, but, partial).name)):
            remove(workspace.path / _STAGING / name)


def from_first_good(
    origins: Sequence[Origin], transfer: Transfer, warnings: list[str], read: Callable[[Archive, Advance], None]
) -> tuple[Archive, Origin]:
    """Raises Corrupt only if every copy is damaged, and OSError if the fault is the target's."""
    failures: list[MilepostError] = []
    for origin in sorted(origins, key=lambda origin: origin.copy.damaged):
        try:
            with transfer.reading("restore", origin.catalog, origin.copy.manifest) as (archive, advance):
                read(archive, advance)
        except MilepostError as error:
            failures.append(error)
        else:
            warnings += map(str, failures)
            return archive, origin
    raise min(failures, key=lambda error: isinstance(error, Corrupt))


def publish(staged: Staged, target: Path) -> None:
    # Beforehand too: Trainer rotates by the directories' mtimes, and a kill may follow the move.
    writable = stat.S_IRWXU * (staged.root.kind == "directory")
    set_attributes(staged.path, staged.root._replace(mode=staged.root.mode | writable))
    move(staged.path, target)
    set_attributes(target, staged.root)


def publish_into(staged: Staged, directory: Path) -> None:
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


def has_archived_bytes(origins: Sequence[Origin], path: Path, transfer: Transfer) -> bool:
    """For files that have the checkpoint's names and sizes."""
    _, catalog, copy = min(origins, key=lambda origin: origin.copy.damaged)
    return Archive(catalog.store, copy.manifest).matches(path, transfer.threads)
