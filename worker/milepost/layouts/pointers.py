"""Links and small files beside the checkpoints that name one of them, such as `latest`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from milepost.archive.manifest import PointerKind
from milepost.layouts.names import find_step
from milepost.stores.files import READ_PLAIN_FILE, if_there, opened

_LATEST = re.compile(r"(latest|last)([-_.].*)?|.*[-_](latest|last)(\.\w+)?")
MAX_POINTER_BYTES = 256


@dataclass(frozen=True)
class Pointers:
    targets: dict[str, str] = field(default_factory=dict)
    """Each checkpoint that something points to, and the pointer's name."""
    to_latest: dict[str, PointerKind] = field(default_factory=dict)
    """The pointers that resume must aim at the checkpoint that it picks."""
    dangling: list[str] = field(default_factory=list)
    """Pointers to a latest checkpoint that is not there."""
    opaque: list[str] = field(default_factory=list)
    """What has such a pointer's name but cannot be aimed, such as a whole copy called last.ckpt."""


def is_pointer_name(name: str) -> bool:
    return bool(_LATEST.fullmatch(name))


def read_pointer(path: Path) -> str | None:
    """The start of a small file. None for anything else, such as a pipe, or a link that leaves the directory."""
    real = Path(os.path.realpath(path))
    if real.parent != Path(os.path.realpath(path.parent)) or not real.is_file():
        return None
    with opened(real, READ_PLAIN_FILE) as descriptor:
        return os.fsdecode(os.read(descriptor, MAX_POINTER_BYTES)).strip()


def find_pointers(directory: Path, others: list[str], steps: Mapping[str, int]) -> Pointers:
    """`others` are the entries that are not checkpoints, and `steps` has those that are."""
    found, by_step = Pointers(), {str(step): name for name, step in steps.items()}
    for name in others:
        path, kind, target, text = directory / name, None, None, ""
        with if_there(f"read {path}"), suppress(ValueError):
            if path.is_symlink():
                # The link may be absolute, in the trainer's own mounts, or lead to a file inside the checkpoint.
                kind, target = "link", next((part for part in reversed(path.readlink().parts) if part in steps), None)
                text = "" if os.path.exists(path) else path.readlink().name
                kind = kind if target == path.readlink().name else None
            elif _LATEST.fullmatch(name) and path.is_file() and path.stat().st_size <= MAX_POINTER_BYTES:
                text = read_pointer(path) or ""
                kind, target = ("name", text) if text in steps else ("step", by_step.get(text))
                if target is None and Path(text).name in steps:
                    kind, target = None, Path(text).name
        if target:
            found.targets[target] = name
            if kind and _LATEST.fullmatch(name):
                found.to_latest[name] = kind  # type: ignore[assignment]
        elif _LATEST.fullmatch(name) and (text.isdigit() or (" " not in text and find_step(text, guessing=True))):
            found.dangling.append(name)
        if _LATEST.fullmatch(name) and name not in (*found.to_latest, *found.dangling):
            found.opaque.append(name)
    return found
