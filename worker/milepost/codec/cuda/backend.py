"""Codes batches with CuPy kernels and nvCOMP. While one lane waits for the GPU, the others read and write."""

from collections.abc import Sequence

import numpy as np
from cupy.cuda import runtime

from milepost.codec.base import Backend, Coding, Decoded, Encoded, Lane
from milepost.codec.block import (
    BLOCK_BYTES,
    Segment,
    check_frame_sizes,
    header_length,
    read_header,
    worth_coding,
    write_header,
)
from milepost.codec.cuda import nvcomp
from milepost.codec.cuda.geometry import Geometry, Ints, aligned, starts
from milepost.codec.cuda.nvcomp import ALIGNMENT, Chunks, Coder
from milepost.codec.cuda.stream import Stream, kernels
from milepost.errors import Corrupt, Unavailable
from milepost.policy.models import Algorithm

# ANS spends about 2 KiB on each frame's states, so it needs large frames.
FRAME_BYTES = {"deflate": 64 << 10, "zstd": 64 << 10, "ans": 256 << 10, "none": 256 << 10}
BATCH_BYTES = 16 << 20
MAX_LANES = 24
_SMALLEST_CODED_FRAME = 256
_CODERS = {algorithm: Coder(algorithm) for algorithm in ("deflate", "zstd", "ans")}


