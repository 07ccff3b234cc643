"""The work queue of the reconcilers."""

import threading

from milepost_operator.controllers.queue import WorkQueue


def test_the_queue_never_handles_one_key_twice_at_once_and_loses_no_change():
    entered, release, calls = threading.Semaphore(0), threading.Event(), []

    def handle(key):
        calls.append(key)
        entered.release()
        release.wait()

    queue = WorkQueue(handle)
    queue.add("a")
    assert entered.acquire(timeout=30)
    for key in "aab":
        queue.add(key)
    assert entered.acquire(timeout=30) and calls == ["a", "b"]
    release.set()
    assert entered.acquire(timeout=30) and calls == ["a", "b", "a"]
