"""The plan that the planner returns: the actions to carry out, and the reasons for keeping each checkpoint."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from milepost.format.checkpoint import Checkpoint
from milepost.planner.ending import End
from milepost.planner.health.verdicts import WayBack
from milepost.planner.hooks.schedule import HookSchedule

Kind = Literal["archive", "compact", "strip", "copy", "verify", "prune", "deleteRaw"]
Stage = Literal["compress", "tier", "flush"]
ROUTINE_STAGES: tuple[Stage, ...] = ("compress", "tier")
STAGES: tuple[Stage, ...] = (*ROUTINE_STAGES, "flush")

_MOST_NAMED = 8


@dataclass(frozen=True)
class Action:
    """One transfer, check or deletion, in `tier` or, if that is None, in the source."""

    kind: Kind
    checkpoint: Checkpoint
    reason: str
    tier: str | None = None
    from_tier: str | None = None
    ready: bool = True
    """False while it depends on another action of the plan."""
    stage: Stage = "tier"
    """Which kind of worker does it. `compress` is the work that benefits from a GPU."""
    relies_on: tuple[tuple[str, str], ...] = ()
    """The (tier, id) of the verified copies that justify a deletion."""
    original: str | None = None
    """For `compact` and `strip`, the id of the checkpoint that is read."""

    @property
    def key(self) -> tuple[str, str, str | None, str | None]:
        return self.kind, self.checkpoint.id, self.tier, self.from_tier

    @property
    def deletes(self) -> bool:
        return self.kind in ("prune", "deleteRaw")

    @property
    def reads_the_source(self) -> bool:
        return self.kind in ("archive", "compact", "strip") and self.from_tier is None

    @property
    def reads(self) -> tuple[str | None, str]:
        """The (tier, id) whose bytes a transfer needs."""
        if self.original:
            return self.from_tier, self.original
        return self.from_tier or self.tier, self.checkpoint.id

    def describe(self) -> str:
        name = "the weights of " * bool(self.checkpoint.weights_of) + "the rest of " * bool(self.checkpoint.rest_of)
        name += self.checkpoint.name + " (compact)" * (not self.checkpoint.exact)
        others = [path for path in self.checkpoint.entries if path.rpartition("/")[2] != self.checkpoint.name]
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        with_others = f", with {', '.join(others[:_MOST_NAMED])}{more}" if others else ""
        return {
            "archive": f"archive {name} to {self.tier}",
            "compact": f"compact {self.checkpoint.name} by rounding its optimizer state, for {self.tier}",
            "strip": f"strip {self.checkpoint.name} of its optimizer state, for {self.tier}",
            "copy": f"copy {name} from {self.from_tier} to {self.tier}",
            "verify": f"verify {name} in {self.tier}",
            "prune": f"prune {'an older version of ' * bool(self.checkpoint.run_file)}{name} from {self.tier}",
            "deleteRaw": f"delete {name} from the source{with_others}",
        }[self.kind]


@dataclass(frozen=True)
class Decision:
    """Whether a tier, or the source if `tier` is None, still holds a checkpoint after the plan, and why."""

    checkpoint: Checkpoint
    tier: str | None
    keep: bool
    reasons: list[str]


@dataclass(frozen=True)
class Plan:
    """All that the planner has concluded. `actions` are in the order in which to carry them out."""

    actions: list[Action] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    lineage: list[Checkpoint] = field(default_factory=list)
    """The saves that lead to the latest, oldest first."""
    flush: list[Action] = field(default_factory=list)
    """What to do before `actions` if training is being disrupted."""
    way_back: WayBack | None = None
    """Set while the newest verdict is not `ok`."""
    end: End | None = None
    """Set while the run has ended."""
    hook: HookSchedule = field(default_factory=HookSchedule)

    @property
    def health_warning(self) -> str | None:
        """The one of `warnings` that is about a bad verdict, which is always the first."""
        return self.warnings[0] if self.way_back else None

    @property
    def latest(self) -> Checkpoint | None:
        return self.lineage[-1] if self.lineage else None

    def ready(self, stages: Collection[Stage]) -> list[Action]:
        return [action for action in (*self.flush, *self.actions) if action.ready and action.stage in stages]
