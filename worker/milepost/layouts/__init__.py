"""Finds the checkpoints in a trainer's directory. Each framework is one module, listed in LAYOUTS."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from milepost.errors import Invalid, NotFound, describe_os_error
from milepost.layouts.base import Layout
from milepost.layouts.dcp import Dcp
from milepost.layouts.huggingface import HuggingFace
from milepost.layouts.names import series
from milepost.layouts.numbered import Numbered
from milepost.layouts.pointers import Pointers, find_pointers
from milepost.policy.models import LayoutName

NUMBERED = Numbered()
# The most particular first.
LAYOUTS: dict[str, Layout] = {"huggingface": HuggingFace(), "dcp": Dcp(), "numbered": NUMBERED}
_ALIASES = {"torchtitan": "dcp"}


@dataclass(frozen=True)
class Discovery:
    layout: Layout | None = None
    steps: dict[str, int] = field(default_factory=dict)
    """The checkpoints by name, whether finished or not."""
    pointers: Pointers = field(default_factory=Pointers)
    others: list[str] = field(default_factory=list)
    overlooked: list[str] = field(default_factory=list)
    """Those of the others that a user may well expect to be archived."""


def discover(directory: Path, layout_name: LayoutName) -> Discovery:
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        raise NotFound(f"the source {directory} does not exist; check spec.source.path") from None
    except OSError as error:
        raise describe_os_error(f"list the source {directory}", error) from error
    guessing = layout_name == "auto"
    layouts = [*LAYOUTS.values()] if guessing else [LAYOUTS[_ALIASES.get(layout_name, layout_name)]]
    members: dict[str, dict[str, int]] = defaultdict(dict)
    ranks: dict[str, int] = {}
    for name in names:
        if name.isprintable() and not (directory / name).is_symlink():
            for rank, layout in enumerate(layouts):
                if (step := layout.step(directory / name, guessing)) is not None:
                    # A save that has only just begun looks like no framework's, so the whole series decides.
                    pattern = series(name, step)
                    members[pattern][name], ranks[pattern] = step, min(rank, ranks.get(pattern, rank))
                    break
    if len(members) > 1:
        found = ", ".join(f"{pattern} ({layouts[ranks[pattern]].name})" for pattern in members)
        fix = "set spec.source.layout" if len(set(ranks.values())) > 1 else "give each series a directory of its own"
        raise Invalid(f"{directory} holds several series of checkpoints: {found}; {fix}")
    steps = next(iter(members.values()), {})
    others = [name for name in names if name not in steps]
    chosen = layouts[min(ranks.values())] if ranks else None
    overlooked = [name for name in others if steps and _resembles_a_save(directory / name, steps)]
    return Discovery(chosen, steps, find_pointers(directory, others, steps), others, overlooked)


def _resembles_a_save(path: Path, steps: dict[str, int]) -> bool:
    """Such as optimizer-100.pt beside model-100.pt, or a link to a checkpoint somewhere else."""
    step = NUMBERED.step(path, guessing=path.is_dir())
    return step is not None and not (path.is_symlink() and path.resolve().name in steps)


def identify(path: Path) -> tuple[Layout, int | None]:
    """The layout and step of one file or directory that was named on the command line."""
    for layout in LAYOUTS.values():
        if (step := layout.step(path, guessing=layout is not NUMBERED)) is not None:
            return layout, step
    return NUMBERED, None
