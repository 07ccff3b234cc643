"""Makes nodes take turns in a workspace, also where `flock` holds on one node only.

The process that has the `flock` makes a claim: an empty directory named after its node, which it touches as a
heartbeat. It has its turn if it sees no other node's claim beside its own. Where `flock` works between nodes, the only
other claims are those of processes that were killed.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from milepost.errors import NO_ROOM
from milepost.stores.files import names_in, opened
from milepost.workspace.heartbeats import SILENT_SECONDS, Heartbeats
from milepost.workspace.presence import HEARTBEAT_SECONDS

NODE_LOCK_PREFIX = "lock."


class HeldByAnotherNode(Exception):
    """The caller is to try again, after a pause of random length: the other node may have given way too."""


@contextmanager
def node_lock(lock: Path, heartbeats: Heartbeats) -> Iterator[None]:
    """For the process that has the `flock` on the file `lock`. `heartbeats` must be the same for each of its tries."""
    mine, released = lock.with_name(NODE_LOCK_PREFIX + _node()), threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                _announce(mine)

    heart = threading.Thread(target=beat, daemon=True)
    try:
        if not _try_to_take(mine, lock, heartbeats):
            raise HeldByAnotherNode
        heart.start()
        yield
    finally:
        if heart.is_alive():
            released.set()
            heart.join()
        with suppress(OSError):
            mine.rmdir()


@cache
def _node() -> str:
    """All containers on one kernel have the same boot id, and among those `flock` always works."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _announce(mine: Path) -> None:
    try:
        mine.mkdir()
    except FileExistsError:
        os.utime(mine)
    except OSError as error:
        if error.errno not in NO_ROOM:  # A full volume needs its deletions most of all.
            raise


def _try_to_take(mine: Path, lock: Path, heartbeats: Heartbeats) -> bool:
    """Of two nodes that claim at once, at least one sees the other's claim."""

    def is_free() -> bool:
        others = {name for name in names_in(lock.parent) if name.startswith(NODE_LOCK_PREFIX)} - {mine.name}
        return not [name for name in others if _is_held(lock.with_name(name), lock, heartbeats)]

    if not is_free():  # Without this first look, the claims of a large gang would keep each other out.
        return False
    try:
        _announce(mine)
    except FileNotFoundError:  # The last holder has just removed the workspace.
        return False
    return is_free()


def _is_held(claim: Path, lock: Path, heartbeats: Heartbeats) -> bool:
    """Removes the claim of a process that has been killed."""
    with suppress(FileNotFoundError), opened(claim, os.O_RDONLY) as descriptor:  # NFS asks its server when opening.
        lock.touch()  # It tells the time by the file system's clock.
        mtime, now = os.fstat(descriptor).st_mtime, lock.stat().st_mtime
        if now - mtime < SILENT_SECONDS and heartbeats.is_alive(claim.name, mtime, now) is not False:
            return True
        claim.rmdir()
    return False
