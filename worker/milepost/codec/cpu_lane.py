"""Codes blocks on one core: NumPy for the planes, and libzstd, zlib and ISA-L for the frames."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from milepost.codec import residuals
from milepost.codec.base import Coding, Encoded, Lane, Stored, check_original, check_stored
from milepost.codec.block import (
    BLOCK_BYTES,
    CELL_BYTES,
    SIZE_BITS,
    Bytes,
    Segment,
    Transform,
    check_base,
    check_frame_sizes,
    frame_lengths,
    header_length,
    max_coded_size,
    max_stored_size,
    read_header,
    squeezed_size,
    write_header,
)
from milepost.codec.constant_runs import expand, may_have_constants, squeeze
from milepost.codec.frames import FrameCoder
from milepost.codec.planes import Planes, Splitter

_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 64, 64
_SMALLEST_SAMPLED_PLANE = 256


class CpuLane(Lane):
    """Codes in the calling thread. The first half of `memory` takes the input, and the second half the output."""

    def __init__(self, memory: memoryview) -> None:
        self._input, self._output = np.frombuffer(memory, np.uint8).reshape(2, -1)
        self.buffer = self._input.data
        self._decoded = np.empty(max_stored_size(BLOCK_BYTES), np.uint8)
        self._splitter = Splitter()
        self._coder = FrameCoder()

    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded:
        read = written = 0
        stored: list[Stored] = []
        for segments in blocks:
            original = self._input[read : read + sum(segment.length for segment in segments)]
            out, crc = self._output[written:], crc32(original.data)
            if segments[0].transform == Transform.RESIDUAL:
                residuals.subtract(self._input[read - stored[-1].length : read], original)
            size = self._encode_block(coding, original, segments, out)
            stored.append(Stored(len(original), size, crc, crc32(out[:size].data)))
            read, written = read + len(original), written + size
        return Encoded(self._output[:written].data, stored)

    def _encode_block(self, coding: Coding, original: Bytes, segments: Sequence[Segment], out: Bytes) -> int:
        end = header_length(len(segments), sum(segment.frame_count(coding.frame_bytes) for segment in segments))
        frame_words: list[int] = []
        for segment in segments:
            data, original = original[: segment.length], original[segment.length :]
            untyped = segment.transform == Transform.BYTES
            # Split straight into the output, so that a plane which stays uncoded often needs no further copy.
            planes, offset = _planes_in(out[end:], segment), end
            if untyped:
                planes.low[:] = data
            else:
                self._splitter.split(data, segment, planes)
            # One sample of all the planes usually rules constants out, which saves sampling each plane.
            has_constants = coding.reduces and may_have_constants(out[end : end + sum(segment.planes)])
            for plane in planes[:1] if untyped else planes:
                squeezes = has_constants and may_have_constants(plane)
                # Exponents nearly always compress, and untyped bytes may have repeats that a sample would miss.
                codes = coding.algorithm != "none" and (
                    untyped or plane is planes.exponent or self._sample_compresses(plane)
                )
                if squeezes or codes:
                    for frame, left_out in self._stored_frames(coding, plane, squeezes, codes, untyped):
                        out.data[end : end + len(frame)] = frame  # No frame grows, so later ones stay intact.
                        frame_words.append(len(frame) | left_out << SIZE_BITS)
                        end += len(frame)
                else:
                    frame_words += frame_lengths(len(plane), coding.frame_bytes)
                    if end != offset:
                        out.data[end : end + len(plane)] = plane.data
                    end += len(plane)
                offset += len(plane)
        write_header(out.data, segments, frame_words)
        return end

    def _stored_frames(
        self, coding: Coding, plane: Bytes, squeezes: bool, codes: bool, has_repeats: bool
    ) -> Iterator[tuple[bytes | memoryview, int]]:
        """Each frame of the plane as it will be stored, with the number of cells that were left out of it."""
        for start in range(0, len(plane), coding.frame_bytes):
            frame = plane[start : start + coding.frame_bytes]
            frame, left_out = squeeze(frame) if squeezes else (frame, 0)
            coded = self._coder.compress(coding.algorithm, frame.data, has_repeats) if codes else frame.data
            yield coded if len(coded) <= max_coded_size(len(frame)) else frame.data, left_out

    def _sample_compresses(self, plane: Bytes) -> bool:
        if len(plane) < _SMALLEST_SAMPLED_PLANE:
            return False
        runs = plane[: len(plane) - len(plane) % _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, -1)
        sample = memoryview(runs[:, :_SAMPLE_RUN_BYTES].tobytes())
        return bool(len(self._coder.compress("zstd", sample, has_repeats=False)) <= max_coded_size(len(sample)))

    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        read = written = 0
        previous = self._output[:0]
        for block in blocks:
            stored = self._input[read : read + block.stored_length]
            original = self._output[written : written + block.length]
            check_stored([block], [crc32(stored.data)])
            self._decode_block(coding, stored, previous, original)
            check_original([block], [crc32(original.data)])
            read, written, previous = read + len(stored), written + len(original), original
        return self._output[:written].data

    def _decode_block(self, coding: Coding, stored: Bytes, previous: Bytes, out: Bytes) -> None:
        header = read_header(stored.data, len(out), coding.frame_bytes)
        frames = zip(header.frame_sizes.tolist(), header.left_out.tolist(), strict=True)
        stored = stored[header.length :]
        for segment in header.segments:
            data, out = out[: segment.length], out[segment.length :]
            untyped = segment.transform == Transform.BYTES
            planes = []
            for buffer in [data] if untyped else _planes_in(self._decoded, segment):
                plane, used = self._load_plane(coding, stored, frames, buffer)
                planes.append(plane)
                stored = stored[used:]
            if not untyped:
                self._splitter.join(Planes(*planes), segment, data)
            elif planes[0] is not data:
                data[:] = planes[0]
            if segment.transform == Transform.RESIDUAL:
                check_base(len(previous), len(data))
                residuals.add(previous, data)

    def _load_plane(
        self, coding: Coding, stored: Bytes, of_block: Iterator[tuple[int, int]], out: Bytes
    ) -> tuple[Bytes, int]:
        """Returns the decoded plane and its stored size. A plane that was stored unchanged is not copied to `out`."""
        plain_sizes = frame_lengths(len(out), coding.frame_bytes)
        frames = [_Frame(plain, *next(of_block)) for plain in plain_sizes]
        if all(frame.is_unchanged for frame in frames):
            return stored[: len(out)], len(out)
        check_frame_sizes(all(frame.is_possible for frame in frames))
        read = written = 0
        # Consecutive coded frames take one call, and so do consecutive uncoded ones. A squeezed frame goes alone.
        for _, group in groupby(enumerate(frames), lambda f: (f[1].left_out and 1 + f[0], f[1].is_unchanged)):
            run = [frame for _, frame in group]
            sizes = [frame.stored for frame in run]
            source, target = stored[read : read + sum(sizes)], out[written : written + sum(f.plain for f in run)]
            if run[0].left_out:
                self._load_squeezed(coding, source, run[0].left_out, target)
            elif run[0].is_unchanged:
                target[:] = source
            else:
                self._coder.decompress(coding.algorithm, source.data, sizes, target.data)
            read, written = read + len(source), written + len(target)
        return out, read

    def _load_squeezed(self, coding: Coding, stored: Bytes, left_out: int, frame: Bytes) -> None:
        squeezed = stored
        if (size := squeezed_size(len(frame), left_out)) != len(stored):
            squeezed = np.empty(size, np.uint8)
            self._coder.decompress(coding.algorithm, stored.data, [len(stored)], squeezed.data)
        expand(squeezed, left_out, frame)


class _Frame(NamedTuple):
    plain: int
    stored: int
    left_out: int

    @property
    def is_unchanged(self) -> bool:
        return self.stored == self.plain and not self.left_out

    @property
    def is_possible(self) -> bool:
        squeezed = squeezed_size(self.plain, self.left_out)
        return 0 < self.stored <= squeezed <= self.plain and self.left_out <= self.plain // CELL_BYTES


def _planes_in(memory: Bytes, segment: Segment) -> Planes:
    low, rest, exponent = segment.planes
    return Planes(memory[:low], memory[low : low + rest], memory[low + rest : low + rest + exponent])
