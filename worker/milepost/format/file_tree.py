"""Lists a checkpoint's files, and computes the digests that show later whether the files have changed."""

import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from milepost.errors import SourceChanged, Unsupported, describe_os_error
from milepost.stores.files import READ_PLAIN_FILE, opened
from milepost.tensorfiles import parse_files
from milepost.tensorfiles.base import Extent, Parsed

# An NFS client leaves these in place of deleted files that are still open.
_NFS_LEFTOVER = re.compile(r"\.nfs[0-9a-f]{8,}")
# Nanoseconds in the steps to which file systems round times: SMB, some NFS servers, some FUSE mounts, Lustre.
_COARSE_CLOCKS = (100, 10**3, 10**6, 10**9)
_SAMPLED_WHOLE_BYTES = 4 << 20
_SAMPLED_TENSORS = 1024
EARLIEST_TIME = -2e10
"""The earliest save time that is recorded. A file's mtime can be earlier still, but could not be shown as a date."""


class Entry(NamedTuple):
    """A file, directory or link. `path` is relative to the checkpoint, whose own path is empty."""

    path: str
    kind: Literal["file", "directory", "link"]
    mode: int
    mtime_ns: int
    size: int = 0
    target: str | None = None

    def under(self, root: Path) -> str:
        """The full path. It avoids pathlib, which is noticeably slow for a checkpoint of thousands of files."""
        return f"{root}/{self.path}" if self.path else str(root)


class Inode(NamedTuple):
    """The facts about a file that neither a copy nor a restore preserves."""

    number: int
    ctime_ns: int


