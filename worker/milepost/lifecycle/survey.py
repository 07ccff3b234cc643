"""Takes a policy's inventory. That only reads, so the watcher can do it on read-only mounts."""

import time
from contextlib import suppress
from dataclasses import replace

from milepost.lifecycle.source import SourceScanner
from milepost.lifecycle.tiers import Tiers
from milepost.lifecycle.workspace import Workspace
from milepost.planner.inventory import Inventory, TierState, archived
from milepost.policy.resolver import ResolvedPolicy


class Survey:
    def __init__(self, resolved: ResolvedPolicy) -> None:
        self.spec, self._name = resolved.policy.spec, resolved.policy.metadata.name
        self.tiers = Tiers(resolved.policy, resolved.tiers)
        self.workspace = Workspace(resolved.source)
        self._source = SourceScanner(resolved.source, self.spec.source)

    def take(self, tiers: dict[str, TierState] | None = None) -> Inventory:
        """`tiers` may come from an earlier inventory, since listing a bucket costs money."""
        tiers = tiers or self.tiers.scan(self.workspace.known_stores())
        source = self._source.scan(archived(tiers).values(), time.time())
        shared_with = self.workspace.other_policies(self._name, set(self.tiers.keys.values()))
        return Inventory(replace(source, shared_with=shared_with), tiers)

    def remember_stores(self) -> None:
        """Beside the source. One that is read-only can still be archived; the stores then vouch for each other."""
        if self.workspace.directory.is_dir():
            with suppress(OSError):
                self.workspace.remember(self._name, self.tiers.known & set(self.tiers.keys.values()))
