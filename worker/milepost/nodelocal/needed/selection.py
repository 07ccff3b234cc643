"""Turns the guess of who reads what into one node's byte ranges, and into the bundles that nodes share."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from milepost.nodelocal.needed.parts import PartListing
from milepost.nodelocal.needed.readers import (
    EVERY_NODE,
    ChunkReaders,
    rank_of_shard,
    readers_of_chunks,
    readers_of_files,
)
from milepost.nodelocal.needed.resized import places_of_nodes, readers_after_resizing
from milepost.nodelocal.placeholders import can_omit_items
from milepost.tensorfiles import dcp
from milepost.tensorfiles.base import NotUnderstood, NotWhole, Window
from milepost.tensorfiles.tensor_views import ChunkedTensor, chunks_of_dcp

_MEGATRON_FILES = ("metadata.json", "common.pt")
_BUNDLE_BYTES = 32 << 20
# A tiny range costs the node that makes its bundle a whole block, so a bundle has only so many of them.
_LEAST_WEIGHT = 256 << 10
# Below this, the blocks that a range overlaps are much larger than the range.
_SMALL_BYTES = 16 << 20


class FileRange(NamedTuple):
    """Some bytes of one file."""

    path: str
    start: int
    end: int


class _DcpDirectory(NamedTuple):
    prefix: str
    shards: dict[str, list[dcp.Item]]
    tensors: dict[str, ChunkedTensor]
    is_megatron: bool


class NodeSelection:
    """What one node fetches. Each node works it out for all, so that they arrive at the same bundles."""

    def __init__(self, listing: PartListing) -> None:
        """Begins with every byte for every node."""
        self._listing, self._me, self._nodes = listing, 1, EVERY_NODE
        self._writers = {path: rank or "" for path, rank in listing.writers.items()}
        self._runs = {path: [(0, entry.size, EVERY_NODE)] for path, entry in listing.files.items()}
        self.omitted_items: dict[str, list[dcp.Item]] = {}
        """The items that this node leaves out of each DCP shard."""

    def narrow(self, rank: str, count: int, read: Callable[[str], bytes]) -> None:
        """Leaves out what the node is not expected to read, in a job with as many nodes as the one that saved."""
        known = sorted(set(self._writers.values()))
        if "" in known or len({*known, rank}) > count:  # The archive does not show what this node wrote.
            return
        bits = {name: 1 << number for number, name in enumerate(known)}
        self._me, self._nodes = bits.get(rank, 1 << len(known)), (1 << count) - 1
        writers = {path: bits[name] for path, name in self._writers.items()}
        for path, readers in readers_of_files(writers, self._nodes).items():
            if not path.endswith((dcp.SHARD_SUFFIX, dcp.METADATA)):
                self._runs[path] = [(0, self._listing.files[path].size, readers)]
        for found in self._dcp_directories(read):
            of_shards = {name: writers[found.prefix + name] for name in found.shards}
            self._cut(found, readers_of_chunks(found.tensors, of_shards, self._nodes, found.is_megatron))

    def narrow_resized(self, rank: str, count: int, saved_by: int, read: Callable[[str], bytes]) -> None:
        """The same for a job of another size. A node that is new may be in any of the new places."""
        places: dict[str, int] = {}
        for found in self._dcp_directories(read):
            here = places_of_nodes({name: self._writers[found.prefix + name] for name in found.shards})
            is_in_the_job = here[rank] < count if rank in here else count > saved_by
            if len(here) == saved_by and is_in_the_job and not found.is_megatron and here == (places := places or here):
                self._nodes = (1 << count) - 1
                self._me = 1 << here[rank] if rank in here else self._nodes >> saved_by << saved_by
                ranks = len(set(map(rank_of_shard, found.shards)))
                self._cut(found, readers_after_resizing(found.tensors, ranks, ranks // saved_by, count))

    def _dcp_directories(self, read: Callable[[str], bytes]) -> Iterator[_DcpDirectory]:
        files = self._listing.files
        for path, entry in files.items():
            if PurePosixPath(path).name == dcp.METADATA and entry.size <= dcp.MAX_METADATA_BYTES:
                prefix, metadata = path.removesuffix(dcp.METADATA), read(path)
                try:
                    shards, tensors = dcp.parse_metadata(_window(metadata)), chunks_of_dcp(_window(metadata))
                except (NotUnderstood, NotWhole):
                    continue
                shards = {name: items for name, items in shards.items() if prefix + name in files}
                yield _DcpDirectory(prefix, shards, tensors, any(prefix + name in files for name in _MEGATRON_FILES))

    def _cut(self, found: _DcpDirectory, readers: ChunkReaders) -> None:
        for name, items in found.shards.items():
            if can_omit_items(items, self._listing.files[path := found.prefix + name].size):
                runs, omitted = list[tuple[int, int, int]](), []
                for item in sorted(items, key=lambda item: item.offset):
                    nodes = readers.get((name, item.offset), EVERY_NODE)
                    nodes = EVERY_NODE if nodes == self._nodes else nodes
                    start = runs.pop()[0] if runs and runs[-1][2] == nodes else item.offset
                    runs.append((start, item.offset + item.length, nodes))
                    omitted += [] if nodes & self._me else [item]
                self._runs[path], self.omitted_items[path] = runs, omitted

    def has_all_of(self, path: str) -> bool:
        return all(nodes & self._me for _, _, nodes in self._runs[path])

    def ranges(self) -> dict[str, list[tuple[int, int]]]:
        """The ranges that this node needs, of each file that has any."""
        mine = {path: [(a, b) for a, b, nodes in runs if nodes & self._me] for path, runs in self._runs.items()}
        return {path: ranges for path, ranges in mine.items() if ranges}

    def bundles(self, only_small: bool) -> Iterator[list[FileRange]]:
        """Groups the ranges that this node needs along with others. All of a bundle's are for the same nodes."""
        by_readers = defaultdict[int, list[FileRange]](list)
        for path, runs in self._runs.items():
            if PurePosixPath(path).name == dcp.METADATA and runs[0][1] <= dcp.MAX_METADATA_BYTES:
                yield [FileRange(path, 0, runs[0][1])]  # as `narrow` has read it
                continue
            for start, end, nodes in runs:
                if (
                    nodes & self._me
                    and (nodes < 0 or nodes.bit_count() > 1)
                    and (end - start < _SMALL_BYTES or not only_small)
                ):
                    cuts = range(start, end, _BUNDLE_BYTES)
                    by_readers[nodes] += [FileRange(path, cut, min(end, cut + _BUNDLE_BYTES)) for cut in cuts]
        for ranges in by_readers.values():
            bundle, room = list[FileRange](), _BUNDLE_BYTES
            for found in ranges:
                if (weight := max(found.end - found.start, _LEAST_WEIGHT)) > room:
                    yield bundle
                    bundle, room = [], _BUNDLE_BYTES
                bundle.append(found)
                room -= weight
            yield bundle


def _window(data: bytes) -> Window:
    return Window(lambda count, offset: data[offset : offset + count], 0, len(data))
