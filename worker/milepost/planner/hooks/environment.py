"""What a hook is told of its checkpoint, alike in a Job and as a command."""

from pathlib import PurePath

from milepost.policy.on_checkpoint import OnCheckpoint

METRICS_VARIABLE = "MILEPOST_METRICS_FILE"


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
