"""Takes a policy's inventory. That only reads, so the watcher can do it on read-only mounts."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from milepost.archive.identities import Claim, UsedStore
from milepost.archive.manifest import Checkpoint, Rollback, checkpoint_id
from milepost.errors import Conflict, Invalid, MilepostError, NotFound, Unavailable
from milepost.lifecycle.backoff import Backoff
from milepost.lifecycle.journal import Journal
from milepost.lifecycle.nodes.pieces import Pieces
from milepost.lifecycle.source import SourceScanner
from milepost.lifecycle.tiers import Tiers, in_tier
from milepost.lifecycle.workspace import Workspace
from milepost.planner.backlog import MissedSaves
from milepost.planner.inventory import Inventory, Raw, SourceState, TierState, archived, rollbacks_in
from milepost.planner.ownership import Evidence, Ownership, Standing, View, view_for
from milepost.policy.resolver import ResolvedPolicy
from milepost.policy.source import Source


class SourceSite:
    def __init__(self, directory: Path, spec: Source) -> None:
        self.spec, self.workspace = spec, Workspace(directory)
        self.scanner = Pieces(self.workspace, spec) if spec.pod_volume else SourceScanner(directory, spec)
        self.journal = Journal(self.workspace)


class Survey:
    def __init__(self, resolved: ResolvedPolicy, among: Path | None = None) -> None:
        """`among` is the directory of all runs, if this is one. While that is there, a run's own may be removed."""
        self._among, self.is_one_of_many = among, among is not None
        self.spec, self.name = resolved.policy.spec, resolved.policy.metadata.name
        self.uid = resolved.policy.metadata.uid
        self.missed = MissedSaves()
        self.backoff = Backoff(lambda tier: self.tiers.catalogs[tier].store.free_bytes())
        self.next_look_for_litter = float("-inf")
        self.tiers = Tiers(resolved.policy, resolved.tiers, resolved.source)
        self.source = SourceSite(resolved.source, self.spec.source) if resolved.source and self.spec.source else None

    def require_source(self) -> SourceSite:
        if self.source is None:
            raise Invalid(
                "the policy has no spec.source to prepare; its trainer loads from a tier, with milepost.torch"
            )
        return self.source

    def take(self, tiers: dict[str, TierState] | None = None, is_resuming: bool = False) -> Inventory:
        """`tiers` may come from an earlier inventory, since listing a bucket costs money."""
        tiers = tiers and {name: tier.whole for name, tier in tiers.items()}
        if self.source is None:
            tiers = tiers or self.tiers.scan()
            return self._inventory(SourceState(), tiers, self._standing_on_nodes(tiers, False), [])
        journal = self.source.journal
        try:
            resumed, used, known = journal.version(), journal.used_stores(), journal.known_stores()
            tiers = tiers or self.tiers.scan(known, used)
            rollbacks, claims = journal.rollbacks(), journal.claims()
            shared_with = journal.other_policies(self.name, set(self.tiers.keys.values()))
        except MilepostError as error:
            return Inventory(SourceState(error=error), tiers or self.tiers.scan())
        ownership = self._ownership(tiers, claims)
        if self.spec.pod_volume:
            standing = self._standing_on_nodes(tiers, is_resuming)
        elif ownership.own:
            standing = ownership.of_a_claimant(_still_there(ownership))
        else:
            source = self._scan(tiers, Standing(), rollbacks)
            saves = [raw.checkpoint for raw in source.raws or source.run_files if not raw.checkpoint.is_a_small_file]
            standing = ownership.of_a_newcomer(Evidence(saves, is_resuming, self._open_tiers(tiers, known)))
            if source.error or not self.source.workspace.directory.is_dir():
                standing = replace(standing, pending=None)
        source = self._scan(tiers, standing, rollbacks)
        if standing.is_undecided:
            source = replace(source, run_files=[])
        return self._inventory(replace(source, shared_with=shared_with, resumed=resumed), tiers, standing, used)

    def remember_stores(self, inventory: Inventory) -> None:
        """Beside the source. One that is read-only can still be archived; the stores then vouch for each other."""
        standing = inventory.standing
        if self.source and self.source.workspace.directory.is_dir() and not standing.is_undecided:
            with suppress(OSError, Unavailable):
                keys = self.tiers.known_keys() - {self.tiers.keys[name] for name in standing.refused}
                self.source.journal.remember(self.name, keys)

    def _scan(self, tiers: dict[str, TierState], standing: Standing, rollbacks: list[Rollback]) -> SourceState:
        seen = _as_seen_by(standing, tiers)
        stored, rollbacks = archived(seen), rollbacks_in(seen, rollbacks)
        source = self.require_source().scanner.scan(stored.values(), rollbacks, time.time())
        if isinstance(source.error, NotFound) and self._among and self._among.is_dir():
            source = SourceState()
        taken = {id_ for tier in tiers.values() for id_ in tier.contents.copies} - stored.keys()
        raws, run_files = (
            [raw if raw.checkpoint.id in stored else _claimed(raw, standing, taken, stored) for raw in found]
            for found in (source.raws, source.run_files)
        )
        return replace(source, raws=raws, run_files=run_files, rollbacks=rollbacks)

    def _inventory(
        self, source: SourceState, tiers: dict[str, TierState], standing: Standing, used: list[UsedStore]
    ) -> Inventory:
        seen = _as_seen_by(standing, tiers)
        stores = {s.token: s for s in (*(s for tier in seen.values() for s in tier.contents.used_stores), *used)}
        return Inventory(source, seen, standing, [store for store in stores.values() if store.policy == self.name])

    def _ownership(self, tiers: dict[str, TierState], claims: list[Claim]) -> Ownership:
        handovers = {name: t.marker.handover for name, t in tiers.items() if t.marker and t.marker.handover}
        place = self.tiers.place._replace(inode=self.source.journal.inode() if claims and self.source else None)
        contents = {name: tier.contents for name, tier in tiers.items() if not tier.error}
        return Ownership(place, claims, contents, handovers, time.time())

    def _standing_on_nodes(self, tiers: dict[str, TierState], is_resuming: bool) -> Standing:
        """No one volume is the source, so it is known by the policy's uid. Without one, it counts as the owner."""
        ownership = self._ownership(tiers, [])
        if not (self.spec.pod_volume and self.uid):
            return Standing(view_for(ownership.claims) if self.spec.source else View())
        return (
            ownership.of_a_claimant(()) if ownership.own else ownership.of_a_newcomer(Evidence([], is_resuming, tiers))
        )

    def _open_tiers(self, tiers: dict[str, TierState], known: set[str]) -> list[str]:
        """A source that is read-only has no record of the stores that it has used."""
        workspace = self.require_source().workspace
        is_read_only = not os.access(workspace.directory, os.W_OK) and not workspace.path.is_dir()
        unowned = {name for name, tier in tiers.items() if not (tier.marker and tier.marker.owner)}
        return [name for name in tiers if name in unowned or self.tiers.keys[name] in known or is_read_only]


