"""Runs a pipeline. Each thread takes a pack through every stage, so the stages overlap across threads."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], None]
"""Told of each run of original bytes that has been dealt with, from any thread."""


def run_lanes(count: int, tasks: Iterable[T], work: Callable[[int, T], None]) -> None:
    """Call `work(lane number, task)` for every task. The first error stops the lanes, and is raised once they have."""
    source, lock = iter(tasks), threading.Lock()
    errors: list[BaseException] = []
    finished = threading.Semaphore(0)

    def lane(number: int) -> None:
        try:
            while not errors:
                with lock:
                    task = next(source, None)
                if task is None:
                    break
                work(number, task)
        except BaseException as error:
            errors.append(error)
        finally:
            finished.release()

    threads = [threading.Thread(target=lane, args=(number,), daemon=True) for number in range(count)]
    try:
        for thread in threads:
            thread.start()
        # Not `join`: before Python 3.13 a signal during one makes it forget that the thread is still running.
        for _ in threads:
            finished.acquire()
    except BaseException as interruption:
        errors.insert(0, interruption)
        # The caller is about to clean up, so nothing may still be writing.
        for thread in threads:
            if thread.is_alive():
                thread.join()
    if errors:
        raise errors[0]
