"""Restores ranges of an archive's files, for a process that is to write only some of a checkpoint."""

import os
from bisect import bisect_right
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
from milepost.archive.read.target import TargetFile
from milepost.archive.read.whole import check_staged, finish_tree
from milepost.archive.shares import Share
from milepost.codec.base import Backend
from milepost.format.file_tree import Entry
from milepost.format.index import origins
from milepost.lanes import Advance, run_lanes
from milepost.stores.files import Pieces, forget, opened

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
                    forget(descriptor)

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
