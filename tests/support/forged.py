"""Writes archives that Milepost would not, with every checksum right."""

import hashlib
import json
import zlib

import numpy as np
import zstandard

from milepost.format.index import BLOCK

ID, PART = "1" * 16, "2" * 16
ROOT = ["", "directory", 0o755, 0, 0, None]


def seal(body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return body + b'\n{"sha256":"%s"}\n' % hashlib.sha256(body).hexdigest().encode()


def file(path, size=0, mode=0o644):
    return [path, "file", mode, 0, size, None]


def directory(path, mode=0o755):
    return [path, "directory", mode, 0, 0, None]


def link(path, target):
    return [path, "link", 0o777, 0, 0, str(target)]


def index_of(description, rows=()):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    table = np.array([*map(tuple, rows)], BLOCK).tobytes()
    return b"MPIX" + zstandard.compress(len(text).to_bytes(4, "little") + text + table)


def contents(entries, data=None, extents=None):
    """The index's JSON, its table and the one pack. `data` and `extents` are by path; a file is one plain block."""
    rows, pack = [], b""
    for number, (path, *_) in enumerate(entries):
        if plain := (data or {}).get(path):
            stored = np.array([1, len(plain), 1, len(plain)], "<u4").tobytes() + plain
            rows.append([0, number, 0, len(plain), len(stored), zlib.crc32(plain), zlib.crc32(stored), 1, 0])
            pack += stored
    listed = [(extents or {}).get(path, []) for path, *_ in entries]
    return {"frameBytes": 4 << 20, "entries": entries, "extents": listed}, rows, pack


def manifest_of(index, pack=b"", **facts):
    checkpoint = {"id": ID, "name": "step-1", "step": 1, "savedAt": 1.0, "originalBytes": 1}
    checkpoint |= {"fingerprints": [], "witness": "", "sample": ""} | facts
    part = {"key": PART, "algorithm": "none", "packs": int(bool(pack)), "packBytes": len(pack)}
    part |= {"indexBytes": len(index), "indexSha256": hashlib.sha256(index).hexdigest()}
    origin = {"archivedAt": 1.0, "device": "cpu", "writer": "a test"}
    return {"format": 1, "features": ["planes"], "checkpoint": checkpoint, "parts": [part], **origin}


def write_store(store, index, pack=b"", manifest=None, **facts):
    objects = {
        "milepost-store.json": seal({"format": 1, "id": "3" * 16}),
        f"manifests/{ID}.json": seal(manifest_of(index, pack, **facts) if manifest is None else manifest),
        f"data/{ID}/{PART}/index": index,
        f"data/{ID}/{PART}/0.pack": pack,
    }
    for key, data in objects.items():
        (store / key).parent.mkdir(parents=True, exist_ok=True)
        (store / key).write_bytes(data)
    return store


def forge(store, entries, data=None, extents=None, **facts):
    description, rows, pack = contents(entries, data, extents)
    return write_store(store, index_of(description, rows), pack, **facts)
