"""Computes where a batch's segments, planes and frames lie, with whole-array arithmetic that keeps the GIL free."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from milepost.codec.block import DIFFERENCES, Segment, Transform

Ints = NDArray[np.int64]


def starts(sizes: Ints) -> Ints:
    """The offsets of things of these sizes, laid end to end."""
    return np.add.accumulate(sizes) - sizes


def aligned(sizes: Ints, alignment: int) -> Ints:
    return (sizes + (alignment - 1)) & -alignment


def geometry_of(blocks: Sequence[Sequence[Segment]], frame_bytes: int, alignment: int) -> "Geometry":
    """A batch's geometry, usually from a cache, since the batches inside large tensors are all alike."""
    return _cached(tuple(map(tuple, blocks)), frame_bytes, alignment)


class Geometry:
    """The offsets and sizes of one batch's blocks, planes and frames in GPU memory."""

    def __init__(self, blocks: Sequence[Sequence[Segment]], frame_bytes: int, alignment: int) -> None:
        self._segments = np.array([(s.length, s.width, s.columns, *s.planes) for b in blocks for s in b], np.int64)
        segment_counts = np.array([len(segments) for segments in blocks], np.int64)
        first_segments = starts(segment_counts)
        self.block_sizes: Ints = np.add.reduceat(self._segments[:, 0], first_segments)
        self.block_offsets = starts(self.block_sizes)
        self.original_bytes = int(self.block_sizes.sum())
        self._block_of_segment = np.arange(len(blocks)).repeat(segment_counts)
        self._within_block = starts(self._segments[:, 0]) - self.block_offsets[self._block_of_segment]
        transforms = np.array([s.transform for b in blocks for s in b])
        is_difference, is_unchanged = np.isin(transforms, [*DIFFERENCES]), transforms == Transform.UNCHANGED
        self.residual_segments: Ints = np.flatnonzero(transforms == Transform.RESIDUAL)
        self.difference_segments: Ints = np.flatnonzero(is_difference)
        self.unchanged_segments: Ints = np.flatnonzero(is_unchanged)
        self.split_segments: Ints = np.flatnonzero(~(is_difference | is_unchanged))
        """The segments whose planes are their own bytes, or their residuals."""
        self.predicted_segments: Ints = np.flatnonzero(self._segments[:, 2])

        plane_sizes = self._segments[:, 3:].ravel()
        room = aligned(plane_sizes, alignment)
        self._plane_offsets = starts(room)
        self.planes_bytes = int(room.sum())

        counts = (plane_sizes + (frame_bytes - 1)) // frame_bytes
        first_frames = starts(counts)
        within = (np.arange(counts.sum()) - first_frames.repeat(counts)) * frame_bytes
        self.frame_offsets: Ints = self._plane_offsets.repeat(counts) + within
        self.frame_sizes: Ints = np.minimum(plane_sizes.repeat(counts) - within, frame_bytes)
        self.first_frames: Ints = first_frames[3 * first_segments]
        """The number of each block's first frame."""
        self.frame_counts: Ints = np.add.reduceat(counts, 3 * first_segments)
        self.header_lengths: Ints = (4 + 8 * segment_counts + 4 * self.frame_counts) * (self.frame_counts > 0)
        self._headers_before: Ints = self.header_lengths.cumsum().repeat(self.frame_counts)
        is_last = (np.arange(3) == np.where(self._segments[:, 1:2] == 1, 0, 2)).ravel()
        self.is_last_plane = is_last.repeat(counts)
        """For each frame, whether it holds exponents or untyped bytes."""

    def segment_table(self, blocks: Ints, planes: int, bases: Ints | None) -> Ints:
        """Rows of the kernels' `Segment`, given the addresses of the original blocks, the planes and any bases."""
        lengths, widths = self._segments[:, 0], self._segments[:, 1]
        table = np.zeros((len(lengths), 8), np.int64)
        table[:, 0] = blocks[self._block_of_segment] + self._within_block
        table[:, 1], table[:, 2] = lengths // widths, widths
        table[:, 3:6] = (planes + self._plane_offsets).reshape(-1, 3)
        table[:, 6] = self._segments[:, 2]
        if bases is not None:
            table[:, 7] = bases[self._block_of_segment]
        in_groups = self.residual_segments[table[self.residual_segments, 7] == 0]
        table[in_groups, 7] = blocks[self._block_of_segment[in_groups] - 1]
        return table

    def sums_by_block(self, of_frames: Ints) -> Ints:
        before = np.append(0, of_frames.cumsum())
        sums: Ints = before[self.first_frames + self.frame_counts] - before[self.first_frames]
        return sums

    def stored_offsets(self, stored_sizes: Ints) -> Ints:
        """The offset of each frame in the stored batch, which has each block's header before its frames."""
        return starts(stored_sizes) + self._headers_before


_cached = lru_cache(128)(Geometry)
