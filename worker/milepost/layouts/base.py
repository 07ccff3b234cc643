"""What a framework's module must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.format.manifest import Checkpoint, PointerKind
from milepost.layouts.names import series


@dataclass(frozen=True)
class SaveInfo:
    saved_at: float
    """Taken from a file that only the save itself writes, so that adding results later does not move it."""
    flaw: str | None = None
    """Why the checkpoint is not complete."""
    was_finished: bool = False
    """Whether its marker is there. With a flaw, it is then damaged or overwritten rather than merely unfinished."""
    metrics: dict[str, float] = field(default_factory=dict)
    best: str | None = None
    sample: str | None = None
    """In place of the tree's, where one save is written under two names and in not quite the same bytes."""
    also_best: tuple[str, ...] = ()
    has_optimizer: bool | None = None
    """Whether the save has optimizer state. Only the Lightning plug-in sets it; files are inspected instead."""


@dataclass(frozen=True)
class ResumeContext:
    """The source at a resume, once the chosen checkpoint is in it and those with higher steps are not."""

    directory: Path
    """The one that holds the checkpoints' first entries."""
    chosen: Checkpoint | None
    """None for a run that starts from its beginning."""
    complete: dict[str, Checkpoint]
    """Those in the directory, by name."""
    known: set[str]
    """The name of every checkpoint, archived or not, finished or not."""
    pointers: dict[str, PointerKind]
    """Those that the trainer was seen to keep."""


@dataclass(frozen=True)
class ResumeChanges:
    """What makes the framework's own auto-resume take the chosen checkpoint. It is done in this order."""

    aside: list[str] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)
    """The original of each, by the name that the copy gets. A copy of a checkpoint has all of its entries."""
    pointers: dict[str, PointerKind] = field(default_factory=dict)


class Layout(ABC):
    name: str
    trackers: tuple[str, ...] = ()
    """Files beside the checkpoints that the trainer updates once a save has ended."""
    has_final_marker = True
    """Whether a save ends with a marker or tracker, so that its own names need no comparing with its neighbours'."""
    inspects_all_entries = False
    """Whether `inspect` takes all entries of a save, and not only the first."""
    saves_a_step_twice = False
    """Whether two names with one step are two checkpoints, as a save and its `last.ckpt` are, and not parts of one."""

    @abstractmethod
    def step(self, path: Path, guessing: bool) -> int | None:
        """The step, if this looks like a checkpoint of the layout, finished or not.

        `guessing` is true under `layout: auto`, where taking something else for a checkpoint could get it pruned.
        """

    @abstractmethod
    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        """By its own files. `clock_slack` is how many seconds the mtimes that different nodes write may disagree by."""

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        """Why what lies beside it does not show that the save has ended."""
        return None

    def series(self, name: str) -> str:
        """What the names of one run's checkpoints have in common."""
        return series(name)

    def is_other_output(self, path: Path) -> bool:
        """Whether the framework writes this entry although it is no checkpoint, as it does an export."""
        return False

    def is_a_marker(self, name: str) -> bool:
        """Whether an entry beside the checkpoints only says how a save stands, and so is never archived."""
        return False

    def companion_paths(self, path: str) -> list[str]:
        """The paths of the entries that, where they exist, are of one save with this one."""
        return []

    def forbids_extra_directories(self, name: str) -> bool:
        """Whether a directory of Milepost's beside this checkpoint would break the framework."""
        return False

    def why_must_stay(self, name: str) -> str | None:
        """Why this raw checkpoint must stay in the source, whatever `source.keep` says."""
        return None

    def prepare_resume(self, context: ResumeContext) -> ResumeChanges:
        return ResumeChanges(pointers=context.pointers)
