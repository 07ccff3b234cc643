"""What a hook is told of its checkpoint, alike in a Job and as a command."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

from milepost.errors import Invalid
from milepost.policy.on_checkpoint import OnCheckpoint

METRICS_VARIABLE = "MILEPOST_METRICS_FILE"
_VARIABLES = [
    *(f"MILEPOST_CHECKPOINT_{fact}" for fact in ("PATH", "NAME", "STEP", "ID")),
    "MILEPOST_RUN",
    METRICS_VARIABLE,
]
_SHELL = re.compile(r"(.*/)?(a|ba|da|k|z)?sh")


def landing(hook: OnCheckpoint, directory: PurePath) -> PurePath:
    """The export's own directory, or the one that the checkpoint is restored into."""
    return directory / ("export" if hook.export else "checkpoint")


def hook_variables(
    hook: OnCheckpoint, directory: PurePath, *, id_: str, name: str, step: int, entry: str, run: str | None
) -> dict[str, str]:
    """`directory` is the one that the checkpoint was fetched to, and `entry` its first path in the source."""
    return {
        "MILEPOST_CHECKPOINT_PATH": str(landing(hook, directory) / ("" if hook.export else entry)),
        "MILEPOST_CHECKPOINT_NAME": name,
        "MILEPOST_CHECKPOINT_STEP": str(step),
        "MILEPOST_CHECKPOINT_ID": id_,
        "MILEPOST_RUN": run or "",
    }


def check_variables(field: str, words: Sequence[str], defined: Collection[str] = ()) -> None:
    """Raises Invalid for a variable of ours that would reach the program as mere text. `defined` are the author's own.

    The program might well succeed, and write its metrics to a file named `$MILEPOST_METRICS_FILE`.
    """
    has_a_shell = any(map(_SHELL.fullmatch, words))
    for word in words:
        for name in re.findall(r"\$\((MILEPOST_\w*)\)", word):
            if name not in (*_VARIABLES, *defined):
                raise Invalid(f"{field}: there is no variable {name}; use {', '.join(_VARIABLES)}")
        # A word with spaces may be a line that the program gives to a shell, as `sbatch --wrap` does.
        if not has_a_shell and len(word.split()) == 1 and (found := re.search(r"\$\{?(MILEPOST_\w+)\}?", word)):
            raise Invalid(f"{field}: no shell expands {found[0]} there; write $({found[1]})")
