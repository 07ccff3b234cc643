"""A process does one save or load at a time. That bounds its memory, and keeps its saves in order."""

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
    """Knows whether anyone has asked how it ended."""

    is_seen = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


class Turn:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self.is_exiting = False
        """Whether it is too late for a thread that nobody would wait for."""
        self._failure: tuple[_Outcome[object], MilepostError] | None = None

    def take(self) -> None:
        """Wait for the turn. Raises the failure of an earlier save instead, if nobody has seen it."""
        if self._holder == threading.get_ident():
            raise Conflict("this thread is in the middle of a save or load; in a signal handler, only set a flag")
        self._lock.acquire()
        if failure := self.unseen_failure():
            self._lock.release()
            raise failure
        self._holder = threading.get_ident()

    def give(self) -> None:
        self._holder = None
        self._lock.release()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give()

    @contextmanager
    def taken_for_later(self, undo: Callable[[], None]) -> Iterator[None]:
        """The turn is kept after the block, unless that fails."""
        self.take()
        try:
            yield
        except BaseException:
            try:
                undo()
            finally:
                self.give()
            raise

    def finish_in_background(self, what: str, work: Callable[[], T]) -> Future[T]:
        """Pass the turn, which the caller holds, to a thread that gives it back after the work."""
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
                self.give()  # first, since a callback of the future may save again
                outcome.set_exception(error)
            else:
                self.give()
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


# By process, since a forked child has none of its parent's threads.
_turns: dict[int, Turn] = {}


def turn() -> Turn:
    return _turns.setdefault(os.getpid(), Turn())


def _fail_the_process() -> None:
    """A job whose last checkpoint is missing must not look as if it succeeded."""
    if failure := turn().unseen_failure():
        with suppress(OSError, ValueError):
            logging.shutdown()
            sys.stdout.flush()
            print(f"error: {failure}", file=sys.stderr, flush=True)
        os._exit(1)


def _before_exit() -> None:
    turn().wait_to_exit()
    if multiprocessing.parent_process():  # A forked one never runs `atexit`.
        _fail_the_process()


# By the time of `atexit`, thread pools take no more work, and a save needs them. This is the hook that they use.
threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
atexit.register(_fail_the_process)
