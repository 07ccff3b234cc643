"""The Checkpoint resource. It only shows what is in storage, and changing it has no effect."""

from milepost.format.annotations import Health
from milepost_operator.resources.status import ApiModel, Identity, ParentReport, Time


class CheckpointSpec(Identity):
    """The facts of a checkpoint that never change."""

    policy_name: str
    """The CheckpointPolicy that it belongs to."""
    run: str | None = None
    """Its run, if the policy has source.runs."""
    timeline: int
    """Starts at 1, and rises each time that training goes back to an earlier step."""
    saved_at: Time
    """When the trainer saved it."""
    original_bytes: int
    """Its size when it is restored."""
    resumable: bool = True
    """Whether training can go on from it. It cannot from one that keepWeights has kept without its optimizer state."""
    exact: bool = True
    """Whether it is as the trainer saved it. keepCompact has otherwise rounded its optimizer state."""
    metrics: dict[str, float] | None = None
    """What the trainer logged at this step, and what spec.onCheckpoint or `milepost annotate` has added."""
    parent: ParentReport | None = None
    """The other run's checkpoint that its run was started from, by restore.from."""


class CopyReport(ApiModel):
    """One copy of a checkpoint in a tier."""

    tier: str
    """The tier's name."""
    stored_bytes: int
    """The copy's size."""
    algorithm: str
    """What it was compressed with."""
    device: str
    """Whether a GPU (cuda) or CPUs compressed it."""
    verified: bool
    """Whether it has been read back and decoded."""
    damaged: bool
    """Whether it has failed a check."""
    reasons: list[str]
    """Why the tier keeps it, or is about to prune it."""


class HookStatus(ApiModel):
    """Where spec.onCheckpoint stands for a checkpoint."""

    state: str
    """Waiting, Running, Succeeded, Failed, TimedOut, or Skipped by newestOnly or within."""
    job: str | None = None
    """Its Job. Only the last few stay, for their logs."""
    attempts: int | None = None
    """How often it has been tried."""
    message: str | None = None
    """Why it is not running yet, or has failed."""


class CheckpointStatus(ApiModel):
    """Where a checkpoint is kept, and why."""

    in_source: bool
    """Whether the raw checkpoint is in the trainer's directory."""
    source_reasons: list[str] | None = None
    """Why the source keeps it, or is about to delete it."""
    copies: list[CopyReport]
    """Its archives, nearest tier first."""
    pinned: bool
    """Whether it is pinned in any tier."""
    abandoned: bool = False
    """Whether training has gone back to a step before it."""
    health: Health | None = None
    """Whether its values are sound. It is absent until it is archived, and if Milepost finds no weights in it."""
    health_reason: str | None = None
    """Why it is suspect or has diverged, or that a user has set its health."""
    on_checkpoint: HookStatus | None = None
    """Where the policy's onCheckpoint stands for it. It is absent if that is not for this checkpoint."""
    places: str
    """Where it is, for people."""
    size: str
    """Its original size, for people."""
    ratio: str | None = None
    """How much smaller its archive is, for people."""
