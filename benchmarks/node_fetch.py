"""Compares what a node-local resume fetches with what real frameworks then load, on 4 nodes of 2 CPU ranks each."""

import argparse
import json
import shutil
import tempfile
from itertools import cycle
from pathlib import Path
from subprocess import DEVNULL

from click.testing import CliRunner

from milepost.cli import milepost
from support.node_fetches import TIERS, counting_reads, leave_only_in_the_last_tier, loaders
from support.nodes import CUSTOM, Job, save

NODES = 4
CASES = ["fsdp", "hsdp", "ddp", "fsdp-pipeline", "zero-2", "zero-3", "megatron", "megatron-pipeline", "fsdp-resized"]


def cli(*arguments):
    result = CliRunner().invoke(milepost, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def measure(case, run, root):
    job = Job(root, cli, NODES)

    def resume(fetch, label, count=NODES, loads=True):
        shutil.rmtree(job.store / "gang/fetch", ignore_errors=True)  # or it would count as a second start
        job.count = count
        job.policy({"fetch": fetch}, TIERS, compression={"algorithm": "none"})
        with counting_reads() as counts:
            pods = job.start(*(f"new-{rank}" for rank in range(count)), step=1)
        job.end(*pods)
        fetched, outcome = counts["fast"] + counts["last"], ""
        if loads:
            result = run(case, "load", pods)
            outcome = result.get("error", "").strip().rpartition("\n")[2][:150]
            if not outcome:
                assert all(found == wanted for found, wanted in zip(result["digests"], cycle(saved["digests"])))
                outcome = f"loaded {result['loaded'] / 1e6:.1f} MB: {fetched / result['loaded']:.2f}"
        figures = f"fetched {fetched / 1e6:.1f} MB, {counts['last'] / 1e6:.1f} from the last tier"
        print(f"{case}, {fetch}{label}: {figures}, {counts['indexes']} indexes; {outcome}", flush=True)
        for pod in pods:
            shutil.rmtree(pod.directory.parent)

    job.policy({}, TIERS, compression={"algorithm": "none"})
    saved = run(case, "save", pods := job.start())
    job.end(*pods)
    assert "error" not in saved and job.steps() == [1], (saved, [pod.said for pod in pods])
    if case == "fsdp-resized":
        for count in (3, 6):
            resume("Needed", f", on {count} nodes", count)
        return
    resume("All", "", loads=False)
    resume("Own", "")
    resume("Needed", "")
    leave_only_in_the_last_tier(job)
    resume("Needed", ", only in the last tier", loads=False)


def count_indexes(root, count):
    """Simulated nodes, each a thread with one small file of its own."""
    job = Job(root, cli, count)
    job.set_timing(poll=2, busy_poll=2, idle_poll=30, prune=1000)
    job.policy(CUSTOM)
    save(pods := job.start(), 1)
    job.end(*pods)
    for fetch in ("Own", "Needed"):
        job.policy(CUSTOM | {"fetch": fetch})
        with counting_reads() as counts:
            pods = job.start(*(f"{fetch}-{rank}" for rank in range(count)), step=1)
        job.end(*pods)
        print(f"{count} nodes, {fetch}: {counts['indexes']} indexes", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--width", type=int, default=2048, help="of each of the model's 8 layers")
    parser.add_argument("--indexes", type=int, metavar="NODES", help="only count the indexes that so many nodes read")
    options = parser.parse_args()
    if options.indexes:
        with tempfile.TemporaryDirectory() as root:
            count_indexes(Path(root), options.indexes)
        parser.exit()
    with loaders(options.width, stderr=DEVNULL) as run:
        for case in options.cases:
            with tempfile.TemporaryDirectory() as root:
                measure(case, run, Path(root))
