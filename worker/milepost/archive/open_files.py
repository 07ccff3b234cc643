"""A small cache of file descriptors. The blocks of a pack alternate between files that hold the same tensors."""

import os
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
MAX_OPEN = 8


class OpenFiles(Generic[K]):
    """One thread's open files. It opens each on demand, and calls `leave` just before it closes one."""

    def __init__(self, open_file: Callable[[K], int], leave: Callable[[K, int], None] = lambda *_: None) -> None:
        self._open_file, self._leave = open_file, leave
        self._descriptors: dict[K, int] = {}

    def __getitem__(self, file: K) -> int:
        if file not in self._descriptors:
            if len(self._descriptors) == MAX_OPEN:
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
