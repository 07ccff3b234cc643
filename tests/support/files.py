"""Makes checkpoints, and compares and damages files."""

import hashlib
import os
import stat
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def weights(count, seed=0, dtype=np.float32):
    return (np.random.default_rng(seed).standard_normal(count) * 0.02).astype(dtype)


def rounded(values):
    """The bits of the nearest bf16, with ties to even."""
    bits = values.view("<u4")
    return (bits + (0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")


def second_moments(rows, columns):
    """A row's factor times a column's, within a tenth."""
    random = np.random.default_rng(rows)
    logarithms = (
        random.normal(-9, 1, (rows, 1)) + random.normal(-9, 1, columns) + random.normal(0, 0.1, (rows, columns))
    )
    return np.exp(logarithms).astype(np.float32)


def save_weights(path, count=20_000, seed=0, mtime=None, factor=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"weight": weights(count, seed) * np.float32(factor)}, path)
    if mtime is not None:
        os.utime(path, (mtime, mtime))
    return path


def snapshot(root):
    """All that a restore must bring back."""
    found = {}
    for path in [root, *(root.rglob("*") if root.is_dir() else [])]:
        status = path.lstat()
        if path.is_symlink():
            content = f"link to {os.readlink(path)}"
        else:
            content = "directory" if path.is_dir() else hashlib.file_digest(path.open("rb"), "sha256").hexdigest()
        found[str(path.relative_to(root))] = [content, stat.S_IMODE(status.st_mode), status.st_mtime_ns]
    return found


def flip_bit(path, offset=None, keep_times=False):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 0x10
    path.write_bytes(data)
    if keep_times:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def packs(store, checkpoint_id="*"):
    return sorted(Path(store).glob(f"data/{checkpoint_id}/*/*.pack"))


def transfer_in_python(monkeypatch):
    """Keeps the compiled core from reading and writing files itself, so that faults injected in Python are met."""
    monkeypatch.setattr("milepost.stores.directory.DirectoryStore.allows_direct_access", False)
