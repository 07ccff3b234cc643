"""Nothing that was released may go. README.md says what is pinned, and what to do when this fails."""

import os
import subprocess
import sys

from support import rig
from surface.tree import Tree


def test_nothing_that_was_released_has_gone():
    # In a process of its own, because the collectors fork, and change the environment and the metrics' registry.
    command = [sys.executable, "-m", "surface", *([] if Tree.helm().exists() else ["--skip=rendered"])]
    environment = os.environ | {"PYTHONPATH": str(rig.REPOSITORY / "tests")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rig.tool("helm/bin/helm")  # Without Helm the rest has been checked, but the test must not count as passed.
