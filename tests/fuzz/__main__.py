"""Runs the targets under atheris, one process after another: `PYTHONPATH=tests python -m fuzz`."""

import argparse
import hashlib
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["milepost.tensorfiles", "milepost.archive", "milepost.codec"]):
    from fuzz.targets import HERE, TARGETS

from milepost.workspace.directory import remove


def fuzz(name, seconds, scratch):
    """Goes on after an exception, and keeps one input for each line that raised. libFuzzer keeps hangs and aborts."""
    target, findings, work = TARGETS[name], HERE / "findings" / name, scratch / "work"
    for directory in (findings, scratch / "corpus"):
        directory.mkdir(parents=True, exist_ok=True)
    executions, faults, deadline = 0, set(), time.process_time() + seconds

    def execute(data):
        nonlocal executions
        executions += 1
        try:
            target.run(data, work)
        except Exception as error:
            remove(work)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (fault := (type(error), frame.filename, frame.lineno)) not in faults:
                faults.add(fault)
                (findings / hashlib.sha256(data).hexdigest()[:8]).write_bytes(data)
                traceback.print_exception(error, limit=-4)
        if time.process_time() > deadline:  # libFuzzer's own limit is wall time, which a busy machine would shorten.
            print(f"{name}: {executions:,} executions, {len(faults)} faults", flush=True)
            os._exit(bool(faults))

    def mutate(data, longest, seed):
        return atheris.Mutate(data, longest) if seed % 3 == 0 else target.mutate(data, random.Random(seed))[:longest]

    options = [f"-artifact_prefix={findings}/", "-timeout=60", "-report_slow_units=60", "-rss_limit_mb=2048"]
    corpora = map(str, (scratch / "corpus", HERE / "seeds" / name, findings))
    atheris.Setup([sys.argv[0], *options, "-max_len=8192", "-verbosity=0", *corpora], execute, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=45, help="of CPU time, for each target")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.targets) - TARGETS.keys():
        parser.error(f"there is no target {unknown.pop()}")
    if given.scratch:
        fuzz(*given.targets, given.seconds, given.scratch)
    failed = []
    for name in given.targets or TARGETS:
        # In memory where possible, since every restore syncs its files.
        with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as scratch:
            command = [sys.executable, "-m", "fuzz", name, f"--seconds={given.seconds}", f"--scratch={scratch}"]
            failed += [name] * bool(subprocess.run(command).returncode)
    sys.exit(f"failed: {', '.join(failed)}; the inputs are in {HERE / 'findings'}" if failed else 0)


main()
