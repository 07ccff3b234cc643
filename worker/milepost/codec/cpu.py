"""The CPU back end."""

import os

import numpy as np

from milepost.codec.base import Backend, Lane
from milepost.codec.block import BLOCK_BYTES
from milepost.codec.cpu_lane import CpuLane
from milepost.codec.helper_lane import HelperLane
from milepost.errors import Invalid

_FRAME_BYTES = {"zstd": 256 << 10, "deflate": 64 << 10, "none": BLOCK_BYTES}


class CpuBackend(Backend):
    """Codes on CPUs: lane 0 in this process, and on Linux every other lane in a helper process."""

    device = "cpu"
    batch_bytes = BLOCK_BYTES

    def __init__(self, threads: int, why: str | None = None) -> None:
        super().__init__()
        self.lane_count = threads
        self.description = f"{threads} CPU thread{'s' * (threads > 1)}" + (f" ({why})" if why else "")

    def framing(self, algorithm: str) -> tuple[str, int]:
        if algorithm == "ans":
            raise Invalid(f"ans runs only on a GPU, and this is running on {self.description}; use algorithm auto")
        chosen = "zstd" if algorithm == "auto" else algorithm
        return chosen, _FRAME_BYTES[chosen]

    def _new_lane(self, number: int) -> Lane:
        if number and hasattr(os, "memfd_create"):
            return HelperLane(self.buffer_bytes)
        return CpuLane(np.empty(2 * self.buffer_bytes, np.uint8).data)
