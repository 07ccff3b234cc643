"""What a scan of a store finds."""

from collections.abc import Collection
from dataclasses import dataclass, field

from milepost.archive.annotations import Annotation
from milepost.archive.manifest import (
    Checkpoint,
    Manifest,
    Rollback,
)
from milepost.errors import Corrupt, MilepostError

DAMAGED_RECORD_FIX = "sync repairs it if another tier has it; otherwise remove it"


@dataclass(frozen=True)
class Copy:
    """One store's archive of a checkpoint."""

    manifest: Manifest
    verified_at: float | None = None
    damaged: bool = False
    committed_at: float = 0
    damaged_at: float | None = None
    """When it last failed a check."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.manifest.checkpoint

    @property
    def verified(self) -> bool:
        return self.verified_at is not None and not self.damaged


@dataclass(frozen=True)
class Contents:
    """Everything is by checkpoint id."""

    copies: dict[str, Copy] = field(default_factory=dict)
    unreadable: dict[str, MilepostError] = field(default_factory=dict)
    pinned: frozenset[str] = frozenset()
    being_read: frozenset[str] = frozenset()
    has_receipts: bool = False
    rollbacks: list[Rollback] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    damaged_records: dict[str, Corrupt] = field(default_factory=dict)
    """Rollbacks and annotations, by key."""

    def check_records(self, held_elsewhere: Collection[str] = ()) -> None:
        """Without one of them, the wrong checkpoint may count as the latest or the best."""
        for key, error in self.damaged_records.items():
            if key not in held_elsewhere:
                raise Corrupt(f"{error}; {DAMAGED_RECORD_FIX}")
