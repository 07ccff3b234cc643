"""Codes blocks on one CPU core: NumPy for the planes, and libzstd, zlib and ISA-L for the frames."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from isal.isal_zlib import crc32

from milepost.codec.base import BatchSegments, Coding, Encoded, Stored, check_original, check_stored
from milepost.codec.block import (
    BLOCK_BYTES,
    CELL_BYTES,
    DIFFERENCES,
    SIZE_BITS,
    Bytes,
    Header,
    Segment,
    Transform,
    check_frame_sizes,
    check_without_base,
    header_length,
    max_coded_size,
    max_stored_size,
    read_header,
    squeezed_size,
    write_header,
)
from milepost.codec.deltas import NO_BASE, Bases, Comparison, HostLane, Likeness
from milepost.codec.frames import FrameCoder
from milepost.codec.memory import allocate
from milepost.codec.reference import differences, residuals
from milepost.codec.reference.constant_runs import expand, squeeze
from milepost.codec.reference.planes import Planes, Splitter
from milepost.codec.reference.statistics import measure
from milepost.codec.statistics import Measurement

_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 64, 64
_SMALLEST_CODED_PLANE = 256


class ReferenceLane(HostLane):
    """Codes in the calling thread. Its many small NumPy calls queue for the GIL, so more threads gain little."""

    def __init__(self, buffer_bytes: int) -> None:
        self.buffer = allocate(buffer_bytes)
        self._input, self._output = np.frombuffer(self.buffer, np.uint8), np.empty(buffer_bytes, np.uint8)
        self._planes = np.empty(max_stored_size(BLOCK_BYTES), np.uint8)
        self._splitter, self._coder = Splitter(), FrameCoder()

    def encode(self, coding: Coding, blocks: BatchSegments, measurement: Measurement) -> Encoded:
        lengths = (sum(segment.length for segment in segments) for segments in blocks[:-1])
        return self.encode_deltas(
            coding, blocks, [*accumulate(lengths, initial=0)], [NO_BASE] * len(blocks), measurement
        )

    def encode_deltas(
        self, coding: Coding, blocks: BatchSegments, starts: Sequence[int], bases: Bases, measurement: Measurement
    ) -> Encoded:
        measure(measurement, [self._input.ctypes.data + start for start in starts])
        written, previous = 0, self._input[:0]
        stored: list[Stored] = []
        for segments, start, at in zip(blocks, starts, bases, strict=True):
            original = self._input[start : start + sum(segment.length for segment in segments)]
            out, crc, transform = self._output[written:], crc32(original.data), segments[0].transform
            base = previous if at == NO_BASE else self._base(at, len(original))
            if transform == Transform.RESIDUAL:
                residuals.subtract(base[: len(original) // 2], original)
            size = 0 if transform == Transform.UNCHANGED else self._encode_block(coding, original, base, segments, out)
            stored.append(Stored(len(original), size, crc, crc32(out[:size].data)))
            written, previous = written + size, original
        return Encoded(self._output[:written].data, stored)

    def compare(self, comparisons: Sequence[Comparison]) -> list[Likeness]:
        return [
            differences.compare(self._input[start : start + length], self._base(base, length), width)
            for start, base, length, width in comparisons
        ]

    def _base(self, at: int, length: int) -> Bytes:
        return np.frombuffer(self.base_area, np.uint8)[at : at + length]

    def _encode_block(
        self, coding: Coding, original: Bytes, base: Bytes, segments: Sequence[Segment], out: Bytes
    ) -> int:
        end = header_length(len(segments), sum(segment.frame_count(coding.frame_bytes) for segment in segments))
        frame_words: list[int] = []
        for segment in segments:
            data, original = original[: segment.length], original[segment.length :]
            planes = self._planes_of(segment, data)
            is_untyped = segment.transform == Transform.BYTES
            if segment.transform in DIFFERENCES:
                differences.split(data, base, segment.width, planes)
            elif not is_untyped:
                self._splitter.split(data, segment, planes)
            for frame in _frames_in(planes, coding):
                frame, left_out = squeeze(frame) if coding.reduces else (frame, 0)
                stored = self._compress(coding, frame, is_untyped)
                out.data[end : end + len(stored)] = stored
                frame_words.append(len(stored) | left_out << SIZE_BITS)
                end += len(stored)
        write_header(out.data, segments, frame_words)
        return end

    def _compress(self, coding: Coding, frame: Bytes, is_untyped: bool) -> bytes | memoryview:
        # Untyped bytes may have repeats, which a sample would miss.
        if coding.algorithm != "none" and (is_untyped or self._sample_compresses(frame)):
            coded = self._coder.compress(coding.algorithm, frame.data, has_repeats=is_untyped)
            if len(coded) <= max_coded_size(len(frame)):
                return coded
        return frame.data

    def _sample_compresses(self, frame: Bytes) -> bool:
        if len(frame) < _SMALLEST_CODED_PLANE:
            return False
        runs = frame[: len(frame) - len(frame) % _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, -1)
        sample = memoryview(runs[:, :_SAMPLE_RUN_BYTES].tobytes())
        return bool(len(self._coder.compress("zstd", sample, has_repeats=False)) <= max_coded_size(len(sample)))

    def load_bases(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, at: int) -> None:
        self._decode(coding, blocks, bases, self._base(at, len(self.base_area)))

    def decode_deltas(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, want_data: bool) -> memoryview:
        return self._decode(coding, blocks, bases, self._output)

    def _decode(self, coding: Coding, blocks: Sequence[Stored], bases: Bases, out: Bytes) -> memoryview:
        read = written = 0
        previous = out[:0]
        for block, at in zip(blocks, bases, strict=True):
            stored, original = self._input[read : read + block.stored_length], out[written : written + block.length]
            base = previous if at == NO_BASE else self._base(at, block.length)
            if at != NO_BASE and not block.stored_length:
                original[:] = base
            else:
                check_stored([block], [crc32(stored.data)])
                header = read_header(stored.data, block.length, coding.frame_bytes)
                if at == NO_BASE:
                    check_without_base(header.segments[0], len(previous))
                self._decode_block(coding, header, stored[header.length :], base, original)
                if header.segments[0].transform == Transform.RESIDUAL:
                    residuals.add(base[: block.length // 2], original)
            check_original([block], [crc32(original.data)])
            read, written, previous = read + len(stored), written + len(original), original
        return out[:written].data

    def _decode_block(self, coding: Coding, header: Header, stored: Bytes, base: Bytes, out: Bytes) -> None:
        words = zip(header.frame_sizes.tolist(), header.left_out.tolist(), strict=True)
        for segment in header.segments:
            data, out = out[: segment.length], out[segment.length :]
            planes = self._planes_of(segment, data)
            for frame in _frames_in(planes, coding):
                size, left_out = next(words)
                self._decode_frame(coding, stored[:size], left_out, frame)
                stored = stored[size:]
            if segment.transform in DIFFERENCES:
                differences.join(planes, base, segment.width, data)
            elif segment.transform != Transform.BYTES:
                self._splitter.join(planes, segment, data)

    def _decode_frame(self, coding: Coding, stored: Bytes, left_out: int, frame: Bytes) -> None:
        size = squeezed_size(len(frame), left_out)
        check_frame_sizes(0 < len(stored) <= size <= len(frame) and left_out <= len(frame) // CELL_BYTES)
        plain = np.empty(size, np.uint8) if left_out else frame
        if len(stored) == size:
            plain[:] = stored
        else:
            self._coder.decompress(coding.algorithm, stored.data, plain.data)
        if left_out:
            expand(plain, left_out, frame)

    def _planes_of(self, segment: Segment, data: Bytes) -> Planes:
        """The memory for a segment's planes. Untyped bytes are their own only plane."""
        memory = data if segment.transform == Transform.BYTES else self._planes
        low, rest, exponent = segment.planes
        return Planes(memory[:low], memory[low : low + rest], memory[low + rest : low + rest + exponent])


def _frames_in(planes: Planes, coding: Coding) -> Iterator[Bytes]:
    step = coding.frame_bytes
    return (plane[start : start + step] for plane in planes for start in range(0, len(plane), step))
