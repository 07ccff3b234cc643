"""Plays a tool's description from tools/: writes its files in its order, and looks where its own resume would."""

import io
import itertools
import json
import os
import pickle
import random
import re
import shutil
import string
import struct
import tempfile
import time
import warnings
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
import yaml

TOOLS = {
    path.stem: yaml.safe_load(path.read_text()) for path in sorted(Path(__file__).with_name("tools").glob("*.yaml"))
}
_SAVE_INTERVAL_SECONDS = 1800
# A small text is written by one call, so a kill leaves all of it or none.
_WRITTEN_AT_ONCE = ("text", "json", "empty")


class Player:
    """`operations` are (kind, path, argument), with every template filled in."""

    def __init__(self, tool, root):
        self.tool, self.root, self.now = tool, root, time.time() - 86400
        root.mkdir(parents=True, exist_ok=True)

    def operations(self, section, index):
        saves = self.tool["saves"]
        variables = {**saves[index], "root": str(self.root), "previous": saves[index - 1]}
        for operation in self.tool.get(section) or ():
            uses_previous = "{previous[" in json.dumps(operation)
            if index in operation.get("only", [index]) and not (index == 0 and uses_previous and "remove" in operation):
                for rank in (0, 1) if "{rank" in json.dumps(operation) else (0,):
                    yield from _expand(_filled(operation, variables | {"rank": rank}), f"{section} {index}")

    def play(self, section, index, operations=None):
        self.now += _SAVE_INTERVAL_SECONDS if section == "save" else 0
        for operation in self.operations(section, index) if operations is None else operations:
            self.do(*operation)

    def do(self, kind, path, argument):
        target, self.now = self.root / path, self.now + 1
        if kind != "remove":
            target.parent.mkdir(parents=True, exist_ok=True)
        if kind in ("link", "remove", "rename") and os.path.lexists(target):
            shutil.rmtree(target) if target.is_dir() and not target.is_symlink() else target.unlink()
        if kind == "link":
            target.symlink_to(argument)
        elif kind == "rename":
            (self.root / argument).rename(target)
        elif kind != "remove":
            with target.open("ab" if kind == "append" else "wb") as file:
                file.write((self.root / argument).read_bytes() if kind == "copy" else argument)
        for touched in (target, *target.parents[: path.count("/")])[kind in ("remove", "rename") :]:
            if os.path.lexists(touched):
                os.utime(touched, (self.now, self.now), follow_symlinks=False)

    def cut(self, kind, path, argument):
        """The operation as a kill in the middle of it leaves it, or None if it cannot be interrupted."""
        if kind not in ("write", "text", "copy") or argument == b"":
            return None
        data = (self.root / argument).read_bytes() if kind == "copy" else argument
        return "write", path, b"" if kind == "text" else data[: len(data) // 2]

    def paths(self, template, index):
        variables = {**self.tool["saves"][index], "root": str(self.root)}
        return list(dict.fromkeys(template.format(**variables, rank=rank) for rank in (0, 1)))

    def needed(self, index):
        """What the source now has of all that a resume from this save reads."""
        found = {}
        for path in (path for template in self.tool["resume"]["needs"] for path in self.paths(template, index)):
            target = self.root / path
            if target.is_symlink():
                found[path] = target.exists() and target.resolve().name
            elif target.is_dir():
                found |= {
                    str(file.relative_to(self.root)): file.read_bytes() for file in target.rglob("*") if file.is_file()
                }
            else:
                found[path] = target.read_bytes() if target.exists() else None
        return found

    def candidates(self, resumed_from):
        """The indexes of the saves that the tool's own resume may take. What it then reads tells them apart."""
        [(how, template)] = self.tool["resume"]["finds"].items()
        indexes = range(len(self.tool["saves"]))
        there = [index for index in indexes if os.path.lexists(self.root / self.paths(template, index)[0])]
        if how == "newest":
            return sorted(there, key=lambda index: (self.root / self.paths(template, index)[0]).stat().st_mtime)[-1:]
        if how == "argument" and {name for _, name, _, _ in string.Formatter().parse(template)} != {None}:
            # The user passes the save that Milepost names.
            named = str(Path(resumed_from).relative_to(self.root))
            return [
                i for i in there if any(f"{path}/".startswith(f"{named}/") for _, path, _ in self.operations("save", i))
            ]
        return there[-1:] if how == "highest" else there


def _filled(value, variables):
    if isinstance(value, dict):
        return {_filled(key, variables): _filled(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    if isinstance(value, str) and (match := re.fullmatch(r"{(\w+)}", value)):
        return variables[match[1]]
    return value.format(**variables) if isinstance(value, str) else value


def _expand(operation, seed):
    if "write" in operation:
        path, kind = str(operation["write"]), operation["as"]
        tensors, values = operation.get("tensors") or ["weight"], operation.get("values") or {}
        if kind == "dcp":
            *shards, (_, metadata) = _dcp(seed, tuple(tensors))
            yield from (("write", f"{path}/{name}", data) for name, data in (*shards, (".metadata.tmp", metadata)))
            yield "rename", f"{path}/.metadata", f"{path}/.metadata.tmp"
        else:
            chance = random.Random(f"{seed} {path.replace('-last', '')}")  # NeMo's `-last` has the same tensors.
            data = _contents(kind, chance, tensors, values, str(operation.get("text", "")))
            yield "text" if kind in _WRITTEN_AT_ONCE else "write", path, data
    elif "append" in operation:
        yield "append", operation["append"], b"one more line\n"
    elif "remove" in operation:
        yield "remove", str(operation["remove"]), None
    elif "link" in operation:
        yield "link", operation["link"], str(operation["to"])
    else:
        [kind] = operation.keys() & {"rename", "copy"}
        yield kind, str(operation["to"]), str(operation[kind])


def _contents(kind, chance, tensors, values, text):
    arrays = {name: np.array([chance.random() for _ in range(16)], np.float32) for name in tensors}
    buffer = io.BytesIO()
    match kind:
        case "torch":
            torch.save(_nested({name: torch.from_numpy(array) for name, array in arrays.items()}, values), buffer)
        case "safetensors":
            return safetensors.numpy.save(arrays)
        case "npz" | "zip":
            with zipfile.ZipFile(buffer, "w") as archive:
                archive.writestr(zipfile.ZipInfo("data"), chance.randbytes(2048))
        case "npy":
            np.save(buffer, arrays[tensors[0]])
        case "hdf5":
            superblock = struct.pack("<8BHHI4Q", 0, 0, 0, 0, 0, 8, 8, 0, 4, 16, 0, 0, 2**64 - 1, 4096, 2**64 - 1)
            return (b"\x89HDF\r\n\x1a\n" + superblock + chance.randbytes(4096))[:4096]
        case "pickle":
            return pickle.dumps({**values, "bytes": chance.randbytes(2048)})
        case "json":
            return json.dumps(values, indent=2).encode()
        case "text" | "empty":
            return text.encode()
        case "binary":
            return chance.randbytes(4096)
    return buffer.getvalue()


def _nested(tensors, values):
    state = json.loads(json.dumps(values))
    for name, tensor in tensors.items():
        *parents, last = name.split(".", 3)
        section = state
        for key in parents:
            section = section.setdefault(key, {})
        section[last] = tensor
    return state


@cache
def _dcp(seed, tensors):
    """Two shards, and then their metadata."""
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))
    state = {name: torch.rand(16, generator=generator) for name in itertools.chain(tensors, ["rng"])}
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(directory, thread_count=2, sync_files=False), no_dist=True)
        return [(path.name, path.read_bytes()) for path in sorted(Path(directory).iterdir(), reverse=True)]
