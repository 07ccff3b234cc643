"""The command and the environment that start another Python process which can import Milepost."""

import os
import sys

LOADER = "ld.so"


def python_command() -> list[str]:
    """The command for this Python. A copy of it in a trainer's image is run by its own C library's loader."""
    directory = os.path.dirname(sys.executable)
    loader = os.path.join(directory, LOADER)
    is_copied = os.path.exists(f"{sys.executable}._pth") and os.path.exists(loader)
    return [*([loader, "--library-path", directory] if is_copied else []), sys.executable, "-P"]


def python_environment() -> dict[str, str]:
    return os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
