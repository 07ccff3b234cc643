"""Codes blocks on one core: NumPy for the planes, and libzstd, zlib and ISA-L for the frames."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import numpy as np
from isal.isal_zlib import crc32

from milepost.codec.base import Coding, Encoded, Lane, Stored, check_original, check_stored
from milepost.codec.block import (
    BLOCK_BYTES,
    Segment,
    Transform,
    check_frame_sizes,
    header_length,
    read_header,
    worth_coding,
    write_header,
)
from milepost.codec.frames import FrameCoder
from milepost.codec.planes import Bytes, Planes, Splitter

_SAMPLE_RUNS, _SAMPLE_RUN_BYTES = 64, 64
_SMALLEST_SAMPLED_PLANE = 256


class CpuLane(Lane):
    def __init__(self, memory: memoryview) -> None:
        """The first half of the memory takes the input, and the second the output."""
        self._input, self._output = np.frombuffer(memory, np.uint8).reshape(2, -1)
        self.buffer = self._input.data
        self._decoded = np.empty(BLOCK_BYTES, np.uint8)
        self._splitter = Splitter()
        self._coder = FrameCoder()

    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded:
        read = written = 0
        stored = []
        for segments in blocks:
            original = self._input[read : read + sum(segment.length for segment in segments)]
            out = self._output[written:]
            crc, size = crc32(original.data), self._encode_block(coding, original, segments, out)
            stored.append(Stored(len(original), size, crc, crc32(out[:size].data)))
            read, written = read + len(original), written + size
        return Encoded(self._output[:written].data, stored)

    def _encode_block(self, coding: Coding, original: Bytes, segments: Sequence[Segment], out: Bytes) -> int:
        end = header_length(len(segments), sum(segment.frame_count(coding.frame_bytes) for segment in segments))
        frame_sizes: list[int] = []
        for segment in segments:
            data, original = original[: segment.length], original[segment.length :]
            untyped = segment.transform == Transform.BYTES
            # Planes are made where they would be stored if none gained, so those that do not are often in place.
            planes, offset = _planes_in(out[end:], segment), end
            if untyped:
                planes.low[:] = data
            else:
                self._splitter.split(data, segment.transform, planes)
            for plane in planes[:1] if untyped else planes:
                # The exponent nearly always gains, and untyped bytes may have repeats that a sample would miss.
                if coding.algorithm != "none" and (untyped or plane is planes.exponent or self._sample_gains(plane)):
                    end = self._code_plane(coding, out.data, offset, len(plane), end, frame_sizes, untyped)
                else:
                    frame_sizes += _frame_lengths(len(plane), coding.frame_bytes)
                    end = _shift(out.data, offset, len(plane), end)
                offset += len(plane)
        write_header(out.data, segments, frame_sizes)
        return end

    def _code_plane(
        self, coding: Coding, out: memoryview, offset: int, length: int, end: int, sizes: list[int], untyped: bool
    ) -> int:
        """Code the plane at `offset` to `end`, which never overtakes it. Returns the new end."""
        for plain_size in _frame_lengths(length, coding.frame_bytes):
            coded = self._coder.compress(coding.algorithm, out[offset : offset + plain_size], has_repeats=untyped)
            if len(coded) <= worth_coding(plain_size):
                out[end : end + len(coded)] = coded
                sizes.append(len(coded))
            else:
                _shift(out, offset, plain_size, end)
                sizes.append(plain_size)
            offset, end = offset + plain_size, end + sizes[-1]
        return end

    def _sample_gains(self, plane: Bytes) -> bool:
        if len(plane) < _SMALLEST_SAMPLED_PLANE:
            return False
        runs = plane[: len(plane) - len(plane) % _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, -1)
        sample = memoryview(runs[:, :_SAMPLE_RUN_BYTES].tobytes())
        return bool(len(self._coder.compress("zstd", sample, has_repeats=False)) <= worth_coding(len(sample)))

    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        read = written = 0
        for block in blocks:
            stored = self._input[read : read + block.stored_length]
            original = self._output[written : written + block.length]
            check_stored([block], [crc32(stored.data)])
            self._decode_block(coding, stored, original)
            check_original([block], [crc32(original.data)])
            read, written = read + len(stored), written + len(original)
        return self._output[:written].data

    def _decode_block(self, coding: Coding, stored: Bytes, out: Bytes) -> None:
        header = read_header(stored.data, len(out), coding.frame_bytes)
        frame_sizes, stored = iter(header.frame_sizes.tolist()), stored[header.length :]
        for segment in header.segments:
            data, out = out[: segment.length], out[segment.length :]
            untyped = segment.transform == Transform.BYTES
            planes = []
            for buffer in [data] if untyped else _planes_in(self._decoded, segment):
                plane, used = self._load_plane(coding, stored, frame_sizes, buffer)
                planes.append(plane)
                stored = stored[used:]
            if not untyped:
                self._splitter.join(Planes(*planes), segment.transform, data)
            elif planes[0] is not data:
                data[:] = planes[0]

    def _load_plane(self, coding: Coding, stored: Bytes, frame_sizes: Iterator[int], out: Bytes) -> tuple[Bytes, int]:
        """The plane and its stored size. One that was stored as it is gets used in place."""
        plain_sizes = _frame_lengths(len(out), coding.frame_bytes)
        sizes = list(islice(frame_sizes, len(plain_sizes)))
        if sizes == plain_sizes:
            return stored[: len(out)], len(out)
        frames = list(zip(sizes, plain_sizes, strict=True))
        check_frame_sizes(all(0 < size <= plain for size, plain in frames))
        read = written = 0
        for is_plain, run in groupby(frames, lambda frame: frame[0] == frame[1]):
            run_sizes, run_plain_sizes = zip(*run, strict=True)
            source, target = stored[read : read + sum(run_sizes)], out[written : written + sum(run_plain_sizes)]
            if is_plain:
                target[:] = source
            else:
                self._coder.decompress(coding.algorithm, source.data, run_sizes, target.data)
            read, written = read + len(source), written + len(target)
        return out, read


def _planes_in(memory: Bytes, segment: Segment) -> Planes:
    low, rest, _ = segment.planes
    return Planes(memory[:low], memory[low : low + rest], memory[low + rest : segment.length])


def _shift(memory: memoryview, offset: int, length: int, to: int) -> int:
    if to != offset:
        memory[to : to + length] = memory[offset : offset + length]
    return to + length


def _frame_lengths(plane_bytes: int, frame_bytes: int) -> list[int]:
    whole, last = divmod(plane_bytes, frame_bytes)
    return [frame_bytes] * whole + [last] * (last > 0)
