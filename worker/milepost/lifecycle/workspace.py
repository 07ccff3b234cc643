"""Milepost's own directory beside a directory of checkpoints: out of the framework's sight, and a rename away."""

import errno
import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from milepost.archive.manifest import new_token
from milepost.archive.tree import Tree
from milepost.layouts.base import names_in
from milepost.planner.inventory import Raw
from milepost.stores.files import make_directories, opened, sync_directory

_INSIDE = ".milepost"


class Workspace:
    """It is `.<name>.milepost` next to the directory, or `.milepost` inside it where the first cannot work.

    Methods raise OSError.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._beside, self._inside = directory.parent / f".{directory.name}{_INSIDE}", directory / _INSIDE

    @property
    def path(self) -> Path:
        if self._inside.is_dir() or _is_mount_point(self.directory):
            return self._inside
        return self._beside if self._beside.is_dir() or os.access(self.directory.parent, os.W_OK) else self._inside

    def subdirectory(self, *names: str) -> Path:
        path = self.path.joinpath(*names)
        make_directories(path)
        return path

    def known_stores(self) -> set[str]:
        return names_in(self._beside / "known") | names_in(self._inside / "known")

    def remember(self, policy: str, tier_keys: set[str]) -> None:
        """Record that this policy archives the directory, into stores that exist."""
        for key in tier_keys - self.known_stores():
            (self.subdirectory("known") / key).touch()
        if tier_keys and self._tiers_of(policy) != tier_keys:
            (self.subdirectory("policies") / policy).write_text("\n".join(sorted(tier_keys)))

    def other_policies(self, policy: str, tier_keys: set[str]) -> list[Path]:
        """The records of policies with other names and other tiers. One with the same tiers has been renamed."""
        others = sorted(names_in(self.path / "policies") - {policy})
        return [self.path / "policies" / name for name in others if self._tiers_of(name).isdisjoint(tier_keys)]

    def _tiers_of(self, policy: str) -> set[str]:
        with suppress(OSError):
            return set((self.path / "policies" / policy).read_text().split())
        return set()

    def vouch_for(self, tree: Tree) -> None:
        """Record that these very files have their archive's bytes, so that nobody reads them all to find out."""
        for name in names_in(self.path / "restored") - names_in(self.directory):
            (self.path / "restored" / name).unlink()
        (self.subdirectory("restored") / tree.root.name).write_text(tree.witness)

    def is_as_archived(self, raw: Raw) -> bool:
        """False means only that its bytes must be compared."""
        if raw.tree.witness == raw.checkpoint.witness:
            return True
        record = self.path / "restored" / raw.tree.root.name
        return record.is_file() and record.read_text() == raw.tree.witness

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One process at a time moves checkpoints into or out of the directory. The lock dies with its holder."""
        while True:
            path = self.subdirectory() / "lock"
            with suppress(_Stale), opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                if not path.exists() or not os.path.samestat(os.fstat(descriptor), path.stat()):
                    raise _Stale
                try:
                    yield
                finally:
                    self._tidy(path)
                return

    def _tidy(self, lock: Path) -> None:
        """A plain restore leaves nothing of Milepost's behind."""
        for name in names_in(lock.parent):
            with suppress(OSError):
                (lock.parent / name).rmdir()
        if names_in(lock.parent) == {lock.name}:
            with suppress(OSError):
                lock.unlink()
                lock.parent.rmdir()

    def move_aside(self, path: Path) -> Path:
        """Out of the framework's way, and never deleted by Milepost."""
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        target = self.subdirectory("aside", f"{stamp}-{new_token()[:6]}") / path.name
        move(path, target)
        return target


class _Stale(Exception):
    """The lock file was removed by its last holder while we waited."""


def move(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
    mode = source.lstat().st_mode
    # A directory can only be moved to another parent by someone who may write to it.
    if is_read_only := stat.S_ISDIR(mode) and not os.access(source, os.W_OK):
        source.chmod(mode | stat.S_IWUSR)
    source.rename(target)
    if is_read_only:
        target.chmod(mode)
    sync_directory(target.parent)
    sync_directory(source.parent)


def remove(path: Path) -> None:
    """`rm -rf`, read-only directories included. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for directory, _, _ in os.walk(path):
        with suppress(OSError):
            os.chmod(directory, 0o700)
    shutil.rmtree(path)


def _is_mount_point(directory: Path) -> bool:
    """Also true of a bind mount, such as a subPath, which `os.path.ismount` misses."""
    try:
        # Linux compares the two mounts before it looks for the file.
        os.rename(directory.parent / f".{new_token()}", directory / f".{new_token()}")
    except OSError as error:
        return error.errno == errno.EXDEV or directory == directory.parent
    return False