class CudaBackend(Backend):
    device = "cuda"

    def __init__(self, threads: int, gpus: int) -> None:
        super().__init__()
        self._gpus = min(gpus, runtime.getDeviceCount())
        nvcomp.library()
        for gpu in range(self._gpus):
            kernels(gpu)
        self.batch_bytes = BATCH_BYTES
        # More lanes than cores, since each sleeps for part of every batch.
        self.lane_count = max(min(threads + (threads + 1) // 2, MAX_LANES), self._gpus)
        name = runtime.getDeviceProperties(0)["name"].decode()
        self.description = name if self._gpus == 1 else f"{self._gpus} x {name}"

    def coding(self, algorithm: Algorithm) -> Coding:
        chosen = "deflate" if algorithm == "auto" else algorithm
        return Coding(chosen, FRAME_BYTES[chosen])

    def _new_lane(self, number: int) -> Lane:
        return CudaLane(Stream(number % self._gpus, self.buffer_bytes))


class CudaLane(Lane):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.buffer = stream.host.data

    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded:
        stream, shape = self._stream, Geometry(blocks, coding.frame_bytes, ALIGNMENT)
        with stream.active():
            data, planes = stream.memory("data", len(self.buffer)), stream.memory("planes", shape.planes_bytes)
            stream.upload(data, shape.original_bytes)
            [segments] = stream.send(shape.segment_table(data, planes))
            stream.launch("split_planes", segments, shape.segment_count, 128)
            sources, sizes, checksums = self._compress(coding, shape, data, planes)

            counts = shape.frame_counts.tolist()
            headers = np.array([header_length(len(b), n) for b, n in zip(blocks, counts, strict=True)], np.int64)
            block_sizes = headers + np.add.reduceat(sizes, shape.first_frames)
            total = int(block_sizes.sum())
            # The original bytes are done with, so the stored blocks take their place on both sides of the bus.
            self._move(sources, data + shape.stored_offsets(sizes, headers), sizes)
            stream.download(data, total)
            stream.wait()
        places = zip(blocks, starts(block_sizes).tolist(), shape.first_frames.tolist(), counts, strict=True)
        for segments_of_block, offset, first, count in places:
            write_header(self.buffer[offset:], segments_of_block, sizes[first : first + count])
        return Encoded(self.buffer[:total], block_sizes.tolist(), checksums)

    def _compress(self, coding: Coding, shape: Geometry, data: int, planes: int) -> tuple[Ints, Ints, list[int]]:
        """The address and size of each frame as it will be stored, and each block's checksum."""
        stream = self._stream
        sources, sizes = planes + shape.frame_offsets, shape.frame_sizes.copy()
        tried = np.flatnonzero(sizes >= _SMALLEST_CODED_FRAME)
        count = len(tried) if coding.algorithm in _CODERS else 0
        checksums = self._checksums(shape, data)
        if not count:
            return sources, sizes, stream.receive(checksums)[0].tolist()

        coder, plain_sizes = _CODERS[coding.algorithm], sizes[tried]
        largest = int(plain_sizes.max())
        slot = -(-coder.max_output(largest) // ALIGNMENT) * ALIGNMENT
        slots = stream.memory("coded", slot * count) + slot * np.arange(count)
        scratch = self._scratch(coder, True, count, largest, shape)
        pointers, lengths, outputs = stream.send(sources[tried], plain_sizes, slots)
        results, statuses = stream.reserve(8 * count), stream.reserve(4 * count)
        coder.compress(
            Chunks(pointers, lengths), Chunks(outputs, results), count, largest, scratch, statuses, stream.handle
        )
        crcs, coded_sizes, codes = stream.receive(checksums, (results, count, np.int64), (statuses, count, np.int32))
        if codes.any():
            raise Unavailable(f"nvCOMP could not compress a frame (status {codes.max()})")
        gains = coded_sizes <= worth_coding(plain_sizes)
        sources[tried[gains]], sizes[tried[gains]] = slots[gains], coded_sizes[gains]
        return sources, sizes, crcs.tolist()

    def decode(self, coding: Coding, sizes: Sequence[tuple[int, int]], want_data: bool) -> Decoded:
        headers, total = [], 0
        for stored_bytes, original_bytes in sizes:
            headers.append(read_header(self.buffer[total : total + stored_bytes], original_bytes, coding.frame_bytes))
            total += stored_bytes
        stream, shape = self._stream, Geometry([h.segments for h in headers], coding.frame_bytes, ALIGNMENT)
        stored_sizes = np.concatenate([header.frame_sizes for header in headers], dtype=np.int64)
        check_frame_sizes(bool(((stored_sizes > 0) & (stored_sizes <= shape.frame_sizes)).all()))
        offsets = shape.stored_offsets(stored_sizes, np.array([header.length for header in headers], np.int64))
        coded = np.flatnonzero(stored_sizes != shape.frame_sizes)

        with stream.active():
            data, planes = stream.memory("data", len(self.buffer)), stream.memory("planes", shape.planes_bytes)
            stream.upload(data, total)
            # Plain frames go straight to their planes, and coded ones to the aligned addresses that nvCOMP needs.
            targets, room = planes + shape.frame_offsets, aligned(stored_sizes[coded], ALIGNMENT)
            plain = targets[coded], shape.frame_sizes[coded]
            targets[coded] = stream.memory("coded", shape.planes_bytes) + starts(room)
            self._move(data + offsets, targets, stored_sizes)
            outcome = (
                self._decompress(coding, shape, (targets[coded], stored_sizes[coded]), plain) if len(coded) else []
            )
            [segments] = stream.send(shape.segment_table(data, planes))
            stream.launch("join_planes", segments, shape.segment_count, 128)
            checksums = self._checksums(shape, data)
            if want_data:
                stream.download(data, shape.original_bytes)
            crcs, *results = stream.receive(checksums, *outcome)
        if results and (results[1].any() or (results[0] != plain[1]).any()):
            raise Corrupt("a frame does not decode")
        return Decoded(self.buffer[: shape.original_bytes if want_data else 0], crcs.tolist())

    def _decompress(
        self, coding: Coding, shape: Geometry, coded: tuple[Ints, Ints], plain: tuple[Ints, Ints]
    ) -> list[tuple[int, int, type]]:
        """Where the decoded sizes and the statuses will be."""
        if coding.algorithm not in _CODERS:
            raise Corrupt("a frame is shorter than its contents")
        stream, coder, count = self._stream, _CODERS[coding.algorithm], len(coded[0])
        scratch = self._scratch(coder, False, count, int(plain[1].max()), shape)
        tables = stream.send(*coded, *plain)
        results, statuses = stream.reserve(8 * count), stream.reserve(4 * count)
        coder.decompress(Chunks(*tables[:2]), Chunks(*tables[2:]), count, scratch, results, statuses, stream.handle)
        return [(results, count, np.int64), (statuses, count, np.int32)]

    def _scratch(self, coder: Coder, compressing: bool, count: int, largest: int, shape: Geometry) -> tuple[int, int]:
        size = coder.scratch_bytes(compressing, count, largest, shape.original_bytes, self._stream.handle)
        return self._stream.memory("scratch", size), size

    def _checksums(self, shape: Geometry, data: int) -> tuple[int, int, type]:
        stream, count = self._stream, len(shape.block_sizes)
        blocks = Chunks(*stream.send(data + starts(shape.block_sizes), shape.block_sizes))
        results = stream.reserve(4 * count)
        nvcomp.crc32(blocks, count, BLOCK_BYTES, results, stream.handle)
        return results, count, np.uint32

    def _move(self, sources: Ints, targets: Ints, sizes: Ints) -> None:
        [moves] = self._stream.send(np.stack([sources, targets, sizes], axis=1))
        self._stream.launch("move_frames", moves, len(sizes), 16)
