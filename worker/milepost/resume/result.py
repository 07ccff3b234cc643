"""The result of a resume or a rollback."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from milepost.format.checkpoint import Parent, new_token
from milepost.restore.origins import Origin
from milepost.workspace.journal import ChosenCheckpoint, Start


@dataclass
class ResumeResult:
    """What a resume has chosen and changed."""

    checkpoint: ChosenCheckpoint | None = None
    """None means that the run has no history, and starts from its beginning."""
    origin: Origin | None = None
    """The copy that was restored, or None if the checkpoint was already in the source."""
    moved_aside: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rollback: str | None = None
    """The id of the rollback that was carried out."""
    joined: bool = False
    """Whether other pods had already made the decision."""
    is_beside_a_trainer: bool = False
    """Whether that decision was made while pods were training, and so moved nothing aside."""
    is_provisional: bool = False
    """Whether an unfinished save was left in place, which may yet be finished."""
    passed_over: str | None = None
    """The id of a newer save that cannot be resumed from."""
    run_files: list[str] = field(default_factory=list)
    """The paths of the run's own files that were restored."""
    parent: Parent | None = None
    """Set if this start has taken the checkpoint from another run."""

    def as_start(self, seconds: float, pod: str | None, member: str | None = None) -> Start:
        return Start(
            id=new_token(),
            at=time.time(),
            member=member,
            pod=pod,
            joined=self.joined,
            checkpoint=self.checkpoint,
            tier=self.origin and self.origin.tier,
            seconds=seconds,
            rollback=self.rollback,
            moved_aside=[path.name for path in self.moved_aside],
            warnings=self.warnings,
            passed_over=self.passed_over,
            parent=self.parent,
        )
