"""The compiled core: the hot loops in C, which run without the GIL. Installing Milepost builds it if it can."""

import ctypes
import logging
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

PATH = Path(__file__).with_name("libcore.abi3.so")
# Each function's result, and then its parameters.
_SIGNATURES = {
    "milepost_scratch_bytes": (c_size_t,),
    "milepost_encode": (c_int, c_void_p, c_void_p, c_size_t, c_void_p),
    "milepost_decode": (c_int, c_void_p, c_void_p, c_size_t),
    "milepost_encode_files": (c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_int, c_void_p),
    "milepost_decode_files": (c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_int, c_int64, c_void_p),
    "milepost_compare": (None, c_void_p, c_size_t, c_void_p),
    "milepost_measure": (None, c_void_p, c_size_t, c_void_p, c_size_t, c_size_t),
    "milepost_read_to_gpu": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_int64),
    "milepost_write_from_gpu": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_int64),
    "milepost_copy_mirror": (c_int, c_void_p, c_void_p, c_size_t, c_int),
    "milepost_map_aligned": (c_void_p, c_int, c_size_t),
    "milepost_unmap": (None, c_void_p, c_size_t),
    "milepost_make_huge": (c_bool, c_void_p, c_size_t, c_size_t, c_size_t),
    "milepost_transfer_socket": (c_size_t, c_bool, c_int, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p, c_void_p),
}


@cache
def load_core(path: Path = PATH) -> ctypes.CDLL | None:
    """The core, or None with a warning if it is missing or does not load."""
    try:
        core = ctypes.CDLL(str(path))
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(core, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError):
        warn_without_core("is damaged, or is for another kind of machine" if path.exists() else "is missing")
        return None
    return core


def warn_without_core(cause: str) -> None:
    logging.getLogger("milepost").warning(
        "Milepost is using NumPy, which is several times slower, since its compiled core %s. To build the core, have a "
        "working C compiler as `cc` or $CC, and repeat `pip install` with --force-reinstall --no-deps --no-cache-dir.",
        cause,
    )
