"""The tests' side of `trainers.serve`, which trains with the real frameworks in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def start(script):
    command = [sys.executable, "-P", Path(__file__).with_name(script)]
    return subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def train(server, name, ranks, request):
    """It must end as it was asked to: killed at `die_at`, or else finished."""
    print(json.dumps([name, ranks, request]), file=server.stdin, flush=True)
    outcome = json.loads(next(line for line in server.stdout if line.startswith('"')))
    if outcome != ("killed" if request.get("die_at") else "finished"):
        pytest.fail(outcome, pytrace=False)
