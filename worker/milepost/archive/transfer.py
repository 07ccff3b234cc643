"""Writes, copies and verifies archives, as the only worker or as one of many that each do a share."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property

from milepost.archive.copier import copy_share, packs_in
from milepost.archive.damage import opened, recheck_damaged_packs
from milepost.archive.deltas.copier import bring_share, copy_whole
from milepost.archive.read.reader import Archive
from milepost.archive.shares import WHOLE, Share, Task
from milepost.archive.statistics import stored
from milepost.archive.write.block_source import BlockSource
from milepost.archive.write.file_writer import DeltasFor, write_part
from milepost.codec import default_threads, open_backend
from milepost.codec.base import Backend
from milepost.errors import Unavailable, Unsupported
from milepost.format.checkpoint import Checkpoint
from milepost.format.manifest import DELTAS, Manifest, PackRun, Part
from milepost.lanes import Advance
from milepost.policy.models import Algorithm, Device
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Copy
from milepost.repository.transaction import Transaction

Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Opens a progress bar, given its label and the total bytes."""


def no_progress(label: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


class Transfer:
    """One process's means of moving checkpoint data: its CPU or GPU back end, and its progress bars.

    The methods that write return the archive's manifest. Given a `share`, they do only that part of the work, and
    return None unless it was the last part that was missing. `replacing` is a damaged copy to be replaced.
    """

    def __init__(
        self, device: Device = "auto", threads: int | None = None, gpus: int = 1, progress: Progress = no_progress
    ) -> None:
        self._device, self._gpus, self.progress = device, gpus, progress
        self.threads = threads or default_threads()
        self.damaged_copies: set[str] = set()
        """The `copy_id` of each copy that this process has found damaged."""

    @cached_property
    def backend(self) -> Backend:
        """The coder. It is opened on first use, since starting CUDA takes seconds and there may be nothing to do."""
        return open_backend(self._device, self.threads, self._gpus)

    def archive(
        self,
        catalog: Catalog,
        checkpoint: Checkpoint,
        source: BlockSource,
        algorithm: Algorithm,
        replacing: Manifest | None = None,
        share: Share = WHOLE,
        deltas: bool = False,
    ) -> Manifest | None:
        """Compresses a source into an archive. It fails if the source changes meanwhile."""
        verb, coding = ("strip", "compact", "archive")[checkpoint.form], self.backend.coding(algorithm)
        deltas = deltas and not checkpoint.is_a_small_file  # It would save less than its reference costs.

        def write(transaction: Transaction) -> list[Part]:
            with self.progress(f"{verb} {checkpoint.name}", source.tree.size // share.of) as advance:
                part = write_part(
                    transaction,
                    source,
                    self.backend,
                    coding,
                    advance,
                    share,
                    deltas=DeltasFor(checkpoint) if deltas else None,
                )
            source.check_unchanged()
            return [part]

        what = source.version, *[DELTAS] * deltas  # The first release must not commit shares with deltas.
        task = Task(catalog, checkpoint, share.of, verb, replacing and replacing.copy_id, *what)
        return task.run(share.number, self.backend, write, replacing)

    def copy(
        self,
        origin: Catalog,
        manifest: Manifest,
        target: Catalog,
        replacing: Manifest | None = None,
        share: Share = WHOLE,
    ) -> Manifest | None:
        """Copies an archive to another store without decoding it."""

        def write(transaction: Transaction) -> list[Part]:
            with self.reading("copy", origin, manifest) as (archive, advance):
                return copy_share(archive, transaction, share, advance)

        def bring(transaction: Transaction) -> list[PackRun]:
            with self.reading("copy", origin, manifest) as (archive, advance):
                return bring_share(archive, transaction, share, advance)

        def finish(transaction: Transaction, brought: list[PackRun]) -> list[Part]:
            with self.reading("copy", origin, manifest) as (archive, advance):
                return copy_whole(archive, transaction, brought, advance)

        task = Task(target, manifest.checkpoint, share.of, "copy", replacing and replacing.copy_id, manifest.copy_id)
        if manifest.has_deltas:
            return task.run_with_packs(share.number, bring, finish, replacing, like=manifest)
        return task.run(share.number, self.backend, write, replacing, like=manifest)

    def verify(self, catalog: Catalog, manifest: Manifest, share: Share = WHOLE) -> None:
        """Reads a copy back and decodes it. Raises Corrupt if it is damaged, and writes no receipt if it is good."""
        with self.reading("verify", catalog, manifest) as (archive, advance):
            recheck_damaged_packs(catalog, archive)
            archive.verify(self.backend, advance, packs_in(share, archive))

    def verify_and_measure(self, catalog: Catalog, manifest: Manifest) -> bool:
        """Verifies a copy, and gives it statistics if it has none and the store can be written. Returns whether."""
        with self.reading("verify", catalog, manifest) as (archive, advance):
            recheck_damaged_packs(catalog, archive)
            if not stored.lacks_statistics(archive):
                archive.verify(self.backend, advance)
                return False
            records = stored.verify_and_measure(archive, self.backend, advance)
            with suppress(Unavailable, Unsupported):
                stored.add_statistics(catalog, archive, *records)
                return True
        return False

    def verify_and_record(self, catalog: Catalog, copy: Copy, share: Share = WHOLE) -> Manifest | None:
        """Verifies a copy, and gives it a good receipt once every share has passed."""
        manifest = copy.manifest
        if share == WHOLE:
            self.verify(catalog, manifest)
            catalog.record_check(manifest, damage=None)
            return manifest

        def check(_: Transaction) -> list[Part]:
            self.verify(catalog, manifest, share)
            return []

        last_check = copy.damaged_at or copy.verified_at  # Shares that passed before the last receipt do not count.
        task = Task(catalog, copy.checkpoint, share.of, "verify", manifest.copy_id, last_check)
        task.deliver(share.number, self.backend, check)
        if len(task.delivered()) < share.of:
            return None
        catalog.record_check(manifest, damage=None)
        task.clear()
        return manifest

    @contextmanager
    def reading(self, verb: str, catalog: Catalog, manifest: Manifest) -> Iterator[tuple[Archive, Advance]]:
        """Opens a copy, with a progress bar labelled by `verb`."""
        checkpoint = manifest.checkpoint
        with (
            opened(catalog, manifest, self.damaged_copies.add) as archive,
            self.progress(f"{verb} {checkpoint.name}", checkpoint.original_bytes) as advance,
        ):
            yield archive, advance


class Stopwatch:
    """Measures the seconds that commands report."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def lap(self) -> float:
        start, self._start = self._start, time.perf_counter()
        return round(self._start - start, 3)
