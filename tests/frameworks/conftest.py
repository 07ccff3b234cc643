import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def trainers():
    """One process for all the tests, since importing the frameworks takes longer than training with them."""
    script = Path(__file__).parents[1] / "support/trainers.py"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", script], text=True, **pipes) as server:
        yield server
