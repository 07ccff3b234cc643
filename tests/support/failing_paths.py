"""Paths that give EIO, as on NFS after a time-out."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def failing_paths(fails, by=("listdir", "scandir")):
    """`by` names the functions of `os` that fail. Taking a workspace's lock uses `scandir` on all of it."""

    def failing(real):
        def call(path, **options):
            if not isinstance(path, int) and fails(Path(path)):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(path, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in by:
            patch.setattr(os, name, failing(getattr(os, name)))
        yield
