"""The three things done to a single copy: write it, copy it and check it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property

from milepost.archive.copier import copy_archive
from milepost.archive.read.reader import Archive, DamagedCopy
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.file_writer import write_archive
from milepost.codec import default_threads, open_backend
from milepost.codec.base import Backend
from milepost.errors import Unavailable
from milepost.format.manifest import Checkpoint, Manifest
from milepost.lanes import Advance
from milepost.policy.models import Algorithm, Device
from milepost.repository.catalog import Catalog

Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Opens a progress bar, given its label and the total bytes."""


def no_progress(label: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


class Transfer:
    def __init__(
        self, device: Device = "auto", threads: int | None = None, gpus: int = 1, progress: Progress = no_progress
    ) -> None:
        self._device, self._gpus, self.progress = device, gpus, progress
        self.threads = threads or default_threads()
        self.damaged_copies: set[str] = set()
        """The `copy_id` of each that has failed a check, however often it was read."""

    @cached_property
    def backend(self) -> Backend:
        """Opened on first use: starting CUDA takes seconds, and often there is nothing to do."""
        return open_backend(self._device, self.threads, self._gpus)

    def archive(
        self,
        catalog: Catalog,
        checkpoint: Checkpoint,
        source: FileSource,
        algorithm: Algorithm,
        replacing: Manifest | None = None,
    ) -> Manifest:
        coding = self.backend.coding(algorithm)
        with self.progress(f"archive {checkpoint.name}", source.tree.size) as advance:
            return write_archive(catalog, checkpoint, source, self.backend, coding, advance, replacing)

    def copy(self, origin: Catalog, manifest: Manifest, target: Catalog, replacing: Manifest | None = None) -> Manifest:
        with self.reading("copy", origin, manifest) as (archive, advance):
            return copy_archive(archive, target, advance, replacing)

    def verify(self, catalog: Catalog, manifest: Manifest) -> None:
        """Read back and decode. The caller decides whether a receipt that cannot be written matters."""
        with self.reading("verify", catalog, manifest) as (archive, advance):
            archive.verify(self.backend, advance)

    @contextmanager
    def reading(self, verb: str, catalog: Catalog, manifest: Manifest) -> Iterator[tuple[Archive, Advance]]:
        checkpoint = manifest.checkpoint
        with (
            self.opened(catalog, manifest) as archive,
            self.progress(f"{verb} {checkpoint.name}", checkpoint.original_bytes) as advance,
        ):
            yield archive, advance

    @contextmanager
    def opened(self, catalog: Catalog, manifest: Manifest) -> Iterator[Archive]:
        """Records damage to this copy, so that the next sync repairs it and nothing relies on it.

        The caller may meet other damage meanwhile, as in the tier that it writes to. That is not held against it.
        """
        with catalog.reading(manifest):
            try:
                yield Archive(catalog.store, manifest)
            except DamagedCopy as error:
                if error.copy_id == manifest.copy_id:
                    self.damaged_copies.add(manifest.copy_id)
                    with suppress(Unavailable):
                        catalog.record_check(manifest, damage=str(error))
                raise


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()

    def lap(self) -> float:
        start, self._start = self._start, time.perf_counter()
        return round(self._start - start, 3)
