"""Starts the `milepost` command."""

import os
import signal
from types import FrameType


def _leave(number: int, frame: FrameType | None) -> None:
    os.write(2, b"error: interrupted; nothing was done\n")
    os._exit(1)  # A module that is being imported could catch an exception.


def main() -> None:
    # A container's first process loses a SIGTERM for which it has no handler, and the imports take a while.
    # A Job that was stopped in that time would go on, and prune by rules that no longer hold.
    signal.signal(signal.SIGTERM, _leave)
    from milepost import cli

    cli.main()


if __name__ == "__main__":
    main()
