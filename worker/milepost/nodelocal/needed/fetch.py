"""Restores to one node what its ranks are expected to load, and all of the checkpoint if that has been tried."""

import os
import random
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import accumulate
from pathlib import Path, PurePosixPath

from milepost.archive.damage import leased_for_reading
from milepost.archive.read.extraction import extract_ranges, finish_ranges
from milepost.archive.read.memory_reader import MemoryReader, Wanted
from milepost.archive.read.reader import Archive
from milepost.archive.read.target import TargetFile
from milepost.archive.transfer import Transfer
from milepost.codec.base import Backend
from milepost.codec.memory import span_of
from milepost.errors import Corrupt
from milepost.format.checkpoint import Checkpoint
from milepost.format.file_tree import Tree, digest_of
from milepost.format.manifest import Manifest
from milepost.inventory.node_volume import Piece
from milepost.lanes import Advance, run_lanes
from milepost.nodelocal.fetch import ALL, Fetch, same_listing
from milepost.nodelocal.needed.cache import FetchCache
from milepost.nodelocal.needed.parts import PartListing, list_parts
from milepost.nodelocal.needed.selection import FileRange, NodeSelection
from milepost.nodelocal.node import JobNode
from milepost.nodelocal.placeholders import PLACEHOLDER, mark_omitted
from milepost.repository.catalog import Catalog
from milepost.restore.origins import Origin
from milepost.stores.files import opened, write_at
from milepost.tensorfiles.dcp import METADATA, SHARD_SUFFIX, Item

_BUNDLE_LANES = 4


class _ListingTransfer(Transfer):
    """Opens a copy by the nodes' shared list of its files, in place of all its indexes."""

    listing: PartListing

    def __init__(self, transfer: Transfer, shared: FetchCache) -> None:
        super().__init__(threads=transfer.threads, progress=transfer.progress)
        self._transfer, self._shared, self.damaged_copies = transfer, shared, transfer.damaged_copies

    @cached_property
    def backend(self) -> Backend:
        return self._transfer.backend

    @contextmanager
    def reading(self, verb: str, catalog: Catalog, manifest: Manifest) -> Iterator[tuple[Archive, Advance]]:
        """Sets `listing`, and yields an archive of only the parts that have the directories."""
        name, checkpoint = f"files of {digest_of(p.index_sha256 for p in manifest.parts)}", manifest.checkpoint
        with (
            leased_for_reading(catalog, manifest, self.damaged_copies.add),
            self.progress(f"{verb} {checkpoint.name}", checkpoint.original_bytes) as advance,
        ):
            listed = self._shared.get(name, partial(list_parts, catalog.store, manifest))
            self.listing = PartListing(catalog.store, manifest, listed)
            yield self.listing.open([]), advance


