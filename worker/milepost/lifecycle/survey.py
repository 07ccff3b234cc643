"""Takes a policy's inventory. That only reads, so the watcher can do it on read-only mounts."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from milepost.errors import Invalid, MilepostError, NotFound, Unavailable
from milepost.lifecycle.backoff import Backoff
from milepost.lifecycle.journal import Journal
from milepost.lifecycle.nodes.pieces import Pieces
from milepost.lifecycle.source import SourceScanner
from milepost.lifecycle.tiers import Tiers
from milepost.lifecycle.workspace import Workspace
from milepost.planner.backlog import MissedSaves
from milepost.planner.inventory import Inventory, SourceState, TierState, archived, rollbacks_in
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
        self.spec, self._name = resolved.policy.spec, resolved.policy.metadata.name
        self.missed = MissedSaves()
        self.backoff = Backoff(lambda tier: self.tiers.catalogs[tier].store.free_bytes())
        self.next_look_for_litter = float("-inf")
        self.tiers = Tiers(resolved.policy, resolved.tiers)
        self.source = SourceSite(resolved.source, self.spec.source) if resolved.source and self.spec.source else None

    def require_source(self) -> SourceSite:
        if self.source is None:
            raise Invalid(
                "the policy has no spec.source to prepare; its trainer loads from a tier, with milepost.torch"
            )
        return self.source

    def take(self, tiers: dict[str, TierState] | None = None) -> Inventory:
        """`tiers` may come from an earlier inventory, since listing a bucket costs money."""
        if self.source is None:
            return Inventory(SourceState(), tiers or self.tiers.scan())
        journal = self.source.journal
        try:
            resumed = journal.version()
            tiers = tiers or self.tiers.scan(journal.known_stores())
            rollbacks = rollbacks_in(tiers, journal.rollbacks())
            shared_with = journal.other_policies(self._name, set(self.tiers.keys.values()))
        except MilepostError as error:
            return Inventory(SourceState(error=error), tiers or self.tiers.scan())
        source = self.source.scanner.scan(archived(tiers, rollbacks).values(), rollbacks, time.time())
        if isinstance(source.error, NotFound) and self._among and self._among.is_dir():
            source = SourceState()
        return Inventory(replace(source, shared_with=shared_with, rollbacks=rollbacks, resumed=resumed), tiers)

    def remember_stores(self) -> None:
        """Beside the source. One that is read-only can still be archived; the stores then vouch for each other."""
        if self.source and self.source.workspace.directory.is_dir():
            with suppress(OSError, Unavailable):
                self.source.journal.remember(self._name, self.tiers.known_keys())
