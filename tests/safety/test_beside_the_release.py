"""The last release's own code, run on stores in which this tree has written archives with deltas."""

import os
import subprocess
import sys
import time

import pytest

from milepost.cli.options import open_catalog
from milepost.format import keys
from support import rig
from support.fine_tune import FineTune
from support.runs import contents

pytestmark = pytest.mark.long
RELEASE = "7942c3a"
# What the release does with a store that it has opened before the marker moved. None of this reads the marker.
_GOES_ON = """
import sys, time
from pathlib import Path
from milepost.archive import litter, removal
from milepost.archive.catalog import Catalog
from milepost.stores.directory import DirectoryStore

catalog = Catalog(DirectoryStore(Path(sys.argv[1])))
for id_, copy in catalog.scan().copies.items():
    removal.delete(catalog, id_, copy.manifest)
litter.sweep(catalog, time.time() + 86400)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs Python with the release's package in place of this tree's."""
    export = subprocess.run(["git", "-C", rig.REPOSITORY, "archive", RELEASE, "worker"], capture_output=True)
    if export.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which a shallow clone lacks")
    subprocess.run(["tar", "-x", "-C", root := tmp_path_factory.mktemp("release")], input=export.stdout, check=True)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(root / "worker")}
        return subprocess.run([sys.executable, *arguments], env=environment, cwd=root, capture_output=True, text=True)

    assert str(root) in python("-c", "import milepost; print(milepost.__file__)").stdout
    return python


@pytest.fixture
def run(tmp_path, cli, release):
    """The release has archived step 1. Steps 3 and 4 need the packs of step 2, which has been deleted."""
    run = FineTune(tmp_path, cli)
    run.policy(spec={}, fast=None)
    run.save(1)
    assert release("-m", "milepost", "sync", "-f", run.file).returncode == 0
    run.policy({"last": 1}, fast=None)
    run.train(2, 3, 4)
    cli("delete", run.root / "fast", "--step=2")
    run.policy({"last": 1}, spec={}, fast={"last": 1})
    return run


def test_the_release_refuses_the_store_and_changes_nothing(run, release):
    before, store, save = contents(run.root / "fast"), run.root / "fast", run.save(5)
    for command in (
        ["sync", "-f", run.file],
        ["archive", save, store],
        ["delete", store, "--step=1"],
        ["adopt", store],
    ):
        result = release("-m", "milepost", *command)
        assert result.returncode and "format version 2; upgrade Milepost" in result.stderr, result
    assert contents(store) == before and sorted(os.listdir(run.source)) == ["step-4", "step-5"]


def test_a_worker_that_began_before_the_marker_moved_deletes_nothing_that_is_needed(run, release):
    assert release("-c", _GOES_ON, run.root / "fast").returncode == 0
    run.check(run.root / "fast", 3, 4)


def test_nor_does_one_that_has_written_the_old_marker_back(run, release):
    catalog = open_catalog(str(store := run.root / "fast"))
    catalog.store.put(keys.MARKER, catalog.require().replace(format=1).sealed())
    for path in store.rglob("*"):
        os.utime(path, (time.time() - 86400,) * 2)
    run.save(5)
    result = release("-m", "milepost", "sync", "-f", run.file)
    assert "archive step-5" in result.stdout and "prune step-1" in result.stdout, result
    run.check(store, 3, 4, 5)
    run.policy(fast=None)
    run.train(6)
    assert catalog.require().format == 2
