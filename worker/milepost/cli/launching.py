"""Replaces this process with the trainer for `milepost exec`, leaving no trace of Milepost in its environment."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from milepost.errors import Invalid, Unavailable, os_errors
from milepost.interpreter import python_command, python_environment
from milepost.lifecycle import presence


def find_program(name: str) -> str:
    """Finds the trainer's program. Call this first, so that a wrong name fails before a restore of minutes."""
    program = shutil.which(name)
    if program is None:
        raise Invalid(f"cannot run {name}: there is no such program, or it is not executable")
    return program


def hold_presence(ticket: bytes) -> None:
    """Starts a helper that holds the trainer's presence lock until this process ends, also after `exec`."""
    holder = subprocess.Popen(
        [*python_command(), "-m", presence.__name__, "follow"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=python_environment(),
        start_new_session=True,  # so that a signal to the trainer's group does not free the lock while it still saves
    )
    assert holder.stdin and holder.stdout
    with holder.stdin:
        holder.stdin.write(ticket)
    if not holder.stdout.readline():
        raise Unavailable(f"cannot lock {os.fsdecode(ticket.splitlines()[0])}, to show that the trainer is running")


def exec_trainer(program: str, command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    # Read the original environment. Python and Milepost have added to os.environ, such as OPENBLAS_NUM_THREADS=1.
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    environment = {name: value for name, _, value in (os.fsdecode(e).partition("=") for e in entries) if name}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with os_errors(f"run {program}"):
        os.execve(program, list(command), environment | dict(variables))
