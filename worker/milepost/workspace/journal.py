"""The journal: records in the workspace of a source's starts, rollbacks, identity and stores."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from milepost.errors import Corrupt, SourceChanged, os_errors
from milepost.format.checkpoint import Checkpoint, Fork, Parent, Rollback, Time
from milepost.format.file_tree import Tree
from milepost.format.identities import SourceRecord, UsedStore
from milepost.format.records import R, Record, read_record
from milepost.planner.inventory import Raw
from milepost.stores.files import if_there, is_there, names_in
from milepost.workspace.directory import Workspace

KEPT_STARTS = 10


class ChosenCheckpoint(Record):
    """The checkpoint that a start resumes from."""

    id: str
    name: str
    step: int | None
    path: str | None = None
    """Its path in the source, if that differs from its name."""
    lacks: str | None = None
    exact: bool = True
    rollbacks: int = 0
    """How many rollbacks the run has had, including any that this start makes."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, forks: Iterable[Fork] = ()) -> Self:
        path = None if checkpoint.paths[0] == checkpoint.name else checkpoint.paths[0]
        facts = checkpoint.model_dump(include={"id", "name", "step", "lacks"})
        return cls(**facts, path=path, exact=checkpoint.exact, rollbacks=sum(bool(fork.rollback) for fork in forks))

    def under(self, directory: Path) -> Path:
        return directory / (self.path or self.name)


class Start(Record):
    """The record of one start of a job: the decision that all its ranks follow, and what was done for it."""

    id: str
    at: Time
    member: str | None
    pod: str | None
    joined: bool
    """Whether earlier pods of the job were still running, so that nothing could be moved aside."""
    checkpoint: ChosenCheckpoint | None
    tier: str | None
    seconds: float
    rollback: str | None
    moved_aside: list[str]
    warnings: list[str]
    passed_over: str | None = None
    """The id of a newer save that was skipped because training cannot resume from it."""
    steps_lost: int | None = None
    """How many steps the trainer had made since the checkpoint, if it reported them."""
    parent: Parent | None = None
    """Set if this start has taken the checkpoint from another run."""


class Journal:
    """Reads and writes the records in a workspace. Methods that write raise OSError."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def known_stores(self) -> set[str]:
        """The keys of the tiers that are known to have had a store."""
        return self._workspace.names("known")

    def remember(self, policy: str, tier_keys: set[str]) -> None:
        """Records that this policy archives the source, and that these tiers have stores."""
        for key in tier_keys - self.known_stores():
            (self._workspace.subdirectory("known") / key).touch()
        if tier_keys and self._tiers_of(policy) != tier_keys:
            (self._workspace.subdirectory("policies") / policy).write_text("\n".join(sorted(tier_keys)))

    def other_policies(self, policy: str, tier_keys: set[str]) -> list[Path]:
        """The records of other policies that archive this source. A policy with our tiers is ours, renamed."""
        directory = self._workspace.path / "policies"
        others = sorted(names_in(directory) - {policy})
        return [directory / name for name in others if self._tiers_of(name).isdisjoint(tier_keys)]

    def _tiers_of(self, policy: str) -> set[str]:
        with suppress(OSError):
            return set((self._workspace.path / "policies" / policy).read_text().split())
        return set()

    def source_records(self) -> list[SourceRecord]:
        return _read_all(SourceRecord, self._files("sources"))

    def inode(self) -> int | None:
        """The inode of the directory of source records, which tells the workspace from a copy of it."""
        with suppress(OSError):
            return os.stat(self._workspace.path / "sources").st_ino
        return None

    def record_source(self, source_record: SourceRecord) -> SourceRecord:
        source_record = source_record.replace(inode=self._workspace.subdirectory("sources").stat().st_ino)
        self._workspace.write_unlocked("sources", f"{source_record.token}.json", source_record.sealed())
        return source_record

    def used_stores(self) -> list[UsedStore]:
        return _read_all(UsedStore, self._files("stores"))

    def record_stores(self, stores: Iterable[UsedStore]) -> None:
        held = {store.token for store in self.used_stores()}
        for token, store in {store.token: store for store in stores if store.token not in held}.items():
            self._workspace.write_unlocked("stores", f"{token}.json", store.sealed())

    def record_verified(self, tree: Tree) -> None:
        """Records that these very files equal their archive, so that nobody has to compare them again."""
        for name in names_in(self._workspace.path / "restored") - names_in(self._workspace.directory):
            (self._workspace.path / "restored" / name).unlink()
        (self._workspace.subdirectory("restored") / tree.locations[0].name).write_text(tree.inode_digest)

    def is_as_archived(self, raw: Raw) -> bool:
        """Whether a raw checkpoint is known to equal its archive. If not, its bytes must be compared."""
        if raw.tree.inode_digest == raw.checkpoint.inode_digest:
            return True
        record = self._workspace.path / "restored" / raw.tree.locations[0].name
        return record.is_file() and record.read_text() == raw.tree.inode_digest

    def rollbacks(self) -> list[Rollback]:
        """The rollbacks made in this source. A tier that was unreachable or suspended may lack them."""
        directory = self._workspace.path / "rollbacks"
        with os_errors(f"read the rollbacks in {self._workspace.path}"):
            paths = directory.iterdir() if is_there(directory) else ()
            return [read_record(Rollback, path.read_bytes(), str(path)) for path in paths]

    def record_rollback(self, rollback: Rollback) -> None:
        self._workspace.write("rollbacks", f"{rollback.token}.json", rollback.sealed())

    def forked_from(self) -> Checkpoint | None:
        """The other run's checkpoint that this run was started from. Its `parent` says where it came from."""
        return next(iter(_read_all(Checkpoint, self._files("parent"))), None)

    def record_fork(self, checkpoint: Checkpoint | None) -> None:
        """None says that the run starts from zero."""
        if checkpoint:
            self._workspace.write("parent", "checkpoint.json", checkpoint.sealed())
        else:
            (self._workspace.path / "parent" / "checkpoint.json").unlink(missing_ok=True)

    def starts(self, count: int = KEPT_STARTS) -> list[Start]:
        """The last `count` starts, oldest first."""
        return _read_all(Start, self._start_files()[-count:])

    def record_start(self, start: Start) -> None:
        earlier = self._start_files()
        self._workspace.write("starts", f"{int(earlier[-1].stem) + 1 if earlier else 1:09}.json", start.sealed())
        for path in earlier[: 1 - KEPT_STARTS]:
            path.unlink()

    def version(self) -> object:
        """A value that changes with every start and every rollback."""
        return self._start_files()[-1:], names_in(self._workspace.path / "rollbacks")

    def check_not_resumed_since(self, version: object) -> None:
        """Fails if training has restarted since `version`: it may now need what an older plan would delete."""
        if self.version() != version:
            raise SourceChanged("training has been resumed since that was planned")

    def _start_files(self) -> list[Path]:
        return [path for path in self._files("starts") if path.stem.isdecimal()]

    def _files(self, subdirectory: str) -> list[Path]:
        directory = self._workspace.path / subdirectory
        return [directory / name for name in sorted(names_in(directory)) if name.endswith(".json")]


def _read_all(model: type[R], paths: list[Path]) -> list[R]:
    """Reads these records, and skips damaged ones. The tiers also have the records of sources and of stores."""
    found = []
    for path in paths:
        with if_there(f"read {path}"), suppress(Corrupt):
            found.append(read_record(model, path.read_bytes(), str(path)))
    return found
