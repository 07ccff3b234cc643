"""Codes batches with CuPy kernels and nvCOMP. While one lane waits for the GPU, the others read and write."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from isal.isal_zlib import crc32, crc32_combine
from numpy.typing import NDArray

from milepost.codec.base import (
    MAX_BATCH_SEGMENTS,
    BatchSegments,
    Coding,
    DeviceLane,
    Encoded,
    Move,
    Stored,
    check_original,
    check_stored,
)
from milepost.codec.block import (
    SIZE_BITS,
    Header,
    Segment,
    Transform,
    check_without_base,
    header_length,
    read_header,
    write_header,
)
from milepost.codec.cuda import nvcomp
from milepost.codec.cuda.frames import CODERS, compress, decompress, move
from milepost.codec.cuda.geometry import Geometry, Ints, geometry_of, starts
from milepost.codec.cuda.nvcomp import ALIGNMENT, Chunks
from milepost.codec.cuda.stream import Gpu, Result, Stream
from milepost.codec.memory import Span
from milepost.codec.statistics import FIELDS, Measurement
from milepost.errors import Corrupt

_MOVES_AT_ONCE, _RANGES_AT_ONCE = 16 << 10, 2 << 10
_NO_FRAMES = np.zeros(0, np.uint32)
CodedBlock = tuple[bytes, Stored]
"""A block that the GPU has coded: its header, which only the host has, and its sizes and checksums."""


class CudaLane(DeviceLane):
    """A pinned host buffer, whose batches are coded on a stream that is borrowed from one GPU."""

    def __init__(self, gpu: Gpu, pinned: NDArray[np.uint8]) -> None:
        self._gpu, self._host, self.buffer = gpu, pinned.ctypes.data, pinned.data

    def encode(self, coding: Coding, blocks: BatchSegments, measurement: Measurement) -> Encoded:
        return self.with_headers(self._encode(coding, blocks, None, measurement))

    def encode_at(
        self, coding: Coding, blocks: BatchSegments, addresses: Sequence[int], measurement: Measurement
    ) -> Encoded:
        return self.with_headers(self._encode(coding, blocks, np.array(addresses, np.int64), measurement))

    def encode_to(
        self,
        coding: Coding,
        blocks: BatchSegments,
        addresses: Sequence[int],
        measurement: Measurement,
        output: int,
        bases: Ints | None = None,
    ) -> list[CodedBlock]:
        """Like `encode_at`, but leaves the stored blocks at the GPU address `output`, with gaps for their headers.

        `bases` has the address of each block's base, or 0.
        """
        return self._encode(coding, blocks, np.array(addresses, np.int64), measurement, output, bases)

    def with_headers(self, blocks: Sequence[CodedBlock]) -> Encoded:
        """Fills in the headers of the stored blocks that have been copied to the buffer."""
        end = 0
        for header, stored in blocks:
            self.buffer[end : end + len(header)] = header
            end += stored.stored_length
        return Encoded(self.buffer[:end], [stored for _, stored in blocks])

    def _encode(
        self,
        coding: Coding,
        blocks: BatchSegments,
        addresses: Ints | None,
        measurement: Measurement,
        output: int | None = None,
        bases: Ints | None = None,
    ) -> list[CodedBlock]:
        shape = geometry_of(blocks, coding.frame_bytes, ALIGNMENT)
        with self._gpu.stream() as stream:
            data, planes = output or stream.memory("data", len(self.buffer)), self._planes(stream, shape)
            if addresses is None:
                stream.upload(data, self._host, shape.original_bytes)
                addresses = data + shape.block_offsets
            statistics, unfilled = _measure(stream, measurement, addresses)
            _split(stream, shape, shape.segment_table(addresses, planes, bases))
            original = _checksums(stream, addresses, shape.block_sizes)
            sources, sizes, left_out = compress(stream, coding, shape, planes)
            payloads = shape.sums_by_block(sizes)
            stored_sizes = payloads + shape.header_lengths
            offsets, total = starts(stored_sizes), int(stored_sizes.sum())
            # The original bytes have been read, so the stored blocks overwrite them, on the GPU and on the host.
            move(stream, sources, data + shape.stored_offsets(sizes), sizes)
            of_payloads = _checksums(stream, data + offsets + shape.header_lengths, payloads)
            if not output:
                stream.download(self._host, data, total)
            unfilled[:], *received = stream.receive(statistics, original, of_payloads)
            checksums = [crcs.tolist() for crcs in received]
        coded, frame_words = [], (sizes | left_out << SIZE_BITS).astype("<u4").tobytes()
        columns = stored_sizes, payloads, shape.block_sizes, shape.first_frames, shape.frame_counts
        for segments, size, payload, length, first, count, crc, payload_crc in zip(
            blocks, *(column.tolist() for column in columns), *checksums, strict=True
        ):
            header = _header_start(*segments) + frame_words[4 * first : 4 * (first + count)] if size else b""
            stored_crc = crc32_combine(crc32(header), payload_crc, payload) if size else 0
            coded.append((header, Stored(length, size, crc, stored_crc)))
        return coded

    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        with self._gpu.stream() as stream:
            self._decode(stream, coding, blocks, download=want_data)
        return self.buffer[: sum(block.length for block in blocks) if want_data else 0]

    def decode_to(self, coding: Coding, blocks: Sequence[Stored], moves: Sequence[Move]) -> None:
        table = np.array(moves, np.int64)
        with self._gpu.stream() as stream:
            table[:, 0] += self._decode(stream, coding, blocks, download=False)
            for first in range(0, len(table), _MOVES_AT_ONCE):
                stream.begin()
                stream.launch("move_bytes", table[first : first + _MOVES_AT_ONCE], columns=64)
                stream.wait()

    def gather(self, spans: Sequence[Span]) -> memoryview:
        addresses, sizes = np.array([(span.address, span.length) for span in spans], np.int64).T
        with self._gpu.stream() as stream:
            data, total = stream.memory("data", len(self.buffer)), int(sizes.sum())
            move(stream, addresses, data + starts(sizes), sizes)
            stream.download(self._host, data, total)
            stream.wait()
        return self.buffer[:total]

    def _decode(self, stream: Stream, coding: Coding, blocks: Sequence[Stored], download: bool) -> int:
        """Decodes and checks the batch in the buffer. Returns the GPU address of the original bytes."""
        data = stream.memory("data", len(self.buffer))
        stream.upload(data, self._host, sum(block.stored_length for block in blocks))
        results = self.queue_decoding(stream, coding, blocks, data)
        if download:
            stream.download(self._host, data, sum(block.length for block in blocks))
        check_decoded(blocks, *stream.receive(*results))
        return data

    def queue_decoding(
        self,
        stream: Stream,
        coding: Coding,
        blocks: Sequence[Stored],
        data: int,
        output: int = 0,
        bases: Ints | None = None,
    ) -> list[Result]:
        """Checks the stored blocks at this GPU address, and queues decoding them in place, or to `output`.

        Their headers must be in the buffer too. `bases` is as for `encode_to`. The results are for `check_decoded`.
        """
        stored_sizes = np.array([block.stored_length for block in blocks], np.int64)
        offsets = starts(stored_sizes)
        check_stored(blocks, stream.receive(_checksums(stream, data + offsets, stored_sizes))[0].tolist())
        headers, length_before = list[Header](), 0
        has_base = [False] * len(blocks) if bases is None else bases.tolist()
        for offset, (length, stored_length, _, _), base in zip(offsets.tolist(), blocks, has_base, strict=True):
            if base and not stored_length:
                headers.append(Header([Segment(length, Transform.UNCHANGED)], _NO_FRAMES, _NO_FRAMES, 0))
            else:
                headers.append(read_header(self.buffer[offset : offset + stored_length], length, coding.frame_bytes))
            if not base:
                check_without_base(first := headers[-1].segments[0], length_before)
            # One kernel adds all residuals' bases, so a block can be the next one's base only if it needs none.
            length_before = 0 if base or first.transform == Transform.RESIDUAL else length
        shape = geometry_of([header.segments for header in headers], coding.frame_bytes, ALIGNMENT)
        planes, addresses = self._planes(stream, shape), (output or data) + shape.block_offsets
        statuses = decompress(stream, coding, shape, headers, data, planes)
        _join(stream, shape, shape.segment_table(addresses, planes, bases))
        return [_checksums(stream, addresses, shape.block_sizes), *statuses]

    def _planes(self, stream: Stream, shape: Geometry) -> int:
        # Ask for a whole batch's room at once, since enlarging the area later would wait for all the GPU's streams.
        return stream.memory("planes", max(len(self.buffer), shape.planes_bytes))


def check_decoded(blocks: Sequence[Stored], checksums: NDArray[np.uint32], *statuses: NDArray[Any]) -> None:
    # The checksums alone could be fooled: a frame that fails leaves what an earlier batch put in its plane.
    if any(status.any() for status in statuses):
        raise Corrupt("a frame does not decode")
    check_original(blocks, checksums.tolist())


def working_memory(batch_bytes: int, frame_bytes: int, buffer_bytes: int, stream: int) -> dict[str, int]:
    """The most that a stream needs to write a batch with Deflate, by purpose."""
    coder, frames = CODERS["deflate"], buffer_bytes // frame_bytes + 3 * MAX_BATCH_SEGMENTS
    return {
        "data": buffer_bytes,
        "planes": buffer_bytes,
        "coded": frames * (coder.max_output(frame_bytes) + ALIGNMENT),
        "scratch": coder.scratch_bytes(True, frames, frame_bytes, stream),
    }


@lru_cache(256)
def _header_start(*segments: Segment) -> bytes:
    """A block's header up to its frames' words. Most blocks of a checkpoint have the same few."""
    write_header(start := memoryview(bytearray(header_length(len(segments), 0))), segments, ())
    return bytes(start)


def _measure(stream: Stream, measurement: Measurement, addresses: Ints) -> tuple[Result, NDArray[np.float64]]:
    """Measures the ranges. For the last of them it only queues that, and returns their result and where it belongs.

    It must come first in a batch, since it may reset the stream's tables.
    """
    table, results = np.array(measurement.table, np.int64).reshape(-1, FIELDS), np.asarray(measurement.results)
    table[:, 1] += addresses[table[:, 0]]
    while True:
        ranges, table = table[:_RANGES_AT_ONCE, 1:], table[_RANGES_AT_ONCE:]
        result = stream.reserve(FIELDS * len(ranges), np.float64)
        if len(ranges):
            stream.clear(result)
            stream.run("measure_floats", (len(ranges), 32), stream.share(ranges), result.address)
        if not len(table):
            return result, results
        results[: result.length], results = stream.receive(result)[0], results[result.length :]
        stream.begin()


def _split(stream: Stream, shape: Geometry, segments: Ints) -> None:
    if len(shape.predicted_segments):
        predicted = stream.share(segments[shape.predicted_segments])
        for kernel in ("fit_rows", "fit_columns"):
            stream.run(kernel, (len(shape.predicted_segments), 32), predicted)
    stream.launch("split_planes", segments[shape.split_segments], columns=128)
    if len(shape.difference_segments):
        for kernel in ("mark_changes", "gather_changes"):
            stream.launch(kernel, segments[shape.difference_segments], columns=64)


def _join(stream: Stream, shape: Geometry, segments: Ints) -> None:
    stream.launch("join_planes", segments[shape.split_segments], columns=128)
    if len(shape.residual_segments):
        stream.launch("add_bases", segments[shape.residual_segments], columns=128)
    if len(shape.difference_segments):
        stream.launch("add_differences", segments[shape.difference_segments], columns=64)
    if len(shape.unchanged_segments):
        stream.launch("move_bytes", segments[shape.unchanged_segments][:, [7, 0, 1]], columns=64)


def _checksums(stream: Stream, addresses: Ints, sizes: Ints) -> Result:
    result = stream.reserve(len(sizes), np.uint32)
    nvcomp.crc32(Chunks(stream.share(addresses), stream.share(sizes)), len(sizes), result.address, stream.handle)
    return result
