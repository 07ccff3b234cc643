"""A trainer with a local volume that restarts in its old pod. The pod's containers are the real commands."""

import json
import os
import subprocess
import sys

import pytest

from support import rig
from support.commands import Command
from support.nodes import CUSTOM, save, shard

pytestmark = pytest.mark.slow


class Containers:
    def __init__(self, job, rank):
        self.directory, self._log = job.root / f"disk-{rank}/run", job.root / f"pod-{rank}.log"
        self.directory.parent.mkdir()
        self._options = ["-f", job.file, "--mount", f"nvme={self.directory.parent}"]
        ticket, identity = str(job.root / f"ticket-{rank}"), {"MILEPOST_MEMBER": f"job++r{rank}+id{rank}"}
        ours = {"MILEPOST_POD": f"pod-{rank}", "MILEPOST_NODES": str(job.count), "MILEPOST_TICKET_FILE": ticket}
        self._ours, self._trainers = os.environ | identity | ours, os.environ | {"MILEPOST_HANDOVER_FILE": ticket}
        assert Command("resume", *self._options, env=self._ours, log=self._log).wait() == 0
        self.start_sidecar()

    def start_sidecar(self):
        self.sidecar = Command("drain", *self._options, env=self._ours, log=self._log)

    def launch(self, *trainer):
        trainer = trainer or ("printenv", "MILEPOST_RESUME_PATH")
        command = [sys.executable, "-m", "milepost", "exec", *self._options, "--", *map(str, trainer)]
        return subprocess.Popen(command, env=self._trainers, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def start(node_job):
    def start(count):
        node_job.count = count
        pods.extend(Containers(node_job, rank) for rank in range(count))
        assert relaunch(pods) == [""] * count
        return pods

    node_job.policy(CUSTOM | {"settle": "1h"})
    pods = []
    yield start
    for pod in pods:
        pod.sidecar.kill()
        pod.sidecar.wait()


def relaunch(pods):
    return [os.path.basename(trainer.communicate()[0].strip()) for trainer in [pod.launch() for pod in pods]]


def test_all_ranks_get_the_last_whole_save_and_go_on_draining(node_job, start):
    pods = start(2)
    save(pods, 1)
    shard(pods[1], 2, 1)
    first = pods[1].launch()
    assert "waiting for the sidecar" in first.stderr.readline()
    assert relaunch(pods[:1]) == ["step-1"] and first.communicate()[0].endswith("step-1\n")
    for pod in pods:
        assert os.listdir(pod.directory) == ["step-1"] and len(os.listdir(pod.directory / "step-1")) == 3
    save(pods, 2)
    for pod in pods:
        pod.sidecar.terminate()
    assert [pod.sidecar.wait() for pod in pods] == [0, 0] and node_job.steps() == [1, 2]


@pytest.mark.long
def test_a_resume_that_fails_fails_the_launch_and_is_tried_again_also_by_a_new_sidecar(node_job, start, cli):
    [pod] = pods = start(1)
    save(pods, 1)
    assert relaunch(pods) == ["step-1"]
    (pod.directory / "step-1/rank-0.safetensors").unlink()
    node_job.store.rename(node_job.root / "unmounted")
    assert "has disappeared" in (trainer := pod.launch()).communicate()[1] and trainer.returncode == 1
    (node_job.root / "unmounted").rename(node_job.store)
    pod.sidecar.kill()
    pod.sidecar.wait()
    pod.start_sidecar()
    assert relaunch(pods) == ["step-1"] and (pod.directory / "step-1/rank-0.safetensors").exists()


@pytest.mark.long
def test_ranks_that_save_fast_to_their_own_disks_load_that_after_a_restart(node_job, start):
    def train():
        # As in a pod, each rank finds its own disk at the same path.
        script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        trainer = [sys.executable, "-P", rig.REPOSITORY / "tests/support/fast_on_nodes.py", node_job.root]
        mounted = (["unshare", "-m", "sh", "-c", script, "sh", pod.directory, node_job.root / "run"] for pod in pods)
        ranks = [
            pod.launch(*prefix, *trainer, rank) for rank, (pod, prefix) in enumerate(zip(pods, mounted, strict=True))
        ]
        outputs = [rank.communicate() for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0], outputs
        return [out.strip() for out, _ in outputs]

    rig.require_root()
    (node_job.root / "run").mkdir()
    node_job.policy({"settle": "1h"}, trainer={"fastSave": True})
    pods = start(2)
    assert train() == ["saved"] * 2
    [report] = json.loads((pods[0].directory.with_name(".run.milepost") / "trainer/saves.json").read_text())
    assert report["inBackground"] and train() == ["loaded"] * 2 and node_job.steps() == [1]
