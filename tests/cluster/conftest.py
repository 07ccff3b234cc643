import itertools
import shutil
import subprocess
from pathlib import Path

import pytest

from support import rig
from support.cluster import INSTALL, SMALL_VOLUME, VOLUMES, Team, create_namespace, inside

_numbers = itertools.count(1)


def _script(name, *arguments):
    subprocess.run([rig.SCRIPTS / name, *arguments], check=True, stdin=subprocess.DEVNULL)


def _clear():
    _script("down.sh")
    if SMALL_VOLUME.is_mount():
        subprocess.run(["umount", SMALL_VOLUME], check=True)
    shutil.rmtree(VOLUMES, ignore_errors=True)


@pytest.fixture(scope="package")
def cluster():
    """Two nodes, with the Dockerfile's images and the chart installed."""
    rig.require_root()
    if not (Path("/etc/debian_version").exists() and Path("/sys/fs/cgroup/memory").is_dir()):
        rig.unavailable("the test cluster needs Debian and cgroup v1")
    rig.tool("k8s/bin/kubelet")
    for images in ("tiny", "base", "milepost"):
        _script("image.sh", images)
    _clear()
    try:
        # Mounted before the nodes start, since each takes a copy of the mount table.
        SMALL_VOLUME.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", SMALL_VOLUME], check=True)
        _script("up.sh", "2")
        for image in ("milepost-slim", "milepost-gpu"):
            _script("load.sh", image)
        create_namespace("milepost-system")
        inside("helm", *INSTALL)
        yield
    finally:
        _clear()


@pytest.fixture
def team(cluster):
    team = Team(f"team-{next(_numbers)}")
    yield team
    # pytest shows this only when the test has failed.
    print(team.kubectl("get", "milepost,jobs,pods,events", "-owide", check=False).stdout)
    print(team.kubectl("logs", "--selector=app.kubernetes.io/managed-by=milepost", "--prefix", check=False).stdout)
    print(
        inside("kubectl", "logs", "-nmilepost-system", "deployment/milepost-operator", "--tail=40", check=False).stdout
    )
    team.kubectl("delete", "checkpointpolicies,checkpointrestores", "--all", check=False)
