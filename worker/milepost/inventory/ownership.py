"""Gathers the facts from which `planner.ownership` decides whose the stores are, and applies what it decides."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from milepost.errors import Conflict, MilepostError
from milepost.format.identities import SourceRecord
from milepost.format.manifest import Checkpoint, checkpoint_id
from milepost.inventory.tiers import Tiers, in_tier
from milepost.planner.inventory import Raw, SourceState, TierState
from milepost.planner.ownership import Evidence, Ownership, OwnershipStatus, SourceAddress, run_filter_for
from milepost.workspace.directory import Workspace
from milepost.workspace.journal import Journal

States = dict[str, TierState]


class ForeignStore(Conflict):
    """A tier holds another source's run. That is an error for a sync, but keeps no job from starting."""

    reason = "Conflict"


def standing_of(
    workspace: Workspace,
    recorded: list[SourceRecord],
    tiers: Tiers,
    states: States,
    known: Collection[str],
    scan: Callable[[], SourceState],
    is_resuming: bool,
) -> OwnershipStatus:
    """`recorded` and `known` are the workspace's claims and tier keys. Only a source without a claim needs `scan`."""
    ownership = _ownership(tiers.place._replace(inode=Journal(workspace).inode()), recorded, states)
    if ownership.own:
        return ownership.of_known_source(_still_there(ownership))
    source = scan()
    saves = [raw.checkpoint for raw in source.raws or source.run_files if not raw.checkpoint.is_a_small_file]
    # A source that is read-only has no record of the stores that it has used.
    is_read_only = not os.access(workspace.directory, os.W_OK) and not workspace.path.is_dir()
    unowned = {name for name, state in states.items() if not (state.marker and state.marker.owner)}
    open_tiers = [name for name in states if name in unowned or tiers.keys[name] in known or is_read_only]
    standing = ownership.of_new_source(Evidence(saves, is_resuming, open_tiers))
    return replace(standing, pending=None) if source.error or not workspace.directory.is_dir() else standing


def standing_by_uid(tiers: Tiers, states: States, is_resuming: bool) -> OwnershipStatus:
    """For a source on many nodes' volumes, which is known by the policy's uid. Without one, it counts as the owner."""
    ownership = _ownership(tiers.place, [], states)
    if not tiers.uid:
        return OwnershipStatus(run_filter_for(ownership.source_records))
    return (
        ownership.of_known_source(()) if ownership.own else ownership.of_new_source(Evidence([], is_resuming, states))
    )


def as_seen_by(standing: OwnershipStatus, states: States) -> States:
    seen = {name: state.as_seen_in(standing.run_filter) for name, state in states.items()}
    for name, why in standing.refused.items():
        seen[name] = TierState(error=in_tier(name, ForeignStore(f"{states[name].url} {why}")), unfiltered=states[name])
    return seen


def with_source_id(
    raw: Raw, standing: OwnershipStatus, taken: Collection[str], stored: Mapping[str, Checkpoint]
) -> Raw:
    """It also gets another id if its own is `taken`, since a copy of the source has archived the same files."""
    id_ = raw.checkpoint.id
    while id_ in taken:
        id_ = checkpoint_id(id_, "again")
    with_source = raw.checkpoint.replace(id=id_, source_id=standing.source_id)
    return replace(raw, checkpoint=stored.get(id_, with_source))


def _ownership(place: SourceAddress, recorded: list[SourceRecord], states: States) -> Ownership:
    handovers = {name: s.marker.handover for name, s in states.items() if s.marker and s.marker.handover}
    contents = {name: state.contents for name, state in states.items() if not state.error}
    return Ownership(place, recorded, contents, handovers, time.time())


def _still_there(ownership: Ownership) -> list[SourceRecord]:
    """The claims of the sources that this one took over from, where their directories can still be seen from here."""
    mine, found = ownership.own[-1], []
    for source_record in ownership.source_records:
        if (
            source_record.token in mine.inherits
            and source_record.path != mine.path
            and os.path.isdir(source_record.path)
        ):
            with suppress(MilepostError):
                found += [
                    c
                    for c in Journal(Workspace(Path(source_record.path))).source_records()
                    if c.run == source_record.run
                ]
    return found
