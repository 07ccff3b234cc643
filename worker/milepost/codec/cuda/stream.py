"""A GPU's streams, each with device memory that is reused from batch to batch.

A lane spends most of its time reading and writing, so it borrows a stream only while it codes.
"""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from milepost.codec.cuda.pinned import pinned
from milepost.errors import MilepostError, Unavailable

STREAMS = 6
_TABLE_BYTES, _RESULT_BYTES = 1536 << 10, 512 << 10
# Zstd can ask for a gigabyte of scratch memory for one batch. Above this size, the streams take turns with one area.
_MAX_OWN_SCRATCH = 256 << 20


class Result(NamedTuple):
    """A small array that a kernel writes to device memory."""

    address: int
    length: int
    dtype: Any


class _Memory(dict[str, Any]):
    def address(self, purpose: str, size: int) -> int:
        if purpose not in self or self[purpose].size < size:
            self.pop(purpose, None)
            self[purpose] = cupy.cuda.Memory(size + size // 32 + 256)
        return int(self[purpose].ptr)


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number
        self.shared_memory, self.shared_memory_lock = _Memory(), threading.Lock()
        with self.current():
            module = cupy.RawModule(code=files(__package__).joinpath("kernels.cu").read_text())
            self.kernels = {name: module.get_function(name) for name in ("split_planes", "join_planes", "move_frames")}
            # Last in, first out: a stream that is never needed never takes any device memory.
            self._idle = queue.LifoQueue[Stream]()
            for _ in range(STREAMS):
                self._idle.put(Stream(self))

    @contextmanager
    def current(self) -> Iterator[None]:
        try:
            runtime.setDevice(self.number)
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            raise Unavailable(f"GPU {self.number} failed: {error}") from error

    @contextmanager
    def stream(self) -> Iterator["Stream"]:
        """For one batch."""
        stream = self._idle.get()
        try:
            with self.current():
                stream.begin()
                try:
                    yield stream
                except MilepostError:
                    stream.wait()  # Kernels may still be reading the tables that the next batch will overwrite.
                    raise
        finally:
            self._idle.put(stream)


class Stream:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.memory = _Memory().address
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self.handle: int = self._stream.ptr
        # A waiting thread sleeps, which leaves its core to the lanes that are reading and writing.
        self._event = cupy.cuda.Event(block=True, disable_timing=True)
        host = pinned(_TABLE_BYTES + _RESULT_BYTES)
        self._tables, self._results = host[:_TABLE_BYTES].view(np.int64), host[_TABLE_BYTES:]
        self._device_tables = runtime.pointerGetAttributes(host.ctypes.data).devicePointer
        self._host_results, self._device_results = self._results.ctypes.data, self.memory("results", _RESULT_BYTES)

    def begin(self) -> None:
        self._words_used = self._results_used = 0

    @contextmanager
    def scratch(self, size: int) -> Iterator[tuple[int, int]]:
        """An address and the size, for work that is queued inside the block."""
        if size <= _MAX_OWN_SCRATCH:
            yield self.memory("scratch", size), size
            return
        with self._gpu.shared_memory_lock:
            try:
                yield self._gpu.shared_memory.address("scratch", size), size
            finally:
                self.wait()

    def upload(self, device: int, host: int, size: int) -> None:
        runtime.memcpyAsync(device, host, size, runtime.memcpyHostToDevice, self.handle)

    def download(self, host: int, device: int, size: int) -> None:
        runtime.memcpyAsync(host, device, size, runtime.memcpyDeviceToHost, self.handle)

    def share(self, table: NDArray[np.int64]) -> int:
        """An address at which kernels can read the table. It stays in pinned memory, which saves a copy's call."""
        start, self._words_used = self._words_used, self._words_used + table.size
        _check_room(self._words_used <= len(self._tables))
        self._tables[start : self._words_used].reshape(table.shape)[:] = table
        return int(self._device_tables + 8 * start)

    def reserve(self, length: int, dtype: Any) -> Result:
        start, self._results_used = self._results_used, self._results_used + 8 * length
        _check_room(self._results_used <= _RESULT_BYTES)
        return Result(self._device_results + start, length, dtype)

    def receive(self, *results: Result) -> list[NDArray[Any]]:
        """Wait for the stream, and fetch these. They are valid until it is given back."""
        self.download(self._host_results, self._device_results, self._results_used)
        self.wait()
        return [np.frombuffer(self._results, r.dtype, r.length, r.address - self._device_results) for r in results]

    def launch(self, kernel: str, table: NDArray[np.int64], columns: int) -> None:
        """Run `columns` thread blocks for each row of the table."""
        self._gpu.kernels[kernel]((len(table), columns), (256,), (np.uint64(self.share(table)),), stream=self._stream)

    def wait(self) -> None:
        self._event.record(self._stream)
        self._event.synchronize()


def _check_room(fits: bool) -> None:
    if not fits:
        raise Unavailable("a batch has too many frames for the GPU; use device cpu")
