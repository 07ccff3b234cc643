"""Gathers the facts from which `planner.ownership` decides which source owns the stores, and applies the decision."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from milepost.errors import Conflict, MilepostError
from milepost.format.checkpoint import Checkpoint, checkpoint_id
from milepost.format.identities import SourceRecord
from milepost.inventory.tiers import Tiers, in_tier
from milepost.planner.inventory import Raw, SourceState, TierState
from milepost.planner.ownership import Ownership, OwnershipStatus, SourceAddress, run_filter_for
from milepost.workspace.directory import Workspace
from milepost.workspace.journal import Journal

States = dict[str, TierState]


class ForeignStore(Conflict):
    """A tier holds another source's run. That is an error for a sync, but does not keep a job from starting."""

    reason = "Conflict"


def ownership_of_directory(
    workspace: Workspace,
    recorded: list[SourceRecord],
    tiers: Tiers,
    states: States,
    known: Collection[str],
    scan: Callable[[], SourceState],
    is_resuming: bool,
) -> OwnershipStatus:
    """Decides ownership for a source on one shared volume.

    `recorded` and `known` are the source records and tier keys in its journal. `scan` is called only if the source has
    no record yet, to compare its saves with the archives.
    """
    ownership = _ownership(tiers.place._replace(inode=Journal(workspace).inode()), recorded, states)
    if ownership.own:
        return ownership.of_known_source(records_of_former_owners(ownership))
    source = scan()
    saves = [raw.checkpoint for raw in source.raws or source.run_files if not raw.checkpoint.is_a_small_file]
    # A read-only source cannot record which stores it has used, so it may have used any of them.
    is_read_only = not os.access(workspace.directory, os.W_OK) and not workspace.path.is_dir()
    unowned = {name for name, state in states.items() if not (state.marker and state.marker.owner)}
    open_tiers = [name for name in states if name in unowned or tiers.keys[name] in known or is_read_only]
    status = ownership.of_new_source(saves, is_resuming, open_tiers)
    return replace(status, pending=None) if source.error or not workspace.directory.is_dir() else status


def ownership_by_uid(tiers: Tiers, states: States, is_resuming: bool) -> OwnershipStatus:
    """Decides ownership for node-local volumes, by the policy's uid. A policy without a uid is the owner."""
    ownership = _ownership(tiers.place, [], states)
    if not tiers.uid:
        return OwnershipStatus(run_filter_for(ownership.source_records))
    if ownership.own:
        return ownership.of_known_source(())
    return ownership.of_new_source([], is_resuming, open_tiers=states)


def own_contents(status: OwnershipStatus, states: States) -> States:
    """Filters each tier down to this source's run. A tier that belongs to another source gets an error instead."""
    seen = {name: replace(s, contents=status.run_filter.within(s.contents), unfiltered=s) for name, s in states.items()}
    for name, why in status.refused.items():
        seen[name] = TierState(error=in_tier(name, ForeignStore(f"{states[name].url} {why}")), unfiltered=states[name])
    return seen


def with_source_id(raw: Raw, status: OwnershipStatus, taken: Collection[str], stored: Mapping[str, Checkpoint]) -> Raw:
    """Marks a new save as this source's. If a copy of the source has `taken` its id, it gets another one."""
    id_ = raw.checkpoint.id
    while id_ in taken:
        id_ = checkpoint_id(id_, "again")
    with_source = raw.checkpoint.replace(id=id_, source_id=status.source_id)
    return replace(raw, checkpoint=stored.get(id_, with_source))


def _ownership(place: SourceAddress, recorded: list[SourceRecord], states: States) -> Ownership:
    handovers = {name: s.marker.handover for name, s in states.items() if s.marker and s.marker.handover}
    contents = {name: state.contents for name, state in states.items() if not state.error}
    return Ownership(place, recorded, contents, handovers, time.time())


def records_of_former_owners(ownership: Ownership) -> list[SourceRecord]:
    """The current records of the sources that this one took over from, if their volumes are visible."""
    mine, found = ownership.own[-1], []
    for former in ownership.source_records:
        if former.token in mine.inherits and former.path != mine.path and os.path.isdir(former.path):
            with suppress(MilepostError):
                records = Journal(Workspace(Path(former.path))).source_records()
                found += [record for record in records if record.run == former.run]
    return found