class NotOurs(Conflict):
    """A tier holds another source's run. That is an error for a sync, but keeps no job from starting."""

    reason = "Conflict"


def _as_seen_by(standing: Standing, tiers: dict[str, TierState]) -> dict[str, TierState]:
    seen = {name: tier.as_seen_in(standing.view) for name, tier in tiers.items()}
    for name, why in standing.refused.items():
        seen[name] = TierState(error=in_tier(name, NotOurs(f"{tiers[name].url} {why}")), unfiltered=tiers[name])
    return seen


def _claimed(raw: Raw, standing: Standing, taken: set[str], stored: dict[str, Checkpoint]) -> Raw:
    """With the source's claim, and with another id if a copy of the source has archived the same files."""
    id_ = raw.checkpoint.id
    while id_ in taken:
        id_ = checkpoint_id(id_, "again")
    claimed = raw.checkpoint.model_copy(update={"id": id_, "claim": standing.claim_token})
    return replace(raw, checkpoint=stored.get(id_, claimed))


def _still_there(ownership: Ownership) -> list[Claim]:
    """The sources that this one took over from, and whose directories can still be seen from here."""
    mine, found = ownership.own[-1], []
    for claim in ownership.claims:
        if claim.token in mine.inherits and claim.path != mine.path and os.path.isdir(claim.path):
            with suppress(MilepostError):
                found += [c for c in Journal(Workspace(Path(claim.path))).claims() if c.run == claim.run]
    return found
