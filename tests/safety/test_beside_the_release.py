"""The last release's own code, on stores that have archives with deltas, and in one gang with this tree's."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from milepost.cli.options import open_catalog
from milepost.format import keys
from support import rig
from support.files import save_weights, snapshot
from support.fine_tune import FineTune
from support.nodes import CUSTOM, files_of, save
from support.policies import Run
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
def root(tmp_path_factory):
    """A directory with the release's `worker/`."""
    export = subprocess.run(["git", "-C", rig.REPOSITORY, "archive", RELEASE, "worker"], capture_output=True)
    if export.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which a shallow clone lacks")
    subprocess.run(["tar", "-x", "-C", root := tmp_path_factory.mktemp("release")], input=export.stdout, check=True)
    return root


@pytest.fixture(scope="module")
def release(root):
    """Runs Python with the release's package in place of this tree's."""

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


class EitherPod:
    """A pod's init container, of the release or of this tree."""

    def __init__(self, home, package, rank, *options, **variables):
        self.name, self._home, self._options = f"pod-{time.time_ns()}", home, ["-f", home / "policy.yaml", *options]
        self.ticket = home / f"{self.name}.ticket"
        identity = {"MILEPOST_MEMBER": f"job++r{rank}+{self.name}", "MILEPOST_POD": self.name}
        paths = {"PYTHONPATH": str(package / "worker"), "MILEPOST_TICKET_FILE": str(self.ticket)}
        self._environment = os.environ | identity | paths | variables
        self.init = self.run("milepost", "resume", *self._options)

    def run(self, *arguments):
        command = [sys.executable, "-m", *arguments]
        return subprocess.Popen(command, env=self._environment, cwd=self._home, stdout=subprocess.PIPE, text=True)

    def drain(self):
        sidecar = self.run("milepost", "drain", *self._options)
        assert "draining" in sidecar.stdout.readline()
        return sidecar


@pytest.mark.parametrize("first", ["release", "this tree", "this tree, which is killed"])
def test_a_gang_of_both_restores_once_to_a_shared_volume(tmp_path, cli, root, first):
    (run := Run(tmp_path, cli)).policy(source=CUSTOM, fast=None)
    for number in range(4):
        save_weights(run.source / f"step-1/{number}.safetensors", 8 << 20, seed=number)
    (run.source / "step-1/DONE").touch()
    run("sync")
    original = snapshot(run.source / "step-1")
    shutil.rmtree(run.source / "step-1")
    run.policy(source=CUSTOM, fast={"path": "fast", "maxBandwidth": "8MB/s"})
    pods = [EitherPod(tmp_path, root if first == "release" else rig.REPOSITORY, 0)]
    rig.wait_for(lambda: list(tmp_path.glob(".run.milepost/staging/**/*.safetensors")), "the restore to begin")
    pods += [EitherPod(tmp_path, package, rank) for rank, package in enumerate((root, rig.REPOSITORY), 1)]
    if first.endswith("killed"):
        (leader := pods.pop(0).init).kill()
        leader.communicate()
    logs = [pod.init.communicate()[0] for pod in pods]
    assert [pod.init.returncode for pod in pods] == [0] * len(pods) and snapshot(run.source / "step-1") == original
    assert sum("restored" in log for log in logs) == len(os.listdir(tmp_path / ".run.milepost/starts")) == 1


def test_a_gang_of_both_drains_and_resumes_on_local_volumes(node_job, root):
    def start(*packages):
        pods = []
        for rank, package in enumerate(packages):
            (disk := node_job.root / f"disk-{rank}").mkdir(exist_ok=True)
            pods.append(pod := EitherPod(node_job.root, package, rank, f"--mount=nvme={disk}", MILEPOST_NODES="2"))
            pod.directory = disk / "run"
            assert pod.init.communicate()[0] and pod.init.returncode == 0
        return pods

    node_job.policy(CUSTOM)
    for step, packages in enumerate([(root, rig.REPOSITORY), (rig.REPOSITORY, root)], 1):
        pods = start(*packages)
        sidecars = [pod.drain() for pod in pods]
        original = save(pods, step)
        for sidecar in sidecars:
            sidecar.terminate()
        assert [(sidecar.communicate(), sidecar.returncode)[1] for sidecar in sidecars] == [0, 0]
    assert [files_of(pod.directory / "step-2") for pod in start(root, rig.REPOSITORY)] == [original] * 2
    assert node_job.steps() == [1, 2] and len(list(node_job.store.glob("gang/starts/*.decision.json"))) == 3
