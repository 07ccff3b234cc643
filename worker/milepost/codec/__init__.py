"""The codec: compresses tensors' bytes into stored blocks and decodes them again, on CPUs or on GPUs."""

import math
import os
from contextlib import suppress
from pathlib import Path

from milepost.codec.base import Backend
from milepost.codec.cpu import CpuBackend
from milepost.errors import Unavailable

# Each thread may hold a batch for the GPU and a pack for S3, so this bounds memory on a host with hundreds of cores.
MAX_DEFAULT_THREADS = 20


def default_threads() -> int:
    return min(usable_cpus(), MAX_DEFAULT_THREADS)


def open_backend(device: str, threads: int, gpus: int = 1) -> Backend:
    if device == "cpu":
        return CpuBackend(threads)
    from milepost.codec.cuda import open_cuda

    try:
        return open_cuda(threads, gpus)
    except Unavailable as error:
        if device == "cuda":
            raise Unavailable(f"device cuda cannot be used: {error}; use device auto or cpu") from error
        return CpuBackend(threads, why=str(error))


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The number of cores, cut to the container's CPU limit: a pod on a DGX sees hundreds that it may not use."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
            if quota > 0:
                return min(cpus, math.ceil(quota / period))
    return cpus
