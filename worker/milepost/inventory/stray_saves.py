"""Finds where a trainer really saves when that is not the policy's source, as after a typo in `source.path`.

A volume may be shared with other jobs, so what is found is a guess. It is reported, and never archived or deleted.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from milepost.errors import MilepostError
from milepost.format.keys import MARKER
from milepost.layouts import roles
from milepost.layouts.listing import Listing, SourceEntry
from milepost.layouts.names import has_step_word, number_in
from milepost.stores.files import names_in
from milepost.workspace.directory import Workspace
from milepost.workspace.heartbeats import SILENT_SECONDS

# The limits of one search, since a volume can hold data sets of millions of files.
_MAX_DIRECTORIES, _MAX_ENTRIES, _MAX_ENTRIES_OF_ONE = 2_000, 50_000, 1_000
MIN_PAUSE_SECONDS, PAUSE_PER_SEARCH_SECOND = 3, 200
_NEVER = float("-inf")


class _Saves(NamedTuple):
    """The entries of one directory that are named as checkpoints are."""

    directory: Path
    first_at: float
    last_at: float
    last_name: str


@dataclass
class _Trainers:
    """When trainers that were started through Milepost have been seen running in one directory."""

    followed_since: float
    starts: set[str]
    are_present: bool = False
    gone_at: float = _NEVER
    """The last time at which one may have been running. None of them can have saved after it."""


class StraySaves:
    """Searches one volume for checkpoints outside the source. It limits how often and how far it searches."""

    def __init__(self, volume: Path, source: Path, policy: str) -> None:
        """`source` is the directory that `spec.source.path` names."""
        self.volume, self._source, self._policy = volume, source, policy
        self._trainers: dict[Path, _Trainers] = {}
        self._found: list[_Saves] = []
        self._next_search = _NEVER

    def follow(self, directory: Path, now: float) -> None:
        """Notes whether trainers are running in a directory, so that saves made there are attributed to them."""
        workspace = Workspace(directory)
        starts, members = workspace.names("starts"), workspace.path / "members"
        seen = self._trainers.setdefault(directory, _Trainers(now, starts))
        are_present = any(now - _changed_at(members / name) < SILENT_SECONDS for name in names_in(members))
        if are_present or seen.are_present or starts != seen.starts:
            seen.gone_at = now
        seen.starts, seen.are_present = starts, are_present

    def search_soon(self) -> None:
        """Makes the next query search the volume, however recent the last search was."""
        self._next_search = _NEVER

    def since_start(self, source: Path, started_at: float, now: float, has_history: bool) -> Path | None:
        """The directory that a trainer seems to save to, given that `source` has had no save since it started.

        A run with a history has saved in the right place before, so it needs more evidence: its trainer was running at
        the time of the save, and the directory is either new or has been used by trainers with Milepost.
        """
        own = self._trainers.get(source)
        for saves in self._search(now):
            if saves.last_at <= started_at or saves.directory.is_relative_to(source):
                continue
            with suppress(MilepostError):  # It may be another user's.
                if any(Workspace(home).names("policies") - {self._policy} for home in self._homes(saves)):
                    continue
                used = self._used_by_trainers(saves)
                if used and self._may_be_by_its_own_trainers(used, saves, now):
                    continue
                is_likely = own and saves.last_at <= own.gone_at and (used or saves.first_at > started_at)
                if (is_likely or not has_history) and _has_model(saves):
                    return saves.directory
        return None

    def inside(self, directory: Path, source: Path, now: float) -> Path | None:
        """A place under `directory` that has checkpoints, other than `source`."""
        for saves in self._search(now):
            if saves.directory.is_relative_to(directory) and not saves.directory.is_relative_to(source):
                with suppress(MilepostError):
                    if _has_model(saves):
                        return saves.directory
        return None

    def _homes(self, saves: _Saves) -> list[Path]:
        """The directories that could be a source with these saves in it, nearest first."""
        return [path for path in (saves.directory, *saves.directory.parents) if path.is_relative_to(self.volume)]

    def _used_by_trainers(self, saves: _Saves) -> Path | None:
        return next((home for home in self._homes(saves) if Workspace(home).names("starts")), None)

    def _may_be_by_its_own_trainers(self, directory: Path, saves: _Saves, now: float) -> bool:
        self.follow(directory, now)
        seen = self._trainers[directory]
        return seen.are_present or saves.last_at <= max(seen.followed_since, seen.gone_at)

    def _search(self, now: float) -> list[_Saves]:
        if (began := time.monotonic()) >= self._next_search:
            self._found = list(self._walk())
            # Follow their trainers from now on, to know who was running when the next save is made.
            for saves in self._found:
                with suppress(MilepostError):
                    if (used := self._used_by_trainers(saves)) and used not in self._trainers:
                        self.follow(used, now)
            pause = max(MIN_PAUSE_SECONDS, (time.monotonic() - began) * PAUSE_PER_SEARCH_SECOND)
            self._next_search = time.monotonic() + pause
        return self._found

    def _walk(self) -> Iterator[_Saves]:
        """Searches breadth first from the source, up and down. It enters no link, checkpoint or store."""
        pending, visited, budget = deque([self._source]), set[Path](), _MAX_ENTRIES
        sources = {path for source in self._trainers for path in (source, *source.parents)}
        while pending and budget > 0 and len(visited) < _MAX_DIRECTORIES:
            if (directory := pending.popleft()) in visited or not directory.is_relative_to(self.volume):
                continue
            visited.add(directory)
            pending.append(directory.parent)
            entries, saves = _entries(directory), []
            budget -= len(entries)
            for name, is_directory in () if MARKER in entries else sorted(entries.items()):
                if directory / name not in sources and _is_named_as_a_save(directory / name, is_directory):
                    saves.append((_changed_at(directory / name), name))
                elif is_directory and not roles.is_ignored(name, is_directory):
                    pending.append(directory / name)
            if saves:
                yield _Saves(directory, min(saves)[0], *max(saves))


class StraySavesOnNode:
    """The same search for the sidecar of a pod with a node-local volume. Create it before the trainer starts."""

    def __init__(self, source: Path, path: str) -> None:
        """`path` leads from the volume's root to `source`."""
        self._source, self._started_at = source, time.time()
        self._strays = StraySaves(Path(os.path.normpath(source.joinpath(*[".."] * len(Path(path).parts)))), source, "")

    def describe(self, has_trainer_ended: bool) -> str | None:
        if has_trainer_ended:
            self._strays.search_soon()
        found = self._strays.since_start(self._source, self._started_at, time.time(), has_history=False)
        return describe_stray_saves("the trainer", self._source, found, self._strays.volume, False) if found else None


