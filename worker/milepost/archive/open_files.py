"""The few files that one thread is reading or writing. A pack goes to and fro between those that repeat each other."""

import os
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
_MOST = 8


class OpenFiles(Generic[K]):
    def __init__(self, open_file: Callable[[K], int], leave: Callable[[K, int], None] = lambda *_: None) -> None:
        """`leave` is called with each file just before it is closed."""
        self._open_file, self._leave = open_file, leave
        self._descriptors: dict[K, int] = {}

    def __getitem__(self, file: K) -> int:
        if file not in self._descriptors:
            if len(self._descriptors) == _MOST:
                self._close(next(iter(self._descriptors)))
            self._descriptors[file] = self._open_file(file)
        return self._descriptors[file]

    def close(self) -> None:
        with ExitStack() as closing:
            for file in self._descriptors:
                closing.callback(self._close, file)

    def _close(self, file: K) -> None:
        descriptor = self._descriptors.pop(file)
        try:
            self._leave(file, descriptor)
        finally:
            os.close(descriptor)
