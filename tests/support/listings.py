"""Directories that give EIO when they are listed, as on NFS after a time-out."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def failing_listings(fails, by=("listdir", "scandir")):
    """Taking the lock on a workspace scans all of it, so `by` can spare that to reach what comes after."""

    def failing(real):
        def call(path):
            if not isinstance(path, int) and fails(Path(path)):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(path)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in by:
            patch.setattr(os, name, failing(getattr(os, name)))
        yield
