"""What a framework's module must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from milepost.archive.manifest import Checkpoint, PointerKind
from milepost.archive.tree import Tree
from milepost.layouts.names import series

BY_HAND = "store it with milepost archive"


@dataclass(frozen=True)
class Facts:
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


@dataclass(frozen=True)
class Scene:
    """The source at a resume, once the chosen checkpoint is in it and those with higher steps are not."""

    directory: Path
    chosen: Checkpoint | None
    """None for a run that starts from its beginning."""
    complete: dict[str, Checkpoint]
    """Those in the directory, by name."""
    known: set[str]
    """The name of every checkpoint, archived or not, finished or not."""
    pointers: dict[str, PointerKind]
    """Those that the trainer was seen to keep."""


@dataclass(frozen=True)
class Preparation:
    """What makes the framework's own auto-resume take the chosen checkpoint. It is done in this order."""

    aside: list[str] = field(default_factory=list)
    copies: dict[str, Path] = field(default_factory=dict)
    """By the name that each gets beside the checkpoints."""
    pointers: dict[str, PointerKind] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Layout(ABC):
    name: str
    trackers: tuple[str, ...] = ()
    """Files beside the checkpoints that the trainer updates once a save has ended."""

    @abstractmethod
    def step(self, path: Path, guessing: bool) -> int | None:
        """The step, if this looks like a checkpoint of the layout, finished or not.

        `guessing` is true under `layout: auto`, where taking something else for a checkpoint could get it pruned.
        """

    @abstractmethod
    def inspect(self, tree: Tree, clock_slack: float) -> Facts:
        """By its own files. `clock_slack` is how many seconds the mtimes that different nodes write may disagree by."""

    def unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        """Why what lies beside it does not show that the save has ended."""
        return None

    def lacks(self, newest: Tree, previous: Tree) -> str | None:
        """For a layout without a marker: why the first save looks cut short beside the second, its neighbour."""
        return None

    def series(self, name: str, step: int) -> str:
        """What the names of one run's checkpoints have in common."""
        return series(name, step)

    def owns(self, name: str) -> bool:
        """Whether an entry that is not a checkpoint is the framework's too, and so no sign of a second series."""
        return False

    def passes_over(self, path: Path) -> str | None:
        """What this entry is, if it is a save of the framework's that cannot count as a checkpoint."""
        return None

    def refusal(self, directory: Path, names: list[str]) -> str | None:
        """Why Milepost cannot look after these checkpoints at all."""
        return None

    def minds_strays(self, name: str) -> bool:
        """Whether a directory of Milepost's beside this checkpoint would break the framework."""
        return False

    def relies_on(self, name: str) -> str | None:
        """Why this raw checkpoint must stay in the source, whatever `source.keep` says."""
        return None

    def prepare(self, scene: Scene) -> Preparation:
        return Preparation(pointers=scene.pointers)


def spread(name: str, fix: str) -> str:
    """The refusal of a save that is several entries, of which a resume would bring back only one."""
    return f"{name} shows that a save is spread over several entries; {fix}, or take the whole directory and {BY_HAND}"
