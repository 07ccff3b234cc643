"""An archive that is open for reading into memory, and the tensors in its torch.save zips."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch

from milepost.archive.read.memory_reader import MemoryReader
from milepost.archive.read.reader import Archive
from milepost.codec.base import Backend
from milepost.errors import NotFound
from milepost.format.manifest import Manifest
from milepost.tensorfiles.base import Extent, Window
from milepost.torch.checkpoints import catalog_of, pick, reading
from milepost.torch.devices import devices
from milepost.torch.options import checked_name


class Opened:
    def __init__(self, store: str, name: str | None, id_: str | None = None) -> None:
        self._catalog = catalog_of(store)
        self.manifest: Manifest = pick(self._catalog, name if name is None else checked_name(name), id_)
        self.name = self.manifest.checkpoint.name
        with self.leased():
            self.reader = MemoryReader(Archive(self._catalog.store, self.manifest))

    @contextmanager
    def leased(self) -> Iterator[None]:
        with reading(self._catalog, self.manifest):
            yield

    @contextmanager
    def decoding(self, gpus: set[int], threads: int) -> Iterator[tuple[Backend, set[int]]]:
        """As `Devices.coding_on`, with a GPU in any case if only that can decode this archive."""
        if self.manifest.needs_gpu and not gpus and torch.cuda.is_available():
            gpus = {torch.cuda.current_device()}
        with devices().coding_on(gpus, threads) as found:
            yield found

    def window(self, path: str, backend: Backend) -> Window:
        if path not in self.reader.files:
            raise NotFound(f"{self.name} has no file {path}; it has {self.some_files()}")
        return self.reader.window(backend, path)

    def some_files(self) -> str:
        names = [path or self.name for path in self.reader.files]
        return ", ".join(names[:5] or ["none"]) + f" and {len(names) - 5} more" * (len(names) > 5)

    def extents_between(self, path: str, start: int, end: int) -> list[Extent]:
        """They say where tensors lie without the zip's headers, each of which would cost a block's decoding."""
        extents, offset_of = self.reader.archive.extents.get(path, []), attrgetter("offset")
        return extents[bisect_right(extents, start, key=offset_of) : bisect_right(extents, end, key=offset_of)]
