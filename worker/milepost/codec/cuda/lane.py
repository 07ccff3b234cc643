"""Codes batches with CuPy kernels and nvCOMP. While one lane waits for the GPU, the others read and write."""

from collections.abc import Sequence

import numpy as np
from isal.isal_zlib import crc32, crc32_combine

from milepost.codec.base import Coding, Encoded, Lane, Stored, check_original, check_stored
from milepost.codec.block import Segment, check_frame_sizes, read_header, worth_coding, write_header
from milepost.codec.cuda import nvcomp
from milepost.codec.cuda.geometry import Geometry, Ints, aligned, geometry_of, starts
from milepost.codec.cuda.nvcomp import ALIGNMENT, Chunks, Coder
from milepost.codec.cuda.stream import Result, Stream
from milepost.errors import Corrupt, Unavailable

_SMALLEST_CODED_FRAME = 256
_CODERS = {algorithm: Coder(algorithm) for algorithm in ("deflate", "zstd", "ans")}


class CudaLane(Lane):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.buffer = stream.host.data

    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded:
        stream, shape = self._stream, geometry_of(blocks, coding.frame_bytes, ALIGNMENT)
        with stream.active():
            data, planes = self._buffers(shape)
            stream.upload(data, shape.original_bytes)
            stream.launch("split_planes", shape.segment_table(data, planes), columns=128)
            original = self._checksums(data + shape.block_offsets, shape.block_sizes)
            sources, sizes = self._compress(coding, shape, planes)
            payloads = np.add.reduceat(sizes, shape.first_frames)
            stored_sizes = payloads + shape.header_lengths
            offsets, total = starts(stored_sizes), int(stored_sizes.sum())
            # The original bytes are done with, so the stored blocks take their place on both sides of the bus.
            self._move(sources, data + shape.stored_offsets(sizes), sizes)
            of_payloads = self._checksums(data + offsets + shape.header_lengths, payloads)
            stream.download(data, total)
            crcs, payload_crcs = stream.receive(original, of_payloads)
        stored, frame_sizes = [], sizes.tolist()
        columns = (
            offsets,
            stored_sizes,
            payloads,
            shape.block_sizes,
            shape.first_frames,
            shape.frame_counts,
            crcs,
            payload_crcs,
        )
        for segments, offset, size, payload, length, first, count, crc, payload_crc in zip(
            blocks, *(column.tolist() for column in columns), strict=True
        ):
            header = self.buffer[offset : offset + size - payload]
            write_header(header, segments, frame_sizes[first : first + count])
            stored.append(Stored(length, size, crc, crc32_combine(crc32(header), payload_crc, payload)))
        return Encoded(self.buffer[:total], stored)

    def _compress(self, coding: Coding, shape: Geometry, planes: int) -> tuple[Ints, Ints]:
        """The address and size of each frame as it will be stored."""
        stream, coder = self._stream, _CODERS.get(coding.algorithm)
        sources, sizes = planes + shape.frame_offsets, shape.frame_sizes.copy()
        # Trying every frame costs next to nothing, except with Zstd, which is slow on those that will not gain.
        promising = shape.is_last_plane if coding.algorithm == "zstd" else True
        tried = np.flatnonzero((sizes >= _SMALLEST_CODED_FRAME) & promising)
        if coder is None or not len(tried):
            return sources, sizes
        count, plain_sizes = len(tried), sizes[tried]
        largest = int(plain_sizes.max())
        slot = -(-coder.max_output(largest) // ALIGNMENT) * ALIGNMENT
        slots = stream.memory("coded", slot * count) + slot * np.arange(count)
        pointers, lengths, outputs = map(stream.share, (sources[tried], plain_sizes, slots))
        results, statuses = stream.reserve(count, np.int64), stream.reserve(count, np.int32)
        with stream.scratch(coder.scratch_bytes(True, count, largest, stream.handle)) as scratch:
            plain, coded = Chunks(pointers, lengths), Chunks(outputs, results.address)
            coder.compress(plain, coded, count, largest, scratch, statuses.address, stream.handle)
            coded_sizes, codes = stream.receive(results, statuses)
        if codes.any():
            raise Unavailable(f"nvCOMP could not compress a frame (status {codes.max()})")
        gains = coded_sizes <= worth_coding(plain_sizes)
        sources[tried[gains]], sizes[tried[gains]] = slots[gains], coded_sizes[gains]
        return sources, sizes

    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        stream, stored_sizes = self._stream, np.array([block.stored_length for block in blocks], np.int64)
        offsets = starts(stored_sizes)
        with stream.active():
            data = stream.memory("data", len(self.buffer))
            stream.upload(data, int(stored_sizes.sum()))
            check_stored(blocks, stream.receive(self._checksums(data + offsets, stored_sizes))[0].tolist())
            headers = [
                read_header(self.buffer[offset : offset + block.stored_length], block.length, coding.frame_bytes)
                for offset, block in zip(offsets.tolist(), blocks, strict=True)
            ]
            shape = geometry_of([header.segments for header in headers], coding.frame_bytes, ALIGNMENT)
            _, planes = self._buffers(shape)
            self._decompress(coding, shape, np.concatenate([h.frame_sizes for h in headers], dtype=np.int64))
            stream.launch("join_planes", shape.segment_table(data, planes), columns=128)
            original = self._checksums(data + shape.block_offsets, shape.block_sizes)
            if want_data:
                stream.download(data, shape.original_bytes)
            check_original(blocks, stream.receive(original)[0].tolist())
        return self.buffer[: shape.original_bytes if want_data else 0]

    def _decompress(self, coding: Coding, shape: Geometry, sizes: Ints) -> None:
        """From the stored blocks to their planes."""
        stream, coder, (data, planes) = self._stream, _CODERS.get(coding.algorithm), self._buffers(shape)
        check_frame_sizes(sizes.min() > 0 and (shape.frame_sizes - sizes).min() >= 0)
        coded = np.flatnonzero(sizes != shape.frame_sizes)
        # Plain frames go straight to their planes, and coded ones to the aligned addresses that nvCOMP needs.
        targets, coded_sizes, plain_sizes = planes + shape.frame_offsets, sizes[coded], shape.frame_sizes[coded]
        outputs, inputs = (
            targets[coded],
            stream.memory("coded", shape.planes_bytes) + starts(aligned(coded_sizes, ALIGNMENT)),
        )
        targets[coded] = inputs
        self._move(data + shape.stored_offsets(sizes), targets, sizes)
        if not (count := len(coded)):
            return
        if coder is None:
            raise Corrupt("a frame is shorter than its contents")
        tables = [*map(stream.share, (inputs, coded_sizes, outputs, plain_sizes))]
        results, statuses = stream.reserve(count, np.int64), stream.reserve(count, np.int32)
        with stream.scratch(coder.scratch_bytes(False, count, int(plain_sizes.max()), stream.handle)) as scratch:
            # A frame that fails shows in its block's checksum, so the statuses need not be fetched.
            coded_chunks, plain_chunks = Chunks(*tables[:2]), Chunks(*tables[2:])
            coder.decompress(
                coded_chunks, plain_chunks, count, scratch, results.address, statuses.address, stream.handle
            )

    def _buffers(self, shape: Geometry) -> tuple[int, int]:
        size = len(self.buffer)
        return self._stream.memory("data", size), self._stream.memory("planes", max(size, shape.planes_bytes))

    def _checksums(self, addresses: Ints, sizes: Ints) -> Result:
        stream, result = self._stream, self._stream.reserve(len(sizes), np.uint32)
        nvcomp.crc32(Chunks(stream.share(addresses), stream.share(sizes)), len(sizes), result.address, stream.handle)
        return result

    def _move(self, sources: Ints, targets: Ints, sizes: Ints) -> None:
        self._stream.launch("move_frames", np.array([sources, targets, sizes]).T, columns=4)
