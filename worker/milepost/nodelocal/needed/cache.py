"""What the nodes of one resume keep in the first tier, so that only one of them has to read it from the archive.

It is only a cache. A node that cannot use it, or that has waited too long for another, reads the archive itself.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress

import zstandard

from milepost.errors import Corrupt, MilepostError, NotFound, Unavailable
from milepost.format.checkpoint import Checkpoint
from milepost.format.keys import GANG
from milepost.stores.base import Store

_FETCH = f"{GANG}/fetch"
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.05, 2.0
PATIENCE_SECONDS = 60.0


class FetchCache:
    """One node's access to `gang/fetch/ID/`, where ID is the checkpoint's."""

    def __init__(self, store: Store, checkpoint: Checkpoint, rank: str, count: int) -> None:
        self._store, self._directory, self._count = store, f"{_FETCH}/{checkpoint.id}", count
        self._reserve = checkpoint.original_bytes  # The next save must still fit into the tier.
        self._node = f"{_digest(rank.encode()).hex()[:16]}-of-{count}"
        self._waits = self._writes = True

    def get(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Returns the result of `make`, which only the first node to ask for `name` calls. Threads may share this."""
        key = f"{self._directory}/data/{_digest(name.encode()).hex()[:32]}"
        deadline, pause, is_mine = time.monotonic() + PATIENCE_SECONDS, _FIRST_POLL_SECONDS, False
        with suppress(Unavailable, Corrupt):
            while (found := self._read(key)) is None:
                is_mine = self._writes and self._store.create(f"{key}.claim", b"")
                # One wait that runs out ends all waiting, since a lost node may have left many claims.
                self._waits = self._waits and time.monotonic() < deadline
                if is_mine or not (self._waits and self._writes):
                    break
                time.sleep(pause)
                pause = min(1.5 * pause, _LAST_POLL_SECONDS)
            else:
                return found
        is_stored = False
        try:
            data = make()
            is_stored = self._write(key, data) if is_mine else False
            return data
        finally:
            if is_mine and not is_stored:
                with suppress(Unavailable):
                    self._store.delete([f"{key}.claim"])

    def _read(self, key: str) -> bytes | None:
        try:
            stored = self._store.get(key)
        except NotFound:
            return None
        if stored[:32] != _digest(key.encode(), stored[32:]):
            raise Corrupt(f"{self._store.url}/{key} fails its checksum")
        return zstandard.decompress(stored[32:])

    def _write(self, key: str, data: bytes) -> bool:
        frame = zstandard.compress(data, 1)
        try:
            if (free := self._store.free_bytes()) is not None and free < self._reserve + len(frame):
                self._writes = False
            else:
                self._store.put(key, _digest(key.encode(), frame) + frame)
        except Unavailable:
            self._writes = False
        return self._writes

    def has_guessed_before(self, pod_id: str) -> bool:
        """Whether an earlier pod of this rank was given only a part of this checkpoint."""
        try:
            return self._store.get(f"{self._directory}/guessed/{self._node}") != pod_id.encode()
        except NotFound:
            return False

    def record_guess(self, pod_id: str) -> None:
        self._store.create(f"{self._directory}/guessed/{self._node}", pod_id.encode())

    def enter(self) -> None:
        """Takes back what `leave` recorded in an earlier resume that not every node finished."""
        with suppress(MilepostError):
            self._store.delete([f"{self._directory}/done/{self._node}"])

    def leave(self) -> None:
        """Records that this node has its files. The last node empties the cache, also of earlier resumes."""
        with suppress(MilepostError):
            self._store.put(f"{self._directory}/done/{self._node}", b"")
            done = self._store.list(f"{self._directory}/done")
            if sum(found.key.endswith(f"-of-{self._count}") for found in done) >= self._count:
                keys = (found.key for found in self._store.list(_FETCH))
                # In reverse, each claim goes before its data, so no node waits for something that was deleted.
                self._store.delete(sorted(k for k in keys if not k.startswith(f"{self._directory}/guessed/"))[::-1])


def _digest(*pieces: bytes) -> bytes:
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.digest()