def describe_stray_saves(trainer: str, source: Path, found: Path, volume: Path, has_runs: bool) -> str:
    here, there = ("the volume's root" if path == volume else path.relative_to(volume) for path in (source, found))
    fix = "spec.source.path" + ", spec.source.runs or the annotation milepost.dev/run" * has_runs
    return (
        f"{trainer} has saved nothing to {here} since it started, but checkpoints have been saved to {there}; "
        f"if those are its own, correct {fix}"
    )


def _entries(directory: Path) -> dict[str, bool]:
    """A directory's names, each with whether it is a directory. Links and hidden entries are left out."""
    with suppress(OSError), os.scandir(directory) as entries:
        plain = (e for e in islice(entries, _MAX_ENTRIES_OF_ONE) if not (e.is_symlink() or e.name.startswith(".")))
        return {entry.name: entry.is_dir() for entry in plain}
    return {}


def _is_named_as_a_save(path: Path, is_directory: bool) -> bool:
    """True for names like `checkpoint-500/`, `model_500.pt` and `last.ckpt`, but not for `00017.pt`."""
    if not (is_directory or roles.may_hold_tensors(path.name)):
        return False
    number = number_in(path.name)
    if is_directory:
        if number is None or number.has_step_word:
            return number is not None
        # In `ft-0003/checkpoint-500`, the first number names a run.
        return (number.is_padded or path.name.isdecimal()) and not any(map(has_step_word, _entries(path)))
    stem = roles.stem_of(path.name)
    is_state = roles.CHECKPOINT.search(stem) or roles.LAST.search(stem) or roles.is_optimizer_state(stem)
    return bool(is_state or (number and (number.has_step_word or roles.MODEL.search(stem))))


def _has_model(saves: _Saves) -> bool:
    listing, is_directory = Listing(saves.directory, (), lambda _: False), (saves.directory / saves.last_name).is_dir()
    return SourceEntry(listing, saves.last_name, "directory" if is_directory else "file").usage.has_model


def _changed_at(path: Path) -> float:
    with suppress(OSError):
        return path.lstat().st_mtime
    return _NEVER
