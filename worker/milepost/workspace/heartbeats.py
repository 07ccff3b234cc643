"""Tells whether a process is alive when its file has a recent heartbeat, but nobody seems to hold its lock.

Either it has just been killed, or it runs on another node of a file system whose locks hold on one node only, such as
Lustre with `localflock`. Only the next heartbeat tells which, so a newcomer waits for that before it changes anything.
"""

import time
from typing import NamedTuple

from milepost.workspace.presence import HEARTBEAT_SECONDS

# A file server may keep a dead node's lock for ever, so a lock counts only while its heartbeat is younger than this.
SILENT_SECONDS = 12 * HEARTBEAT_SECONDS
STOPPED_SECONDS = 3 * HEARTBEAT_SECONDS
# Even a very old heartbeat is watched for this long. After a file server has stalled, every heartbeat looks old until
# its process can write again.
WATCH_SECONDS = 1.2 * HEARTBEAT_SECONDS


class HeartbeatAwaited(Exception):
    """It is too early to tell whether this pod is alive, so the caller must wait and ask again."""

    def __init__(self, pod: str) -> None:
        self.pod = pod


class _Beat(NamedTuple):
    mtime: float
    first_seen: float
    """When we first saw this mtime, by `time.monotonic`."""
    follows_another: bool


class Heartbeats:
    """The heartbeats that one waiting process has observed so far."""

    def __init__(self) -> None:
        self._last: dict[str, _Beat] = {}

    def is_alive(self, member: str, mtime: float, now: float) -> bool | None:
        """Whether a member is alive, or None if it is too early to tell. Both times are the file system's."""
        last = self._last.get(member)
        if last is None or last.mtime != mtime:
            last = self._last[member] = _Beat(mtime, time.monotonic(), follows_another=last is not None)
        watched = time.monotonic() - last.first_seen  # A heartbeat may be dated in the future, if a clock was wrong.
        if max(now - mtime, watched) >= STOPPED_SECONDS and watched >= WATCH_SECONDS:
            return False
        return last.follows_another or None
