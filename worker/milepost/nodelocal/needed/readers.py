"""Guesses which nodes will read each file and each DCP item, if the job's topology is the one that saved them.

A node reads everything, except what is shown to be another rank's version of something that its own ranks have.
A set of nodes is an integer with a bit for each, so that thousands of them cost little.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_

from milepost.inventory.node_volume import pattern_of
from milepost.tensorfiles.tensor_views import Chunk, ChunkedTensor

EVERY_NODE = -1
ChunkReaders = dict[tuple[str, int], int]
"""The nodes that read each item, by its shard's name and its offset there. Every node reads the items not listed."""

_BY_RANK = re.compile(r"rank[-_]?\d")
# DeepSpeed and Megatron's legacy format first open the file of model-parallel rank 0, on every rank.
_MODEL_PARALLEL_RANK = re.compile(r"(?<=mp_rank_)[\d_]+(?=_model_states\.pt$|/model_optim_rng\.pt$)")
_SHARD_RANK = re.compile(r"__(\d{1,9})_\d+\.distcp")
_OPTIMIZER_BUCKET = re.compile(r"(.*optimizer\.distributed\.dp_group_idx_\d+)\..*\.bucket_idx_\d+")


def readers_of_files(writers: Mapping[str, int], nodes: int) -> dict[str, int]:
    """The readers of the files that not every node reads: those named by rank, if all `nodes` wrote such files.

    If one node wrote none, ranks have replicas, and the names do not say whose.
    """
    by_pattern = defaultdict[str, int](int)
    for path, writer in writers.items():
        by_pattern[pattern_of(path)] |= writer
    readers = {p: node for p, node in writers.items() if _BY_RANK.search(p) and by_pattern[pattern_of(p)] == nodes}
    for path in readers:
        first = _MODEL_PARALLEL_RANK.sub(lambda number: re.sub(r"\d", "0", number[0]), path)
        if first in readers:
            readers[first] |= writers[path]
    return readers


def rank_of_shard(name: str) -> int | None:
    return int(match[1]) if (match := _SHARD_RANK.fullmatch(name)) else None


def readers_of_chunks(
    tensors: Mapping[str, ChunkedTensor], writers: Mapping[str, int], nodes: int, is_megatron: bool
) -> ChunkReaders:
    """The readers of a DCP checkpoint's chunks. `writers` has the node of each shard that is not empty."""
    rank_of = {shard: rank for shard in writers if (rank := rank_of_shard(shard)) is not None}
    chunks = {name: tensor.chunks for name, tensor in tensors.items() if tensor.chunks}
    if any(chunk.path not in rank_of for found in chunks.values() for chunk in found):
        return {}
    node_of = {rank: writers[shard] for shard, rank in rank_of.items()}
    # Nothing is known of a rank that wrote nothing, so a node with fewer writers than another reads everything.
    counts = Counter(node_of.values())
    most = max(counts.values(), default=0)
    unknown = nodes & ~_union(node for node, count in counts.items() if count == most)
    readers = (_by_optimizer_group if is_megatron else _by_position)(chunks, rank_of, node_of)
    return {item: found | unknown for item, found in readers.items()}


def _by_position(chunks: Mapping[str, list[Chunk]], rank_of: dict[str, int], node_of: dict[int, int]) -> ChunkReaders:
    """For DTensors, of which a rank has one chunk each. Of the replicas that have a chunk, DCP lets any one write it.

    A rank that wrote the second of four chunks of one tensor therefore reads the second of every tensor in four.
    """
    readers: ChunkReaders = {}
    grids = defaultdict[tuple[int, ...], list[tuple[int, Chunk]]](list)
    for found in chunks.values():
        ranks = {rank_of[chunk.path] for chunk in found}
        if len(ranks) == len(found) == len(node_of):
            readers |= {(chunk.path, chunk.offset): node_of[rank_of[chunk.path]] for chunk in found}
        elif len(ranks) == len(found) > 1:
            grid = tuple(len(set(axis)) for axis in zip(*(chunk.corner for chunk in found), strict=False))
            grids[grid] += enumerate(sorted(found, key=lambda chunk: chunk.corner))
    for placed in grids.values():
        positions = {(rank_of[chunk.path], position) for position, chunk in placed}
        if len(position_of := dict(positions)) < len(positions):  # These tensors lie on different meshes.
            continue
        at = defaultdict[int | None, int](int)
        for rank, node in node_of.items():
            at[position_of.get(rank)] |= node
        readers |= {(chunk.path, chunk.offset): at[position] | at[None] for position, chunk in placed}
    return readers


def _by_optimizer_group(
    chunks: Mapping[str, list[Chunk]], rank_of: dict[str, int], node_of: dict[int, int]
) -> ChunkReaders:
    """For Megatron, whose ranks have many chunks of a tensor. The distributed optimizer's buckets name the replicas.

    A rank reads its own share of the buckets. Of any other tensor it reads what its data-parallel group wrote, or all
    if that wrote none, as with an embedding that two pipeline stages share.
    """
    readers: ChunkReaders = {}
    groups_of, members = defaultdict[int, set[str]](set), defaultdict[str, int](int)
    others = []
    for name, found in chunks.items():
        if bucket := _OPTIMIZER_BUCKET.match(name):
            for chunk in found:
                readers[chunk.path, chunk.offset] = node = node_of[rank_of[chunk.path]]
                groups_of[rank_of[chunk.path]].add(bucket[1])
                members[bucket[1]] |= node
        else:
            others.append(found)
    if groups_of.keys() != node_of.keys():  # There is no distributed optimizer, or it has replicas of its own.
        return {}
    replicas = {rank: _union(members[group] for group in groups) for rank, groups in groups_of.items()}
    for found in others:
        have_some = {group for chunk in found for group in groups_of[rank_of[chunk.path]]}
        have_none = _union(members[group] for group in members.keys() - have_some)
        readers |= {(chunk.path, chunk.offset): replicas[rank_of[chunk.path]] | have_none for chunk in found}
    return readers


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)
