"""Coding on a trainer's GPUs: with its allocator, and in memory that is held only during a save or load."""

from collections.abc import Iterable, Mapping

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from milepost.codec.base import Backend, DeviceLane, Lane, batch_buffer_bytes
from milepost.codec.cuda import nvcomp
from milepost.codec.cuda.backend import FRAME_BYTES
from milepost.codec.cuda.lane import CudaLane, working_memory
from milepost.codec.cuda.pinned import pinned
from milepost.codec.cuda.stream import Allocate, Gpu, with_slack
from milepost.codec.memory import Span

# A frame is coded by one thread block, so smaller frames shorten the time that a batch holds up the trainer.
DEFLATE_FRAME_BYTES = 32 << 10


class TrainerGpu(Gpu):
    """A GPU that is shared with the trainer, whose allocator provides the memory."""

    def __init__(self, number: int, allocate: Allocate) -> None:
        nvcomp.library()
        super().__init__(number, allocate)
        self._needs: dict[int, dict[str, int]] = {}
        with self.current():
            self._copier = cupy.cuda.Stream(non_blocking=True)
            self.copy_stream: int = self._copier.ptr

    def needs(self, batch_bytes: int) -> dict[str, int]:
        """The bytes of GPU memory that one stream needs for batches of this size, by purpose."""
        if batch_bytes not in self._needs:
            with self.current():
                room = batch_buffer_bytes(batch_bytes)
                self._needs[batch_bytes] = working_memory(batch_bytes, DEFLATE_FRAME_BYTES, room, self.copy_stream)
        return self._needs[batch_bytes]

    def stream_bytes(self, batch_bytes: int) -> int:
        return sum(map(with_slack, self.needs(batch_bytes).values()))

    def pinned(self, size: int) -> NDArray[np.uint8]:
        # Without a current GPU, this thread would create a context on GPU 0, which may be another rank's.
        with self.current():
            return pinned(size)

    def copy(self, pairs: Iterable[tuple[Span, Span]]) -> None:
        """Queue a copy for each (source, target) pair on `copy_stream`."""
        with self.current():
            for source, target in pairs:
                kind = runtime.memcpyDeviceToHost if target.gpu is None else runtime.memcpyDeviceToDevice
                runtime.memcpyAsync(target.address, source.address, source.length, kind, self.copy_stream)


class TrainerBackend(Backend):
    """Codes on a trainer's GPUs. `buffers` keeps the lanes' pinned memory between saves, since pinning is slow."""

    device = "cuda"

    def __init__(
        self, gpus: Mapping[int, TrainerGpu], threads: int, batch_bytes: int, buffers: dict[int, NDArray[np.uint8]]
    ) -> None:
        super().__init__()
        self._gpus, self.batch_bytes, self._buffers = gpus, batch_bytes, buffers
        self.lane_count = threads + 1 + threads // 16
        self.description = f"GPU {', '.join(map(str, gpus))}"

    def framing(self, algorithm: str) -> tuple[str, int]:
        if algorithm in ("auto", "deflate"):
            return "deflate", DEFLATE_FRAME_BYTES
        return algorithm, FRAME_BYTES[algorithm]

    def lane_on(self, number: int, gpu: int) -> DeviceLane:
        if len(self._buffers.get(number, ())) < self.buffer_bytes:
            with self._gpus[gpu].current():
                self._buffers.pop(number, None)
            self._buffers[number] = self._gpus[gpu].pinned(self.buffer_bytes)
        return CudaLane(self._gpus[gpu], self._buffers[number][: self.buffer_bytes])

    def _new_lane(self, number: int) -> Lane:
        return self.lane_on(number, list(self._gpus)[number % len(self._gpus)])
