"""The queue of resources to reconcile. kopf's timers would add finalizers, which block deletion during an outage."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
log = logging.getLogger("milepost")
_STUCK_SECONDS = 600


class WorkQueue(Generic[K]):
    """Calls `handle` for queued keys, never twice at once for one key. `handle` may return a delay to be requeued."""

    def __init__(self, handle: Callable[[K], float | None], threads: int = 4) -> None:
        self._handle = handle
        self._due: dict[K, float] = {}
        self._busy: dict[K, float] = {}
        self._failures = Counter[K]()
        self._changed = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def add(self, key: K, delay: float = 0) -> None:
        with self._changed:
            self._due[key] = min(self._due.get(key, float("inf")), time.monotonic() + delay)
            self._changed.notify_all()

    def is_stuck(self) -> bool:
        with self._changed:
            return any(time.monotonic() - since > _STUCK_SECONDS for since in self._busy.values())

    def _take(self) -> K:
        with self._changed:
            while True:
                key = min(self._due.keys() - self._busy.keys(), key=self._due.__getitem__, default=None)
                wait = None if key is None else self._due[key] - time.monotonic()
                if key is not None and wait is not None and wait <= 0:
                    del self._due[key]
                    self._busy[key] = time.monotonic()
                    return key
                self._changed.wait(wait)

    def _work(self) -> None:
        while True:
            key = self._take()
            try:
                delay = self._handle(key)
                self._failures.pop(key, None)
            except Exception:
                self._failures[key] += 1
                delay = min(2 ** min(self._failures[key], 10), 120)
                log.exception("%s failed; next try in %d s", key, delay)
            with self._changed:
                del self._busy[key]
                self._changed.notify_all()
            if delay is not None:
                self.add(key, delay)
