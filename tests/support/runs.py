"""Writes the files of a run that no framework's module knows, at times of the test's choosing."""

import io
import json
import os
import shutil
import time
import zlib

import numpy as np
import safetensors.numpy
import torch

from support import saves

LAST = {"last": 1}


def _values(seed):
    return np.random.default_rng(zlib.crc32(repr(seed).encode())).random(16, np.float32)


def pt(seed, optimizer=False, **values):
    state = {"model": {"w": torch.from_numpy(_values(seed))}, **values}
    state |= {"optimizer": {"exp_avg": torch.from_numpy(-_values(seed))}} if optimizer else {}
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def st(seed):
    return safetensors.numpy.save({"w": _values(seed)})


class Writer:
    """The files of one call are a second apart, and calls half an hour."""

    def __init__(self, run):
        self.run, self.now = run, time.time() - 30 * 86400

    def __call__(self, files, pause=1800):
        """A value is bytes, a link, None to remove the entry, or else JSON."""
        self.now += pause
        for path, content in files.items():
            is_plain = content is None or isinstance(content, bytes | saves.Link)
            saves.write(self.run.source, path, content if is_plain else json.dumps(content).encode())
            self.now += 1
            for touched in (self.run.source / path, *(self.run.source / path).parents[: path.count("/")]):
                if os.path.lexists(touched):
                    os.utime(touched, (self.now, self.now), follow_symlinks=False)
        return files


def lose_volume(run):
    for name in ("run", ".run.milepost"):
        shutil.rmtree(run.root / name, ignore_errors=True)


def contents(directory):
    """Each file's bytes and each link's target, by path."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or path.is_file())
    return {str(p.relative_to(directory)): os.readlink(p) if p.is_symlink() else p.read_bytes() for p in paths}


def side_by_side(step, ranks=2):
    files = {f"model_{step:06}.pt": pt(step), f"meta_{step:06}.json": b'{"step": %d}' % step}
    return files | {f"optim_{step:06}_rank{rank}.pt": pt((step, rank)) for rank in range(ranks)}


def archives(run, tier="fast", **fields):
    """The names of those that have these values."""
    listed = run.cli("list", run.root / tier, "--all")
    return [archive["name"] for archive in listed if all(archive[key] == value for key, value in fields.items())]
