"""Guesses which nodes will read each DCP item, if the job has another number of nodes than the one that saved them.

Only a tensor that all ranks had split along one axis is expected to be split so again, as FSDP does.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from milepost.nodelocal.needed.readers import ChunkReaders, rank_of_shard
from milepost.tensorfiles.tensor_views import ChunkedTensor


def places_of_nodes(writers: Mapping[str, str]) -> dict[str, int]:
    """Each node's place in the job, given the node of each shard. Empty unless all had as many consecutive ranks."""
    ranks = defaultdict(set)
    for shard, node in writers.items():
        if (rank := rank_of_shard(shard)) is None:
            return {}
        ranks[node].add(rank)
    ordered, each = sorted(ranks, key=lambda node: min(ranks[node])), max(map(len, ranks.values()), default=0)
    is_regular = all(ranks[node] == set(range(n * each, (n + 1) * each)) for n, node in enumerate(ordered))
    return {node: n for n, node in enumerate(ordered)} if is_regular else {}


def readers_after_resizing(tensors: Mapping[str, ChunkedTensor], ranks: int, each: int, count: int) -> ChunkReaders:
    """The readers among `count` nodes of `each` ranks, of what `ranks` ranks saved. Bit n is the node in place n."""
    readers: ChunkReaders = {}
    for tensor in tensors.values():
        chunks = sorted(tensor.chunks, key=lambda chunk: chunk.corner)
        if len(chunks) != ranks or any(rank_of_shard(chunk.path) != n for n, chunk in enumerate(chunks)):
            continue
        axes = {axis for chunk in chunks for axis, start in enumerate(chunk.corner) if start}
        if len(axes) != 1 or any(len(chunk.corner) != len(tensor.shape) for chunk in chunks):
            continue
        length = tensor.shape[axis := axes.pop()]
        edges = [*(chunk.corner[axis] for chunk in chunks), length]
        if edges[-2] >= length:  # Some ranks had nothing of it.
            continue
        per_node = each * -(-length // (each * count))  # As torch.chunk does, every rank's share is rounded up.
        for chunk, (start, end) in zip(chunks, pairwise(edges), strict=True):
            first, last = start // per_node, (max(end, start + 1) - 1) // per_node
            readers[chunk.path, chunk.offset] = (2 << last) - (1 << first)
    return readers
