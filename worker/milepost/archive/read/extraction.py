"""Restores ranges of an archive's files, for a process that is to write only some of a checkpoint."""

import errno
import os
import stat
import threading
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from milepost.archive.open_files import OpenFiles
from milepost.archive.read.holes import write_with_holes
from milepost.archive.read.reader import Archive, Pack, pack_matches
from milepost.archive.read.target import TargetCursor, TargetFile, is_local, set_attributes
from milepost.archive.shares import Share
from milepost.codec.base import Backend
from milepost.format.file_tree import Entry
from milepost.format.index import origins
from milepost.lanes import Advance, run_lanes
from milepost.stores.files import Pieces, drop_from_page_cache, is_there, opened, sync_directory

Ranges = Mapping[str, Sequence[tuple[int, int]]]
"""The (start, end) of each file, sorted and disjoint."""
# NFS writes whole pages back, so two nodes must never write into the same one.
_LARGEST_PAGE = 64 << 10
_WRITE = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_FINISHERS = 16


def ranges_of(share: Share, entries: Sequence[Entry]) -> Ranges:
    """They depend on the files alone, so each share may come from a different copy."""
    total, position, ranges = sum(entry.size for entry in entries), 0, {}
    for entry in entries:
        cuts = (total * number // share.of - position for number in (share.number, share.number + 1))
        start, end = (entry.size if cut >= entry.size else max(0, cut - cut % _LARGEST_PAGE) for cut in cuts)
        if start < end:
            ranges[entry.path] = [(start, end)]
        position += entry.size
    return ranges


def extract_ranges(
    archive: Archive, root: Path, ranges: Ranges, backend: Backend, advance: Advance, continuing: bool
) -> None:
    """Durably, into files of their full sizes. When `continuing`, what is already right is kept."""
    check_staged(root, (entry for entry in archive.entries if entry.kind == "directory" or entry.path in ranges))
    for entry in archive.entries:
        if entry.kind == "directory":
            (root / entry.path).mkdir(exist_ok=True)
        elif entry.path in ranges:
            with suppress(FileNotFoundError):
                os.chmod(entry.under(root), 0o600)
            with opened(entry.under(root), _WRITE, 0o600) as descriptor:
                os.ftruncate(descriptor, entry.size)
                if continuing:  # After a write error, the cache can hold bytes that the disk does not.
                    drop_from_page_cache(descriptor)

    def restore_pack(lane: int, pack: Pack) -> None:
        with closing(OpenFiles[str](lambda path: os.open(root / path, _WRITE, 0o600))) as files:

            def write(path: str, offset: int, pieces: Pieces) -> None:
                for piece in pieces:
                    for start, end in _within(ranges.get(path, ()), offset, offset + len(piece)):
                        write_with_holes(files[path], piece[start - offset : end - offset], start)
                    offset += len(piece)

            if continuing and pack_matches(replace(pack, table=pack.table[_wanted(pack, ranges)]), root):
                advance(pack.original_bytes)
            else:
                archive.decode(backend, lane, pack, write, advance)

    def flush(_: int, path: str) -> None:
        with opened(root / path, _WRITE) as descriptor:
            os.fsync(descriptor)

    run_lanes(backend.lane_count, _narrowed(archive.packs(), ranges), restore_pack)
    run_lanes(min(_FINISHERS, len(ranges)), ranges, flush)


def finish_ranges(root: Path, entries: Sequence[Entry]) -> None:
    """Once all that is wanted has been written: the empty files, the links, and every mode and time."""

    def finish(_: int, entry: Entry) -> None:
        file = TargetFile(root, entry, is_local=False)
        file.reopen()
        file.finish()

    check_staged(root, entries, allow_hard_links=True)  # A node links in the files that it still has.
    files = [entry for entry in entries if entry.kind == "file"]
    run_lanes(min(_FINISHERS, len(files)), files, finish)
    finish_tree(root, entries)


def differing(archive: Archive, root: Path, files: Iterable[Entry], threads: int) -> set[str]:
    """Of files with the archive's sizes, those that have other bytes. Reads nothing from the store."""
    found: set[str] = set()

    def compare(_: int, pack: Pack) -> None:
        if pack.first_file not in found and not pack_matches(pack, root):
            found.add(pack.first_file)

    run_lanes(threads, _by_file(archive.packs(), {file.path for file in files}), compare)
    return found


def _within(ranges: Sequence[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    number = bisect_right(ranges, start, key=lambda found: found[1])
    while number < len(ranges) and ranges[number][0] < end:
        yield max(ranges[number][0], start), min(ranges[number][1], end)
        number += 1


def _wanted(pack: Pack, ranges: Ranges) -> NDArray[np.bool_]:
    """Which of its blocks reach into the ranges."""
    of_files = ((ranges.get(pack.index.entries[b.entry].path, ()), b) for b in pack.blocks())
    return np.array([any(_within(of_file, b.offset, b.offset + b.length)) for of_file, b in of_files])


def _narrowed(packs: Iterable[Pack], ranges: Ranges) -> Iterator[Pack]:
    """Each run of a pack's blocks that reach into the ranges, with those that they follow from."""
    for pack in packs:
        needed, sizes = _wanted(pack, ranges), pack.table["stored_length"].astype(np.int64)
        for rows in origins(pack.table):
            needed[rows[needed]] = True
        positions, skipped = sizes.cumsum() - sizes, (sizes * ~needed).cumsum()
        for _, run in groupby(np.flatnonzero(needed), skipped.__getitem__):
            chosen = list(run)
            yield replace(pack, table=pack.table[chosen], start=int(positions[chosen[0]]))


def _by_file(packs: Iterable[Pack], paths: set[str]) -> Iterator[Pack]:
    """Each pack's blocks of each of these files. They can be compared with the file, but not decoded."""
    for pack in packs:
        for entry in sorted(set(pack.table["entry"].tolist())):
            if pack.index.entries[entry].path in paths:
                yield replace(pack, table=pack.table[pack.table["entry"] == entry])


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
