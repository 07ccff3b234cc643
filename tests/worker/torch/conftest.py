import threading

import pytest

from milepost.stores.directory import DirectoryStore


class Gate:
    """Holds back every pack that is written to a directory, until it is opened."""

    def __init__(self):
        self.opened, self.error = threading.Event(), None

    def wait(self):
        assert self.opened.wait(60)
        if self.error:
            raise self.error


@pytest.fixture
def gate(monkeypatch):
    gate, writing = Gate(), DirectoryStore.writing
    monkeypatch.setattr(DirectoryStore, "writing", lambda store, key: gate.wait() or writing(store, key))
    yield gate
    gate.opened.set()
