"""Takes a policy's inventory. That only reads, so the watcher can do it on read-only mounts."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from milepost.errors import Invalid, MilepostError, NotFound, Unavailable
from milepost.format.identities import UsedStore
from milepost.format.manifest import Rollback
from milepost.inventory.node_volume import NodeVolume
from milepost.inventory.ownership import as_seen_by, standing_by_uid, standing_of, with_source_id
from milepost.inventory.source import SourceScanner
from milepost.inventory.tiers import Tiers
from milepost.planner.inventory import Inventory, SourceState, TierState, archived, rollbacks_in
from milepost.planner.ownership import OwnershipStatus
from milepost.policy.resolver import ResolvedPolicy
from milepost.policy.source import Source
from milepost.workspace.directory import Workspace
from milepost.workspace.journal import Journal


class SourceDirectory:
    def __init__(self, directory: Path, spec: Source) -> None:
        self.spec, self.workspace = spec, Workspace(directory)
        self.saves = NodeVolume(self.workspace, spec) if spec.pod_volume else SourceScanner(directory, spec)
        self.journal = Journal(self.workspace)


class InventoryScanner:
    def __init__(self, resolved: ResolvedPolicy, among: Path | None = None) -> None:
        """`among` is the directory of all runs, if this is one. While that is there, a run's own may be removed."""
        self._among, self.is_one_of_many = among, among is not None
        self.spec, self.name = resolved.policy.spec, resolved.policy.metadata.name
        self.tiers = Tiers(resolved.policy, resolved.tiers, resolved.source)
        self.source = (
            SourceDirectory(resolved.source, self.spec.source) if resolved.source and self.spec.source else None
        )

    def require_source(self) -> SourceDirectory:
        if self.source is None:
            raise Invalid(
                "the policy has no spec.source to prepare; its trainer loads from a tier, with milepost.torch"
            )
        return self.source

    def scan(self, tiers: dict[str, TierState] | None = None, is_resuming: bool = False) -> Inventory:
        """`tiers` may come from an earlier inventory, since listing a bucket costs money."""
        tiers = tiers and {name: tier.whole for name, tier in tiers.items()}
        if self.source is None:
            tiers = tiers or self.tiers.scan()
            ownership = standing_by_uid(self.tiers, tiers, False) if self.spec.source else OwnershipStatus()
            return self._inventory(SourceState(), tiers, ownership, [])
        journal = self.source.journal
        try:
            resumed, used, known = journal.version(), journal.used_stores(), journal.known_stores()
            tiers = tiers or self.tiers.scan(known, used)
            rollbacks, recorded = journal.rollbacks(), journal.source_records()
            shared_with = journal.other_policies(self.name, set(self.tiers.keys.values()))
        except MilepostError as error:
            return Inventory(SourceState(error=error), tiers or self.tiers.scan())
        if self.spec.pod_volume:
            ownership = standing_by_uid(self.tiers, tiers, is_resuming)
        else:
            ownership = standing_of(
                self.source.workspace,
                recorded,
                self.tiers,
                tiers,
                known,
                lambda: self._scan_source(tiers, OwnershipStatus(), rollbacks),
                is_resuming,
            )
        source = self._scan_source(tiers, ownership, rollbacks)
        with suppress(MilepostError):
            if journal.version() != resumed:  # A save that followed a rollback would be put on the abandoned timeline.
                return self.scan(is_resuming=is_resuming)
        if ownership.is_undecided:
            source = replace(source, run_files=[])
        return self._inventory(replace(source, shared_with=shared_with, resumed=resumed), tiers, ownership, used)

    def remember_stores(self, inventory: Inventory) -> None:
        """Beside the source. One that is read-only can still be archived; the stores then vouch for each other."""
        ownership = inventory.ownership
        if self.source and self.source.workspace.directory.is_dir() and not ownership.is_undecided:
            with suppress(OSError, Unavailable):
                keys = self.tiers.known_keys() - {self.tiers.keys[name] for name in ownership.refused}
                self.source.journal.remember(self.name, keys)

    def _scan_source(
        self, tiers: dict[str, TierState], ownership: OwnershipStatus, rollbacks: list[Rollback]
    ) -> SourceState:
        seen = as_seen_by(ownership, tiers)
        stored, rollbacks = archived(seen), rollbacks_in(seen, rollbacks)
        source = self.require_source().saves.scan(stored.values(), rollbacks, time.time())
        if isinstance(source.error, NotFound) and self._among and self._among.is_dir():
            source = SourceState()
        taken = {id_ for tier in tiers.values() for id_ in tier.contents.copies} - stored.keys()
        raws, run_files = (
            [raw if raw.checkpoint.id in stored else with_source_id(raw, ownership, taken, stored) for raw in found]
            for found in (source.raws, source.run_files)
        )
        return replace(source, raws=raws, run_files=run_files, rollbacks=rollbacks)

    def _inventory(
        self, source: SourceState, tiers: dict[str, TierState], ownership: OwnershipStatus, used: list[UsedStore]
    ) -> Inventory:
        seen = as_seen_by(ownership, tiers)
        stores = {s.token: s for s in (*(s for tier in seen.values() for s in tier.contents.used_stores), *used)}
        return Inventory(source, seen, ownership, [store for store in stores.values() if store.policy == self.name])