@dataclass(frozen=True)
class Tree:
    """A checkpoint's entries and their inodes at one moment. Each directory comes before what it holds."""

    root: Path
    entries: list[Entry]
    inodes: list[Inode]
    members: Sequence[str] = field(default=(), kw_only=True)
    """The paths of a checkpoint that consists of several entries. `root` is then the directory that holds them."""
    special: Sequence[str] = field(default=(), kw_only=True)
    """The pipes, sockets and devices in it, which hold no data and are left out."""
    is_partial: bool = field(default=False, kw_only=True)
    """Whether these are only one node's files, so that a file may refer to others that are not here."""

    @property
    def locations(self) -> list[Path]:
        """What to move or remove in order to move or remove the checkpoint."""
        return [self.root / member for member in self.members] or [self.root]

    @cached_property
    def files(self) -> dict[str, Entry]:
        return {entry.path: entry for entry in self.entries if entry.kind == "file"}

    @cached_property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())

    @cached_property
    def parsed(self) -> dict[str, Parsed]:
        with reading(self.root):
            return parse_files(self.root, {path: entry.size for path, entry in self.files.items()}, not self.is_partial)

    @cached_property
    def changed_at(self) -> float:
        """When it was last written. A ctime cannot be set, so it caps an mtime that lies in the future."""
        times = (min(e.mtime_ns, i.ctime_ns) for e, i in zip(self.entries, self.inodes, strict=True))
        return max(max(times) / 1e9, EARLIEST_TIME)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the names, sizes and mtimes, all of which a restore preserves."""
        return self._fingerprint(1)

    @cached_property
    def fingerprints(self) -> list[str]:
        """The fingerprint, and what it becomes on a file system with a coarser clock."""
        return list(dict.fromkeys([self.fingerprint, *map(self._fingerprint, _COARSE_CLOCKS)]))

    @cached_property
    def inode_digest(self) -> str:
        """A digest of the fingerprint, inodes and ctimes. It changes if a file is replaced or written to at all."""
        files = (inode for entry, inode in zip(self.entries, self.inodes, strict=True) if entry.kind == "file")
        return digest_of([self.fingerprint, *(f"{inode.number} {inode.ctime_ns}" for inode in files)])

    @cached_property
    def sample(self) -> str:
        """A digest of a few bytes from all over the files. It tells a copied save from a step that was saved again."""
        return self.sample_of(self.files)

    def sample_of_tensors(self, tensors: Sequence[tuple[str, Extent]]) -> str:
        """Samples tensors, whatever their offsets in their files. Small sets of tensors are read whole."""
        if sum(e.length for _, e in tensors) <= _SAMPLED_WHOLE_BYTES:
            return self._digest((path, e.offset, e.length) for path, e in tensors)
        largest = sorted(tensors, key=lambda tensor: -tensor[1].length)[:16]
        chosen = [*largest, *tensors[:: -(1 + len(tensors) // _SAMPLED_TENSORS)]]
        # torch.save writes a tensor's CRC-32 right after it, and that shows a change anywhere in it.
        spots = [(path, e.offset + e.length, 8) for path, e in chosen]
        places = [(path, e, eighth) for path, e in largest for eighth in range(8)] + [(*one, 4) for one in chosen]
        spots += [(path, e.offset + e.length * n // 8, min(256, e.length // 8 + 1)) for path, e, n in places]
        return self._digest(spots)

    def sample_of(self, paths: Collection[str]) -> str:
        largest = sorted((self.files[path] for path in paths), key=lambda entry: -entry.size)[:16]
        spots = [(entry.path, max(0, entry.size * eighth // 8 - 256)) for entry in largest for eighth in range(1, 9)]
        # Tensors of every size are sampled too: if most of a model is frozen, only a few small ones change.
        tensors = [(path, e.offset + e.length // 2) for path in paths for e in self.parsed[path].extents]
        spots += tensors[:: -(1 + len(tensors) // _SAMPLED_TENSORS)]
        return self._digest((path, offset, 256) for path, offset in spots)

    def _digest(self, spots: Iterable[tuple[str, int, int]]) -> str:
        """Hashes the bytes at each (path, offset, length)."""
        digest = hashlib.sha256()
        with reading(self.root):
            for path, in_file in groupby(sorted(spots), lambda spot: spot[0]):
                with self.open(path) as descriptor:
                    for _, offset, length in in_file:
                        digest.update(os.pread(descriptor, length, offset))
        return digest.hexdigest()[:16]

    @property
    def file_times(self) -> set[float]:
        return {entry.mtime_ns / 1e9 for entry in self.files.values()}

    def open(self, path: str) -> AbstractContextManager[int]:
        return opened(self.files[path].under(self.root), READ_PLAIN_FILE)

    def check_unchanged(self) -> None:
        if scan(self.root, self.members).inode_digest != self.inode_digest:
            raise changed(self.locations[0])

    def _fingerprint(self, clock_ns: int) -> str:
        def line(entry: Entry) -> str:
            mtime = entry.mtime_ns - entry.mtime_ns % clock_ns if entry.kind == "file" else 0
            return f"{entry.path}\0{entry.kind}\0{entry.size}\0{mtime}\0{entry.target or ''}"

        return digest_of(map(line, self.entries))


def scan(root: Path, members: Sequence[str] = ()) -> Tree:
    """Lists all of `root`, or only the paths `members` below it."""
    found: list[tuple[Entry, Inode]] = []
    pending, special = list(members) or [""], []
    with reading(root):
        while pending:
            path = pending.pop()
            full = f"{root}/{path}" if path else str(root)
            status = os.lstat(full)
            mode, mtime = stat.S_IMODE(status.st_mode), status.st_mtime_ns
            if stat.S_ISREG(status.st_mode):
                entry = Entry(path, "file", mode, mtime, status.st_size)
            elif stat.S_ISLNK(status.st_mode):
                entry = Entry(path, "link", mode, mtime, target=os.readlink(full))
            elif stat.S_ISDIR(status.st_mode):
                entry = Entry(path, "directory", mode, mtime)
                names = sorted((n for n in os.listdir(full) if not _NFS_LEFTOVER.fullmatch(n)), reverse=True)
                pending += [f"{path}/{name}" if path else name for name in names]
            elif path:
                special.append(path)
                continue
            else:
                raise not_a_file(root)
            found.append((entry, Inode(status.st_ino, status.st_ctime_ns)))
    if members:
        found = sorted([*found, *_parents(members, found)], key=lambda pair: pair[0].path.split("/"))
    return Tree(root, [entry for entry, _ in found], [inode for _, inode in found], members=members, special=special)


def scan_paths(directory: Path, paths: Sequence[str]) -> Tree:
    """Lists a checkpoint. The tree's root is the checkpoint if it is a single entry, and otherwise `directory`."""
    is_one_entry = len(paths) == 1 and "/" not in paths[0] and not (directory / paths[0]).is_symlink()
    return scan(directory / paths[0]) if is_one_entry else scan(directory, paths)


def _parents(members: Sequence[str], found: list[tuple[Entry, Inode]]) -> list[tuple[Entry, Inode]]:
    """Entries for the directories above the members. Their times are made up, since each save changes the real ones."""
    oldest = min((entry.mtime_ns for entry, _ in found), default=0)
    paths = {"/".join(member.split("/")[:depth]) for member in members for depth in range(member.count("/") + 1)}
    return [(Entry(path, "directory", 0o755, oldest), Inode(0, oldest)) for path in paths]


def not_a_file(path: Path) -> Unsupported:
    return Unsupported(f"{path} is a pipe, socket or device, which cannot be archived; move it away")


def changed(root: Path) -> SourceChanged:
    return SourceChanged(f"{root} was changed or removed while it was being read")


@contextmanager
def reading(root: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise changed(root) from error
    except OSError as error:
        raise describe_os_error(f"read {error.filename or root}", error) from error


def digest_of(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:32]
