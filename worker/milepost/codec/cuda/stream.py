"""One lane's share of a GPU: a stream, pinned memory, and device memory that is reused from batch to batch."""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from milepost.errors import Unavailable

_TABLE_BYTES = 1 << 20
_HUGE_PAGE = 2 << 20


@cache
def kernels(device: int) -> dict[str, Any]:
    with cupy.cuda.Device(device):
        module = cupy.RawModule(code=files(__package__).joinpath("kernels.cu").read_text())
        return {name: module.get_function(name) for name in ("split_planes", "join_planes", "move_frames")}


def _pinned(size: int) -> NDArray[np.uint8]:
    # Touching the pages here runs in parallel and gets huge pages; cudaHostAlloc would do it under one lock.
    memory = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array[::4096] = 0
    runtime.hostRegister(array.ctypes.data, len(array), 0)
    weakref.finalize(array, _unpin, array.ctypes.data, memory).atexit = False
    return array


def _unpin(address: int, memory: mmap.mmap) -> None:
    """`memory` is passed only to keep it mapped until now."""
    runtime.hostUnregister(address)


class Stream:
    def __init__(self, device: int, buffer_bytes: int) -> None:
        self._device = device
        self._memory: dict[str, Any] = {}
        self._tables_used = 0
        with self.active():
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # A waiting thread sleeps, which leaves its core to the lanes that are reading and writing.
            self._event = cupy.cuda.Event(block=True, disable_timing=True)
            pinned = _pinned(buffer_bytes + _TABLE_BYTES)
            self._tables, self.host = pinned[:_TABLE_BYTES], pinned[_TABLE_BYTES:]
            self._device_tables = self.memory("tables", _TABLE_BYTES)
        self._tables_address, self._host_address = self._tables.ctypes.data, self.host.ctypes.data
        self.handle: int = self._stream.ptr

    @contextmanager
    def active(self) -> Iterator[None]:
        """Brackets one batch."""
        self._tables_used = 0
        try:
            runtime.setDevice(self._device)
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            raise Unavailable(f"GPU {self._device} failed: {error}") from error

    def memory(self, purpose: str, size: int) -> int:
        """The address of device memory for this purpose, which grows when a batch needs more."""
        if purpose not in self._memory or self._memory[purpose].size < size:
            self._memory.pop(purpose, None)
            self._memory[purpose] = cupy.cuda.Memory(size + size // 16 + 256)
        return int(self._memory[purpose].ptr)

    def upload(self, address: int, size: int) -> None:
        runtime.memcpyAsync(address, self._host_address, size, runtime.memcpyHostToDevice, self.handle)

    def download(self, address: int, size: int) -> None:
        runtime.memcpyAsync(self._host_address, address, size, runtime.memcpyDeviceToHost, self.handle)

    def send(self, *tables: NDArray[np.int64]) -> list[int]:
        """Copy tables to the device in one transfer, and return their addresses."""
        first, addresses = self._tables_used, []
        for table in tables:
            addresses.append(self.reserve(table.nbytes))
            self._mirror(addresses[-1], table.size, np.int64)[:] = table.ravel()
        target, source, size = self._device_tables + first, self._tables_address + first, self._tables_used - first
        runtime.memcpyAsync(target, source, size, runtime.memcpyHostToDevice, self.handle)
        return addresses

    def reserve(self, size: int) -> int:
        """Device memory for a small result."""
        address = self._device_tables + self._tables_used
        self._tables_used += -(-size // 16) * 16
        if self._tables_used > _TABLE_BYTES:
            raise Unavailable("a batch has too many frames for the GPU; use device cpu")
        return address

    def receive(self, *results: tuple[int, int, Any]) -> list[NDArray[Any]]:
        """Wait for the stream, and return each (address, count, dtype) that was reserved last."""
        first = min(address for address, _, _ in results) - self._device_tables
        target, source, size = self._tables_address + first, self._device_tables + first, self._tables_used - first
        runtime.memcpyAsync(target, source, size, runtime.memcpyDeviceToHost, self.handle)
        self.wait()
        return [self._mirror(*result) for result in results]

    def launch(self, kernel: str, table: int, rows: int, columns: int) -> None:
        kernels(self._device)[kernel]((rows, columns), (256,), (np.uint64(table),), stream=self._stream)

    def wait(self) -> None:
        self._event.record(self._stream)
        self._event.synchronize()

    def _mirror(self, address: int, count: int, dtype: Any) -> NDArray[Any]:
        return np.frombuffer(self._tables, dtype, count, address - self._device_tables)
