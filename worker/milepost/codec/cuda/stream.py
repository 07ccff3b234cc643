"""One lane's share of a GPU: a stream, pinned memory, and device memory that is reused from batch to batch."""

import mmap
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from milepost.errors import MilepostError, Unavailable

_TABLE_BYTES, _RESULT_BYTES = 768 << 10, 256 << 10
_HUGE_PAGE = 2 << 20
_PORTABLE_AND_MAPPED = 3
# Zstd can ask for a gigabyte of scratch memory for one batch. Above this size, the lanes take turns with one area.
_MAX_OWN_SCRATCH = 64 << 20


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
        with cupy.cuda.Device(number):
            module = cupy.RawModule(code=files(__package__).joinpath("kernels.cu").read_text())
            self.kernels = {name: module.get_function(name) for name in ("split_planes", "join_planes", "move_frames")}


def _pinned(size: int) -> NDArray[np.uint8]:
    # Touching the pages here runs in parallel and gets huge pages; cudaHostAlloc would do it under one lock.
    memory = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array[::4096] = 0
    runtime.hostRegister(array.ctypes.data, len(array), _PORTABLE_AND_MAPPED)
    weakref.finalize(array, _unpin, array.ctypes.data, memory).atexit = False
    return array


def _unpin(address: int, memory: mmap.mmap) -> None:
    """`memory` is passed only to keep it mapped until now."""
    runtime.hostUnregister(address)


class Stream:
    def __init__(self, gpu: Gpu, buffer_bytes: int) -> None:
        self._gpu, self._memory = gpu, _Memory()
        self.memory = self._memory.address
        with self.active():
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # A waiting thread sleeps, which leaves its core to the lanes that are reading and writing.
            self._event = cupy.cuda.Event(block=True, disable_timing=True)
            pinned = _pinned(_TABLE_BYTES + _RESULT_BYTES + buffer_bytes)
            self._tables, self._results, self.host = np.split(pinned, [_TABLE_BYTES, _TABLE_BYTES + _RESULT_BYTES])
            self._device_tables = runtime.pointerGetAttributes(pinned.ctypes.data).devicePointer
            self._device_results = self.memory("results", _RESULT_BYTES)
        self._table_words = self._tables.view(np.int64)
        self._results_address, self._host_address = self._results.ctypes.data, self.host.ctypes.data
        self.handle: int = self._stream.ptr

    @contextmanager
    def active(self) -> Iterator[None]:
        """Brackets one batch."""
        self._words_used = self._results_used = 0
        try:
            runtime.setDevice(self._gpu.number)
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            raise Unavailable(f"GPU {self._gpu.number} failed: {error}") from error
        except MilepostError:
            self.wait()  # Kernels may still be reading the tables that the next batch will overwrite.
            raise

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

    def upload(self, address: int, size: int) -> None:
        runtime.memcpyAsync(address, self._host_address, size, runtime.memcpyHostToDevice, self.handle)

    def download(self, address: int, size: int) -> None:
        runtime.memcpyAsync(self._host_address, address, size, runtime.memcpyDeviceToHost, self.handle)

    def share(self, table: NDArray[np.int64]) -> int:
        """An address at which kernels can read the table. It stays in pinned memory, which saves a copy's call."""
        start, self._words_used = self._words_used, self._words_used + table.size
        _check_room(8 * self._words_used <= _TABLE_BYTES)
        self._table_words[start : self._words_used].reshape(table.shape)[:] = table
        return int(self._device_tables + 8 * start)

    def reserve(self, length: int, dtype: Any) -> Result:
        start, self._results_used = self._results_used, self._results_used + 8 * length
        _check_room(self._results_used <= _RESULT_BYTES)
        return Result(self._device_results + start, length, dtype)

    def receive(self, *results: Result) -> list[NDArray[Any]]:
        """Wait for the stream, and fetch these."""
        size = self._results_used
        runtime.memcpyAsync(self._results_address, self._device_results, size, runtime.memcpyDeviceToHost, self.handle)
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
