"""Drives the real loaders of `loaders_on_nodes.py`, and counts what a node-local resume reads from its tiers."""

import json
import shutil
import sys
from collections import Counter
from contextlib import contextmanager
from subprocess import PIPE, Popen
from unittest.mock import patch

from milepost.stores.directory import DirectoryStore
from support import rig

TIERS = [{"name": "fast", "path": "fast"}, {"name": "last", "path": "last"}]


@contextmanager
def loaders(width, stderr=None):
    """Yields a function that has the pods' ranks save or load."""
    script = rig.REPOSITORY / "tests/support/loaders_on_nodes.py"
    with Popen([sys.executable, "-P", script], stdin=PIPE, stdout=PIPE, stderr=stderr, text=True) as server:

        def run(case, verb, pods):
            print(json.dumps([case, verb, [str(pod.directory) for pod in pods], width]), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


@contextmanager
def counting_reads():
    """Yields the bytes of packs, indexes and shared data that are read, by tier. `indexes` is how many were read."""
    reads, reading, get = [], DirectoryStore.reading, DirectoryStore.get

    def counted_reading(store, key, offset, length):
        reads.append((store.url, key, length))
        return reading(store, key, offset, length)

    def counted_get(store, key):
        reads.append((store.url, key, len(data := get(store, key))))
        return data

    counts = Counter()
    with patch.object(DirectoryStore, "reading", counted_reading), patch.object(DirectoryStore, "get", counted_get):
        yield counts
    for url, key, length in reads:
        if key.startswith(("data/", "gang/fetch/")):
            counts[url.rpartition("/")[2]] += length
            counts["indexes"] += "index" in key


def leave_only_in_the_last_tier(job):
    job.cli("sync", "-f", job.file)
    for name in ("manifests", "data", "receipts", "cache"):
        shutil.rmtree(job.store / name, ignore_errors=True)
