"""Spaces out the tries of transfers that keep failing, for a process that syncs again and again.

A write to a full tier reads the source and fills the volume before it fails, so it must not be tried at every pass.
"""

from collections.abc import Callable, Iterator
from time import monotonic
from typing import NamedTuple

from milepost.errors import Full, MilepostError
from milepost.format.checkpoint import Checkpoint
from milepost.planner.actions import Action
from milepost.planner.inventory import Inventory
from milepost.sync.damage_report import CopyKey

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 20, 600
# Sizes that differ by less than this part of a checkpoint count as the same.
_MARGIN = 0.1


class _Failure(NamedTuple):
    error: MilepostError
    pause: float
    retry_at: float
    size: int
    free_bytes: int | None
    """What the tier had free just after it was found full."""


class Backoff:
    """One run's failed transfers. Each pause is twice the one before, and ends early if a full tier gains room."""

    def __init__(self, free_bytes: Callable[[str], int | None]) -> None:
        """`free_bytes` takes a tier's name."""
        self._free_bytes = free_bytes
        self._failures: dict[CopyKey, _Failure] = {}

    def note_failure(self, place: CopyKey, error: MilepostError, size: int = 0) -> None:
        """Pauses the writing of one copy. `size` is the checkpoint's, before compression."""
        now, tier = monotonic(), place[0]
        self._failures = {p: f for p, f in self._failures.items() if now < f.retry_at + _LAST_PAUSE_SECONDS}
        # Each new save fails in a full tier, so the pause goes on doubling across checkpoints.
        earlier = [f.pause for p, f in self._failures.items() if p == place or (p[0] == tier and _is_full(f))]
        pause = min(2 * max(earlier), _LAST_PAUSE_SECONDS) if earlier else _FIRST_PAUSE_SECONDS
        free = self._free_bytes(tier) if isinstance(error, Full) else None
        self._failures[place] = _Failure(error, pause, now + pause, size, free)

    def note_success(self, action: Action) -> None:
        """Ends this copy's pause. A deletion, or a large enough write, also shows that a full tier has room."""
        for (tier, id_), failure in list(self._failures.items()):
            has_fitted = action.kind != "verify" and _is_as_large(action.checkpoint, failure)
            has_room = _is_full(failure) and (action.deletes or has_fitted)
            if tier == action.tier and (id_ == action.checkpoint.id or has_room):
                del self._failures[tier, id_]

    def errors(self) -> list[MilepostError]:
        """The errors of the transfers that are paused. They are reported as if they had been tried."""
        return [failure.error for _, failure in self._paused()]

    def places(self, inventory: Inventory) -> Iterator[CopyKey]:
        """The copies not to try now. In a full tier, that includes every new copy about as large as the failed one."""
        for (tier, id_), failure in self._paused():
            yield tier, id_
            held = inventory.tiers[tier].contents.copies
            for other in inventory.checkpoints().values() if _is_full(failure) else ():
                if other.id not in held and _is_as_large(other, failure):
                    yield tier, other.id

    def _paused(self) -> Iterator[tuple[CopyKey, _Failure]]:
        for place, failure in self._failures.items():
            if monotonic() < failure.retry_at and not self._has_gained_room(place[0], failure):
                yield place, failure

    def _has_gained_room(self, tier: str, failure: _Failure) -> bool:
        before = failure.free_bytes
        return before is not None and (self._free_bytes(tier) or 0) > before + _MARGIN * failure.size


def _is_full(failure: _Failure) -> bool:
    return isinstance(failure.error, Full)


def _is_as_large(checkpoint: Checkpoint, failure: _Failure) -> bool:
    return checkpoint.original_bytes >= (1 - _MARGIN) * failure.size