class NeededFetch(Fetch):
    """One restore with `source.fetch: Needed`."""

    @staticmethod
    def applies(node: JobNode, checkpoint: Checkpoint) -> bool:
        """Whether the policy asks for it, and there are several nodes and files. Otherwise `Fetch` gets everything."""
        is_divisible = node.count > 1 and checkpoint.file_count > 1 and not checkpoint.entries
        return node.source.spec.fetch == "Needed" and is_divisible

    def __init__(self, node: JobNode, transfer: Transfer, checkpoint: Checkpoint) -> None:
        self._node, self._checkpoint = node, checkpoint
        self._shared = FetchCache(node.catalog.store, checkpoint, node.rank, node.count)
        self._listed, self._decoding = _ListingTransfer(transfer, self._shared), threading.Lock()
        super().__init__(node.source.workspace, node.volume, self._listed, node.rank, only_own=False)

    def put_in_place(self, origins: Sequence[Origin], warnings: list[str]) -> Origin | None:
        self._selection = f"for {self._rank} of {self._node.count}" if self._should_guess(warnings) else ALL
        self._shared.enter()
        origin = super().put_in_place(origins, warnings)
        self._shared.leave()
        return origin

    def _should_guess(self, warnings: list[str]) -> bool:
        """A second start from one checkpoint may follow a load that failed, so it gets everything if that fits."""
        node, checkpoint = self._node, self._checkpoint
        if not self._shared.has_guessed_before(node.membership.pod_id):
            return True
        has_room = shutil.disk_usage(self._workspace.path).free > checkpoint.original_bytes
        outcome = "it gets all of it now" if has_room else "the volume has no room for all of it"
        warnings.append(f"this rank has started from a part of {checkpoint.name} before, and not saved; {outcome}")
        return not has_room

    def _suffices(self, fetched: str | None) -> bool:
        return fetched in (self._selection, ALL)

    def _select(self, read_file: Callable[[str], bytes]) -> NodeSelection:
        selection, count, saved_by = NodeSelection(self._listed.listing), self._node.count, self._checkpoint.nodes
        if self._selection != ALL and saved_by == count:
            selection.narrow(self._rank, count, read_file)
        elif self._selection != ALL and saved_by:
            selection.narrow_resized(self._rank, count, saved_by, read_file)
        return selection

    def _write(
        self, archive: Archive, staging: Path, advance: Advance, old: Tree | None, verified: Piece | None
    ) -> None:
        listing, is_near = self._listed.listing, archive.store.url == self._node.catalog.store.url
        directories = {entry.path or "." for entry in archive.entries if entry.kind == "directory"}
        if any(str(PurePosixPath(path).parent) not in directories for path in listing.files):
            raise Corrupt(f"the first tier's list of the files of {self._checkpoint.name} is not valid")
        read_file = cache(self._read_file)
        selection, is_resized = self._select(read_file), self._checkpoint.nodes != self._node.count
        self._own = {path for path, rank in listing.writers.items() if rank == self._rank and not is_resized}

        # The node gets what its rank wrote and what the trainer left on its volume, whatever the guess says.
        on_volume = old.files if old and not (verified and verified.fetched) else {}
        left = [path for path, e in listing.files.items() if path in on_volume and on_volume[path].size == e.size]
        whole = self._own | {path for path in left if not selection.has_all_of(path)}
        wanted = selection.ranges() | {path: [(0, listing.files[path].size)] for path in whole}
        bundles = [*selection.bundles(only_small=is_near)]
        bundled = {found for bundle in bundles for found in bundle if found.path not in whole}
        starts = {(found.path, found.start) for found in bundled}
        direct = {path: [r for r in ranges if (path, r[0]) not in starts] for path, ranges in wanted.items()}

        alike = [path for path in left if same_listing(on_volume[path], listing.files[path])]
        archive = listing.open([*alike, *(path for path, ranges in direct.items() if ranges)])
        self._kept = self._still_there(archive, old, verified) if old else set()
        missing = wanted.keys() - self._kept
        self._has_fetched, continuing = bool(missing), self._tidy(staging, missing)

        extract_ranges(archive, staging, {}, self._transfer.backend, advance, continuing)  # the directories
        for path in missing:
            TargetFile(staging, listing.files[path]).prepare(drop_cache=continuing)

        def write_bundle(_: int, bundle: list[FileRange]) -> None:
            if any(found in bundled and found.path in missing for found in bundle):
                first = bundle[0].path
                is_metadata = first.endswith(METADATA) and bundle == [(first, 0, listing.files[first].size)]
                data = memoryview(read_file(first) if is_metadata else self._read(bundle))
                for found, offset in zip(bundle, _offsets(bundle), strict=False):
                    if found in bundled and found.path in missing:
                        with opened(staging / found.path, os.O_WRONLY | os.O_NOFOLLOW) as descriptor:
                            write_at(descriptor, data[offset : offset + found.end - found.start], found.start)
                        advance(found.end - found.start)

        # In an order of its own, so that the nodes make different bundles at the same time.
        run_lanes(_BUNDLE_LANES, random.sample(bundles, len(bundles)), write_bundle)
        ranges = {path: direct[path] for path in missing if direct[path]}
        extract_ranges(archive, staging, ranges, self._transfer.backend, advance, continuing)
        self._link_kept(staging, self._checkpoint.name)
        holes = {path: items for path in missing - whole if (items := selection.omitted_items.get(path))}
        self._finish(archive, staging, holes, listing.files.keys() - wanted.keys() - self._kept)

    def _finish(self, archive: Archive, staging: Path, holes: dict[str, list[Item]], omitted: set[str]) -> None:
        """Puts placeholders where something was left out. DeepSpeed requires every rank's file to exist."""
        files = self._listed.listing.files
        for path, items in holes.items():
            mark_omitted(files[path].under(staging), items)
        stand_ins = [files[path]._replace(size=len(PLACEHOLDER)) for path in omitted if not path.endswith(SHARD_SUFFIX)]
        for entry in stand_ins:
            with opened(entry.under(staging), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600) as descriptor:
                write_at(descriptor, memoryview(PLACEHOLDER), 0)
        bare = [entry for entry in archive.entries if not entry.size]
        finish_ranges(staging, [*bare, *stand_ins, *(files[path] for path in files.keys() - omitted)])
        if holes or omitted:
            self._shared.record_guess(self._node.membership.pod_id)
        else:
            self._selection = ALL

    def _read_file(self, path: str) -> bytes:
        return self._read([FileRange(path, 0, self._listed.listing.files[path].size)])

    def _read(self, bundle: list[FileRange]) -> bytes:
        """Returns the ranges end to end, from the first tier if another node has put them there."""

        def decode() -> bytes:
            offsets = _offsets(bundle)
            data = memoryview(bytearray(offsets[-1]))
            targets = zip(bundle, offsets, offsets[1:], strict=False)
            wanted = [Wanted(found.path, found.start, span_of(data[a:b])) for found, a, b in targets]
            reader = MemoryReader(self._listed.listing.open(found.path for found in bundle))
            with self._decoding:
                reader.fill(self._transfer.backend, wanted)
            return bytes(data)

        return self._shared.get(ascii([*map(tuple, bundle)]), decode)


def _offsets(bundle: list[FileRange]) -> list[int]:
    return [*accumulate((found.end - found.start for found in bundle), initial=0)]
