"""The `milepost` command."""

import os

# OpenBLAS would start a spinning thread for each of the host's cores when NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gc
import signal
import sys
from contextlib import suppress
from types import FrameType

import click

from milepost import __version__
from milepost.cli import (
    cost,
    deletion_commands,
    demo,
    housekeeping_commands,
    inspect_command,
    list_command,
    policy_commands,
    report,
    resume_commands,
    store_commands,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="milepost")
def milepost() -> None:
    """Compress, tier, prune and restore training checkpoints.

    A STORE is a directory or s3://bucket/prefix, with credentials and endpoint from the usual AWS settings.
    The exit code is 0 for success, 2 for a wrong call or policy, and 1 for any other failure.
    """


for module in (store_commands, housekeeping_commands, deletion_commands, policy_commands, resume_commands):
    for command in module.COMMANDS:
        milepost.add_command(command)
for command in (list_command.list_, inspect_command.inspect, demo.demo, cost.cost, report.report):
    milepost.add_command(command)


def _stop(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    gc.set_threshold(50_000)  # With thousands of tensors, the default stops every lane for up to a tenth of the time.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    milepost(prog_name="milepost")
