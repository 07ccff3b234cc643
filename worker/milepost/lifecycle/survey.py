"""Takes a policy's inventory. It only reads, so the watcher can do it on read-only mounts."""

import time

from milepost.lifecycle.source import SourceScanner
from milepost.lifecycle.tiers import Tiers
from milepost.lifecycle.workspace import Workspace
from milepost.planner.inventory import Inventory, TierState, archived
from milepost.policy.resolver import ResolvedPolicy


class Survey:
    def __init__(self, resolved: ResolvedPolicy) -> None:
        self.spec = resolved.policy.spec
        self.tiers = Tiers(resolved.policy, resolved.tiers)
        self.workspace = Workspace(resolved.source)
        self._source = SourceScanner(resolved.source, self.spec.source)

    def take(self, tiers: dict[str, TierState] | None = None) -> Inventory:
        """`tiers` may come from an earlier inventory, since listing a bucket costs money."""
        tiers = tiers or self.tiers.scan(self.workspace.known_stores())
        return Inventory(self._source.scan(archived(tiers).values(), time.time()), tiers)
