"""Writes the pointers and copies through which a framework finds its checkpoint. Each function raises OSError."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from milepost.format.checkpoint import PointerKind
from milepost.layouts.pointers import MAX_POINTER_BYTES, read_pointer, retargeted, words_in
from milepost.stores.files import opened, sync_directory


def copy_into_place(original: Path, target: Path, staged: Path) -> None:
    """Copies atomically by way of `staged`, which must not exist. Times are kept, since they identify a save."""

    def durably(source: str | Path, copy: str | Path) -> None:
        shutil.copy2(source, copy)
        with opened(copy, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)

    if original.is_symlink():
        raise OSError(errno.ELOOP, f"{original} is a link, and what it leads to is no part of the checkpoint")
    if original.is_dir():
        shutil.copytree(original, staged, symlinks=True, copy_function=durably)
        for directory, _, _ in os.walk(staged):
            sync_directory(Path(directory))
    else:
        durably(original, staged)
    staged.replace(target)


def write_pointer(pointer: Path, kind: PointerKind, name: str, step: int, staged: Path) -> None:
    """Points a link or a one-word file at a checkpoint, atomically by way of `staged`, unless it is already right."""
    text = str(step) if kind == "step" else name
    with suppress(OSError, ValueError):
        if _points_at(pointer, name) if kind == "link" else (read_pointer(pointer) or "").strip() == text:
            return
    with suppress(FileNotFoundError):
        status = pointer.lstat()
        is_small_file = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_POINTER_BYTES
        if not (stat.S_ISLNK(status.st_mode) or (is_small_file and kind != "link")):
            return  # Something other than a pointer has the name now.
    _replace(pointer, kind == "link", text, staged)


def retarget(pointer: Path, paths: Sequence[str], step: int, staged: Path) -> None:
    """Points a file that holds more than a name, such as a path or JSON, at a checkpoint. Its other text stays."""
    if (text := _text_of(pointer)) and (new := retargeted(text, paths, step)) not in (None, text):
        _replace(pointer, pointer.is_symlink(), str(new), staged)


def relocate(pointer: Path, paths: Sequence[str], directory: Path, staged: Path) -> None:
    """Makes each absolute path to one of these entries lead into `directory`, for a pointer from another run."""
    pattern = rf"""(?<![^\s"'=])/[^\s"']*?/({"|".join(map(re.escape, paths))})(?![^\s"'/])"""
    if (text := _text_of(pointer)) and (new := re.sub(pattern, lambda m: str(directory / m[1]), text)) != text:
        _replace(pointer, pointer.is_symlink(), new, staged)


def points_at_any(pointer: Path, names: Collection[str]) -> str | None:
    """The first of `names` that the pointer mentions."""
    return next((word for _, word in words_in(_text_of(pointer) or "") if word in names), None)


def _text_of(pointer: Path) -> str | None:
    return os.readlink(pointer) if pointer.is_symlink() else read_pointer(pointer)


def _replace(pointer: Path, is_link: bool, text: str, staged: Path) -> None:
    staged.unlink(missing_ok=True)
    if is_link:
        staged.symlink_to(text)
    else:
        with staged.open("xb") as file:
            file.write(os.fsencode(text))
            file.flush()
            os.fsync(file.fileno())
    staged.replace(pointer)


def _points_at(link: Path, name: str) -> bool:
    """Whether a link points at `name`. A broken absolute link counts, since the trainer's mounts may differ."""
    target = link.readlink()
    if target.is_absolute() and not os.path.exists(link):
        return target.name == name
    return target.name == name and os.path.realpath(link) == os.path.realpath(link.with_name(name))
