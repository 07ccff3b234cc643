"""The Checkpoint resource. It only shows what is in storage, and changing it has no effect."""

from milepost.format.annotations import Health
from milepost_operator.resources.status import ApiModel, Identity, Time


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
    """What the trainer logged at this step."""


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
    places: str
    """Where it is, for people."""
    size: str
    """Its original size, for people."""
    ratio: str | None = None
    """How much smaller its archive is, for people."""
