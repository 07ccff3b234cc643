"""Turns an archive back into files."""

import errno
import os
import stat
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from milepost.archive.read.reader import Archive, Pack, pack_matches
from milepost.archive.read.target import TargetCursor, TargetFile, is_local, set_attributes
from milepost.codec.base import Backend
from milepost.format.file_tree import Entry
from milepost.lanes import Advance, run_lanes
from milepost.stores.files import is_there, sync_directory


def extract(archive: Archive, root: Path, backend: Backend, advance: Advance) -> None:
    """Write the checkpoint as `root`, durably. If an interrupted call left it, what is already right is kept.

    The caller gives a directory its mode once it has moved it: a read-only one could not be renamed.
    """
    continuing = is_there(root)
    if continuing:
        check_staged(root, archive.entries)
    directories = [entry for entry in archive.entries if entry.kind == "directory"]
    for entry in directories:
        (root / entry.path).mkdir(exist_ok=True)
        if continuing:
            (root / entry.path).chmod(0o700)
    local = is_local(root.parent)
    targets = {entry.path: TargetFile(root, entry, local) for entry in archive.entries if entry.kind == "file"}
    for target in targets.values() if continuing else ():
        target.reopen()
    queue = _FileQueue(archive.packs())

    def restore_pack(lane: int, pack: Pack) -> None:
        if continuing and pack_matches(pack, root):
            advance(pack.original_bytes)
        else:
            with closing(TargetCursor(targets)) as cursor:
                archive.decode(backend, lane, pack, cursor.write, advance)
        queue.finished(pack)

    try:
        run_lanes(backend.lane_count, queue, restore_pack)
    finally:
        for target in targets.values():
            target.unmap()
    unfinished = [target for target in targets.values() if not target.is_finished]
    run_lanes(min(backend.lane_count, len(unfinished)), unfinished, lambda _, target: target.finish())
    finish_tree(root, archive.entries)


def check_staged(root: Path, entries: Iterable[Entry], allow_hard_links: bool = False) -> None:
    """What is already there must not lead a write, or a change of mode, out of `root`. Parents must come first."""
    for entry in entries:
        try:
            status = os.lstat(entry.under(root))
        except FileNotFoundError:
            continue
        is_own_file = stat.S_ISREG(status.st_mode) and (allow_hard_links or status.st_nlink == 1)
        if not {"file": is_own_file, "directory": stat.S_ISDIR(status.st_mode), "link": True}[entry.kind]:
            raise OSError(errno.EEXIST, f"{entry.under(root)} is a link, or not the {entry.kind} that was staged")


def finish_tree(root: Path, entries: Sequence[Entry]) -> None:
    """Once the files are written: links come last, so that no write can pass through one."""
    for entry in entries:
        if entry.kind == "link":
            link = root / entry.path
            link.unlink(missing_ok=True)
            link.symlink_to(str(entry.target))
            os.utime(link, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
    for entry in reversed(entries):
        if entry.kind == "directory":
            sync_directory(root / entry.path)
            if entry.path:
                set_attributes(root / entry.path, entry)


class _FileQueue:
    """Hands out each file's packs in order, and spreads the lanes over as many files as it can."""

    _CANDIDATES = 64

    def __init__(self, packs: Iterable[Pack]) -> None:
        by_file: dict[str, deque[Pack]] = defaultdict(deque)
        for pack in packs:
            by_file[pack.first_file].append(pack)
        self._waiting = sorted(by_file.values(), key=len)
        self._busy = Counter[str]()
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Pack]:
        started: dict[str, deque[Pack]] = {}
        while self._waiting or started:
            while self._waiting and len(started) < self._CANDIDATES:
                packs = self._waiting.pop()
                started[packs[0].first_file] = packs
            with self._lock:
                path = min(started, key=lambda path: (self._busy[path], -len(started[path])))
                self._busy[path] += 1
            pack = started[path].popleft()
            if not started[path]:
                del started[path]
            yield pack

    def finished(self, pack: Pack) -> None:
        with self._lock:
            self._busy[pack.first_file] -= 1
