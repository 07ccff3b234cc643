"""Ends a hook's command if its sync dies without warning, as by `kill -9` or a closed terminal.

The command would otherwise keep its GPU, with no timeout, while the next sync runs it a second time.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

GRACE_SECONDS = 10
# Only the sync has the pipe's other end, so `read` returns when that has died.
_SCRIPT = f"""
read _
kill -s TERM -- "-$1"
for _ in {" ".join(map(str, range(GRACE_SECONDS)))}; do sleep 1; kill -s 0 -- "-$1" || exit; done
kill -s KILL -- "-$1"
"""


@contextmanager
def guarding(group: int) -> Iterator[None]:
    """Meanwhile, the death of this process brings that process group SIGTERM, and later SIGKILL."""
    command, quiet = ["/bin/sh", "-c", _SCRIPT, "milepost-watchdog", str(group)], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.kill()
