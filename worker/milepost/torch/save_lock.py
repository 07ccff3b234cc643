"""Lets a process do one save or load at a time, which bounds its memory and keeps its saves in order."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before the one below.
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from milepost.errors import Conflict, MilepostError, Unavailable

T = TypeVar("T")


class _Outcome(Future[T]):
    """A future that records whether anyone has asked for its result."""

    is_seen = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


class SaveLock:
    """A lock that can be handed to a background thread, and that reports that thread's failure to the next holder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self.is_exiting = False
        """Whether the process has begun to exit, and so would not wait for a new background thread."""
        self._failure: tuple[_Outcome[object], MilepostError] | None = None

    def acquire(self) -> None:
        """Waits for the lock. If an earlier save has failed and nobody has seen that, raises its error instead."""
        if self._holder == threading.get_ident():
            raise Conflict("this thread is in the middle of a save or load; in a signal handler, only set a flag")
        self._lock.acquire()
        if failure := self.unseen_failure():
            self._lock.release()
            raise failure
        self._holder = threading.get_ident()

    def release(self) -> None:
        self._holder = None
        self._lock.release()

    @contextmanager
    def held(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    @contextmanager
    def held_for_background(self, undo: Callable[[], None]) -> Iterator[None]:
        """Acquires the lock and keeps it after the `with` block. If the block fails, calls `undo` and releases it."""
        self.acquire()
        try:
            yield
        except BaseException:
            try:
                undo()
            finally:
                self.release()
            raise

    def finish_in_background(self, what: str, work: Callable[[], T]) -> Future[T]:
        """Hands the lock, which the caller holds, to a new thread that does the work and then releases it."""
        outcome = _Outcome[T]()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result = work()
            except BaseException as error:
                kind = type(error) if isinstance(error, MilepostError) else Unavailable
                failure = kind(f"{what} failed in the background: {error}")
                failure.__cause__ = error
                self._failure = outcome, failure  # type: ignore[assignment]
                self.release()  # first, since a callback of the future may save again
                outcome.set_exception(error)
            else:
                self.release()
                outcome.set_result(result)

        self._holder = None
        threading.Thread(target=run, name="milepost-save", daemon=False).start()
        return outcome

    def wait_to_exit(self) -> None:
        with self._lock:
            self.is_exiting = True

    def unseen_failure(self) -> MilepostError | None:
        failure, self._failure = self._failure, None
        return failure[1] if failure and not failure[0].is_seen else None


# By process id, since a forked child has none of its parent's threads.
_locks: dict[int, SaveLock] = {}


def save_lock() -> SaveLock:
    return _locks.setdefault(os.getpid(), SaveLock())


def _fail_the_process() -> None:
    """Exits with status 1 if a save has failed unseen. A job without its last checkpoint must not seem to succeed."""
    if failure := save_lock().unseen_failure():
        with suppress(OSError, ValueError):
            logging.shutdown()
            sys.stdout.flush()
            print(f"error: {failure}", file=sys.stderr, flush=True)
        os._exit(1)


def _before_exit() -> None:
    save_lock().wait_to_exit()
    if multiprocessing.parent_process():  # A forked child never runs `atexit`.
        _fail_the_process()


# By the time of `atexit`, thread pools take no more work, but a save needs them. This hook runs before they stop.
threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
atexit.register(_fail_the_process)
