"""The CPU back end: NumPy for the planes, libzstd, zlib and ISA-L for the frames. All of them release the GIL."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import numpy as np
from isal.isal_zlib import crc32

from milepost.codec.base import Backend, Coding, Decoded, Encoded, Lane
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
from milepost.codec.planes import Bytes, Planes
from milepost.errors import Invalid
from milepost.policy.models import Algorithm

_FRAME_BYTES = {"zstd": 256 << 10, "deflate": 64 << 10, "none": BLOCK_BYTES}
_SAMPLE_BYTES = 4096


class CpuBackend(Backend):
    device = "cpu"
    batch_bytes = BLOCK_BYTES

    def __init__(self, threads: int, why: str | None = None) -> None:
        super().__init__()
        self.lane_count = threads
        self.description = f"{threads} CPU thread{'s' * (threads > 1)}" + (f" ({why})" if why else "")

    def coding(self, algorithm: Algorithm) -> Coding:
        if algorithm == "ans":
            raise Invalid(f"ans runs only on a GPU, and this is running on {self.description}; use algorithm auto")
        chosen = "zstd" if algorithm == "auto" else algorithm
        return Coding(chosen, _FRAME_BYTES[chosen])

    def _new_lane(self, number: int) -> Lane:
        return CpuLane(self.buffer_bytes)


class CpuLane(Lane):
    def __init__(self, buffer_bytes: int) -> None:
        self._input, self._output = np.empty((2, buffer_bytes), np.uint8)
        self.buffer = self._input.data
        self._split = np.empty(BLOCK_BYTES, np.uint8)
        self._planes = Planes(BLOCK_BYTES)
        self._coder = FrameCoder()

    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded:
        read = written = 0
        sizes, checksums = [], []
        for segments in blocks:
            original = self._input[read : read + sum(segment.length for segment in segments)]
            checksums.append(crc32(original.data))
            sizes.append(self._encode_block(coding, original, segments, self._output[written:]))
            read, written = read + len(original), written + sizes[-1]
        return Encoded(self._output[:written].data, sizes, checksums)

    def _encode_block(self, coding: Coding, original: Bytes, segments: Sequence[Segment], out: Bytes) -> int:
        end = header_length(len(segments), sum(segment.frame_count(coding.frame_bytes) for segment in segments))
        frame_sizes: list[int] = []
        for segment in segments:
            data, original = original[: segment.length], original[segment.length :]
            untyped = segment.transform == Transform.BYTES
            planes = [data] if untyped else self._plane_buffers(segment)
            if not untyped:
                self._planes.split(data, segment.transform, *planes)
            for plane in planes:
                # The exponent nearly always gains, and untyped bytes may have repeats that a sample would miss.
                promising = coding.algorithm != "none" and (plane is planes[-1] or self._sample_gains(plane))
                end = self._store_plane(coding, plane, promising, untyped, out, end, frame_sizes)
        write_header(out.data, segments, frame_sizes)
        return end

    def _store_plane(
        self, coding: Coding, plane: Bytes, promising: bool, untyped: bool, out: Bytes, end: int, sizes: list[int]
    ) -> int:
        if not promising:
            out[end : end + len(plane)] = plane
            sizes += _frame_lengths(len(plane), coding.frame_bytes)
            return end + len(plane)
        view, target = plane.data, out.data
        for start in range(0, len(plane), coding.frame_bytes):
            plain = view[start : start + coding.frame_bytes]
            coded = self._coder.compress(coding.algorithm, plain, has_repeats=untyped)
            stored = coded if len(coded) <= worth_coding(len(plain)) else plain
            target[end : end + len(stored)] = stored
            sizes.append(len(stored))
            end += len(stored)
        return end

    def _sample_gains(self, plane: Bytes) -> bool:
        if len(plane) < 256:
            return False
        runs = _SAMPLE_BYTES // 64
        sample = plane[: len(plane) // runs * runs].reshape(runs, -1)[:, :64].tobytes()
        return bool(len(self._coder.compress("zstd", memoryview(sample), False)) <= worth_coding(len(sample)))

    def decode(self, coding: Coding, sizes: Sequence[tuple[int, int]], want_data: bool) -> Decoded:
        read = written = 0
        checksums = []
        for stored_bytes, original_bytes in sizes:
            original = self._output[written : written + original_bytes]
            self._decode_block(coding, self._input[read : read + stored_bytes], original)
            checksums.append(crc32(original.data))
            read, written = read + stored_bytes, written + original_bytes
        return Decoded(self._output[:written].data, checksums)

    def _decode_block(self, coding: Coding, stored: Bytes, out: Bytes) -> None:
        header = read_header(stored.data, len(out), coding.frame_bytes)
        frame_sizes, stored = iter(header.frame_sizes.tolist()), stored[header.length :]
        for segment in header.segments:
            data, out = out[: segment.length], out[segment.length :]
            untyped = segment.transform == Transform.BYTES
            planes = []
            for buffer in [data] if untyped else self._plane_buffers(segment):
                plane, used = self._load_plane(coding, stored, frame_sizes, buffer)
                planes.append(plane)
                stored = stored[used:]
            if not untyped:
                self._planes.join(planes[0], planes[1], planes[2], segment.transform, data)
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

    def _plane_buffers(self, segment: Segment) -> list[Bytes]:
        low, rest, _ = segment.planes
        return [self._split[:low], self._split[low : low + rest], self._split[low + rest : segment.length]]


def _frame_lengths(plane_bytes: int, frame_bytes: int) -> list[int]:
    whole, last = divmod(plane_bytes, frame_bytes)
    return [frame_bytes] * whole + [last] * (last > 0)
