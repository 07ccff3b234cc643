"""Finds the checkpoints in a trainer's directory. Start at `discovery`, or at `base` to add a framework."""

from pathlib import Path

from milepost.layouts.base import Layout
from milepost.layouts.discovery import Discovery, discover
from milepost.layouts.names import named_step
from milepost.layouts.registry import FRAMEWORKS, LAYOUTS, NUMBERED
from milepost.layouts.roles import stem_of

__all__ = ["FRAMEWORKS", "LAYOUTS", "NUMBERED", "Discovery", "discover", "identify"]


def identify(path: Path) -> tuple[Layout, int | None]:
    """Returns the layout and step of one file or directory that was named on the command line."""
    for layout in LAYOUTS.values():
        if (step := layout.step(path, guessing=True)) is not None:
            return layout, step
    is_numbered = NUMBERED.step(path, guessing=False) is not None
    return NUMBERED, named_step(stem_of(path.name)) if is_numbered else None
