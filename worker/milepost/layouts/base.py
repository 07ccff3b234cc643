"""How to write a layout: the class that teaches Milepost one framework's way of saving checkpoints.

Most trainers need none, since the general rules compare each save with the others. Write a layout when the framework
has better evidence that a save is complete, or needs more than its pointers to resume. Subclass `Layout` (`orbax.py` is
a short example), add it to `FRAMEWORKS` in `registry.py`, and add its name to `LayoutName` in policy/source.py.

Each scan calls `step` to recognise the saves, then `inspect` and `why_unconfirmed` to see which are complete. A resume
calls `prepare_resume`. Only `step` and `inspect` are required; `flaws`, `contents` and `trackers` have helpers. A
layout only reads, and must expect files that are half-written. An *entry* is a file or directory of the source. A save
may have several, such as `model_5.pt` and `optim_5.pt`; the first gives the checkpoint its name.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from milepost.format.checkpoint import Checkpoint, PointerKind
from milepost.format.file_tree import Tree


@dataclass(frozen=True)
class SaveInfo:
    """What `Layout.inspect` learns from one save's files."""

    saved_at: float
    """When it was saved. Use the mtime of a file that only the save writes, so that later results do not move it."""
    flaw: str | None = None
    """Why the save is not complete, such as "optimizer.pt is missing". None if it is complete."""
    was_finished: bool = False
    """Whether the save's marker exists. A flaw then means that the save is damaged or overwritten, not under way."""
    metrics: dict[str, float] = field(default_factory=dict)
    best: str | None = None
    """The name of the checkpoint that the trainer records as its best. `also_best` has the best by other metrics."""
    sample: str | None = None
    """Replaces `Tree.sample` if one save is written under two names with slightly different bytes."""
    also_best: tuple[str, ...] = ()
    has_optimizer: bool | None = None
    """Whether the save has optimizer state. Only the Lightning plug-in sets it; files are inspected instead."""
    non_finite_metrics: tuple[str, ...] = ()


@dataclass(frozen=True)
class ResumeContext:
    """The source during a resume, once the chosen checkpoint is in place and any later steps are moved aside."""

    directory: Path
    """The directory that the framework saves into."""
    chosen: Checkpoint | None
    """The checkpoint to resume from. None if the run starts from the beginning."""
    complete: dict[str, Checkpoint]
    """The complete checkpoints in `directory`, by name."""
    known: set[str]
    """The name of every checkpoint, archived or not, finished or not."""
    pointers: dict[str, PointerKind]
    """The pointers that the trainer maintains, such as {"latest": "name"}."""


@dataclass(frozen=True)
class ResumeChanges:
    """The changes that make the framework's auto-resume take the chosen checkpoint. They are applied in field order."""

    aside: list[str] = field(default_factory=list)
    """The names to move aside."""
    copies: dict[str, str] = field(default_factory=dict)
    """The copies to make, as {new name: existing name}. A copy of a checkpoint has all of its entries."""
    pointers: dict[str, PointerKind] = field(default_factory=dict)
    """The pointers to point at the chosen checkpoint."""


class Layout(ABC):
    """Recognises one framework's saves, checks that they are complete, and says how to resume from one."""

    name: str
    trackers: tuple[str, ...] = ()
    """The names of the files beside the checkpoints, such as `latest`, that the trainer updates after each save."""
    required_pointers: dict[str, PointerKind] = {}
    """The pointers that auto-resume reads, which a resume writes even if the source never had them."""
    series_pattern: str | None = None
    """A label for the names of one run's saves. Set it if they differ in more than their numbers."""
    has_final_marker = True
    """Whether each save ends with a marker or tracker. If not, it must also have every file of the save before."""
    inspects_all_entries = False
    """Whether `inspect` is given all entries of a save, and not only the first."""
    saves_a_step_twice = False
    """Whether two names with the same step are separate checkpoints, as a save and its `last.ckpt` are."""

    @abstractmethod
    def step(self, path: Path, guessing: bool) -> int | None:
        """Returns the step if `path` looks like a save of this framework, finished or not. Otherwise returns None.

        If `guessing` (under `layout: auto`), ask for more evidence than the name: a wrong match could get `path`
        pruned.
        """

    @abstractmethod
    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        """Checks a save by its own files. The clocks of the nodes that saved may differ by `clock_slack` seconds."""

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        """Checks the files beside a save, such as a tracker. Returns why they do not show it to have ended, or None."""
        return None

    def is_other_output(self, path: Path) -> bool:
        """Whether the framework writes this entry but not as a checkpoint: an export, for example."""
        return False

    def is_a_marker(self, name: str) -> bool:
        """Whether an entry only marks a save's state, as NeMo's `*-unfinished` does. A marker is never archived."""
        return False

    def companion_paths(self, path: str) -> list[str]:
        """Returns the other entries that belong to the save at `path` if they exist, such as its EMA weights."""
        return []

    def forbids_extra_directories(self, name: str) -> bool:
        """Whether the framework would break if Milepost's workspace lay beside the checkpoint of this name."""
        return False

    def why_must_stay(self, name: str) -> str | None:
        """Returns why this raw checkpoint must stay in the source whatever `source.keep` says, or None."""
        return None

    def prepare_resume(self, context: ResumeContext) -> ResumeChanges:
        """Returns the changes that a resume needs. By default it only updates the trainer's pointers."""
        return ResumeChanges(pointers=context.pointers | self.required_pointers)
