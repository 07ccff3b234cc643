"""A node is lost, or the operator is down. An outage takes the whole cluster, so several scenarios share each.

A scenario is a generator. It yields once when it is ready for the outage, and again when the outage may end.
"""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support import lifetime, rig
from support.cluster import advertise, condition, inside, labelled_pod, operator_down, save
from support.files import snapshot
from support.training import UNREACHABLE, Training

pytestmark = [pytest.mark.cluster, pytest.mark.alone]
SOURCE, SLICE = {"claimName": "training", "settle": "0s"}, "nvidia.com/mig-2g.20gb"


def advance(*scenarios):
    """Side by side. Returns how many have ended."""
    with ThreadPoolExecutor(len(scenarios)) as pool:
        return sum(pool.map(lambda scenario: next(scenario, True) is True, scenarios))


@contextmanager
def n2_lost():
    lifetime.script("node.sh", "kill", "n2")
    try:
        yield
    finally:
        lifetime.script("node.sh", "start", "n2")
        inside("kubectl", "wait", "--for=condition=Ready", "node/n2", "--timeout=120s")
        inside("kubectl", "rollout", "status", "-nmilepost-system", "deployment/milepost-webhook")


def test_the_loss_of_a_node(new_team):
    trainings = training_moves_to_the_other_node(new_team()), training_loses_a_local_disk(new_team())
    advance(*trainings)
    advance(workers := an_indexed_job_loses_a_worker(new_team()))  # last, since they do not wait
    with n2_lost():
        advance(*trainings, workers)
    assert advance(*trainings, workers) == 3


def test_the_operator_being_down(new_team):
    makers = training_is_evicted_and_loses_its_volume, a_read_write_once_volume_follows_its_trainer, a_policy_is_deleted
    advance(*(scenarios := [make(new_team()) for make in makers]))
    with operator_down():
        advance(*scenarios)
    assert advance(*scenarios) == 3


def training_moves_to_the_other_node(team):
    training = Training(team)
    training.start()
    [lost] = (pod["metadata"]["name"] for pod in training.pods() if pod["spec"]["nodeName"] == "n2")
    yield
    training.check_finishes(resumed_from=15)
    assert [pod["metadata"]["name"] for pod in training.pods() if pod["spec"]["nodeName"] == "n2"] == [lost]
    assert training.recovery()["checkpoint"]["step"] == 15
    yield


def training_loses_a_local_disk(team):
    training = Training(team, on_local_disks=True)
    training.start()
    training.wait_until_stored(15)
    [_, drain] = training.pods()[0]["spec"]["initContainers"]
    assert drain["restartPolicy"] == "Always" and not any("nvidia" in name for name in drain["resources"]["limits"])
    shards = [[path.name for path in disk.glob("run/step-15/*.distcp")] for disk in training.disks]
    assert sorted(shards) == [["__0_0.distcp"], ["__1_0.distcp"]]
    kept = training.disks[0] / "run/step-15" / shards[0][0]
    inode = kept.stat().st_ino
    yield
    shutil.rmtree(training.disks[1] / "run")
    shutil.rmtree(training.disks[1] / ".run.milepost")
    yield
    training.check_finishes(resumed_from=15)
    assert kept.stat().st_ino == inode
    training.wait_until_stored(30)  # which only sidecars that outlived their trainers can have done
    assert training.recovery()["checkpoint"]["step"] == 15


def an_indexed_job_loses_a_worker(team):
    def placements():
        pods = team.get("pods", "--selector=app.kubernetes.io/component=compress")
        return sorted((pod["spec"].get("nodeName", ""), pod["status"]["phase"]) for pod in pods)

    for node in ("n1", "n2"):
        advertise(node, SLICE, 1)  # room for one worker
    volume, target, _ = map(team.claim, ("training", "target", "scratch"))
    worker = {"parallelism": 2, "gpuResource": SLICE, "gpuWaitTimeout": "10m", "tolerations": [UNREACHABLE]}
    tiers = [{"name": name, "claimName": "scratch", "path": name} for name in ("fast", "slow")]
    team.policy(source=SOURCE | {"maxBandwidth": "200kB/s"}, tiers=tiers, worker=worker)
    raw = save(volume, 1, count=2_097_000)  # A share takes 20 s.
    rig.wait_for(lambda: placements() == [("n1", "Running"), ("n2", "Running")], "a worker on each node")
    yield
    team.event("Archived", "for the last of 2 shares")
    assert placements() == [("n1", "Succeeded"), ("n1", "Succeeded"), ("n2", "Running")]
    yield
    team.restore("back", tier="fast", target={"claimName": "target"})
    team.wait_for_places({1: "source,fast,slow"})
    team.wait("checkpointrestore/back")
    assert snapshot(target / raw.name) == snapshot(raw) and os.listdir(target) == [raw.name]
    assert team.get("checkpointrestore/back")["status"]["path"] == raw.name
    assert [job["spec"]["completions"] for job in team.get("jobs")] == [2, 2, 2] and not team.events("JobFailed")


def training_is_evicted_and_loses_its_volume(team):
    training = Training(team)
    training.start()
    training.wait_until_stored(15)
    team.wait("checkpointpolicy/run", "Synced")
    yield
    shutil.rmtree(training.volume / "run")
    team.evict(training.pods()[0])
    training.check_finishes(resumed_from=15)
    yield
    assert training.recovery()["tier"] == "durable"
    team.wait("checkpointpolicy/run")


def a_read_write_once_volume_follows_its_trainer(team):
    """The test cluster has no CSI driver, so this checks what one would act on: the nodes whose pods have the claim."""

    def nodes():
        pods = team.get("pods", "--field-selector=status.phase!=Succeeded,status.phase!=Failed")
        return {pod["metadata"]["labels"]["milepost.dev/role"]: pod["spec"].get("nodeName") for pod in pods}

    def trainer_on(node):
        team.apply(labelled_pod(f"on-{node}", "sleep", "999", nodeSelector={"kubernetes.io/hostname": node}))
        team.wait(f"pod/on-{node}")

    save(team.claim("training", mode="ReadWriteOnce"), 1, count=1_000_000)
    team.secret()
    spec = {"tiers": [{"name": "durable", "s3": team.bucket()}], "worker": {"gpus": 0}}
    team.policy(source=SOURCE | {"maxBandwidth": "10kB/s"}, **spec)
    trainer_on("n1")
    rig.wait_for(lambda: nodes() == dict.fromkeys(("trainer", "watcher", "worker"), "n1"), "all to be on n1")
    yield
    team.kubectl("delete", "pod/on-n1")
    trainer_on("n2")
    rig.wait_for(lambda: nodes() == {"trainer": "n2"}, "n1 to let go", 60)
    team.policy(source=SOURCE, **spec)
    yield
    team.wait_for_places({1: "source,durable"})
    rig.wait_for(lambda: nodes() == {"trainer": "n2", "watcher": "n2"}, "the workers to end")
    workers = team.get("pods", "--selector=milepost.dev/role=worker")
    assert {pod["spec"]["nodeName"] for pod in workers} == {"n2"}, json.dumps(workers)


def a_policy_is_deleted(team):
    save(volume := team.claim("training"), 1)
    scratch = team.claim("scratch")
    team.policy(source=SOURCE, tiers=[{"name": "fast", "claimName": "scratch", "path": "fast"}], worker={"gpus": 0})
    team.wait_for_places({1: "source,fast"})
    before = snapshot(volume), snapshot(scratch)
    team.plugin("status", "--check")
    yield
    assert "the operator is not running" in team.why_not_safe()
    # The watcher would wait for a minute.
    team.kubectl("patch", "lease/milepost-operator", "--type=merge", "-p", '{"spec": {"leaseDurationSeconds": 1}}')
    assert team.wait_for_failure("checkpointpolicy/run", "the operator is not running")["reason"] == "OperatorDown"
    assert condition(team.get("checkpointpolicy/run"), "Synced")["status"] == "False"
    team.kubectl("delete", "checkpointpolicy/run", "--timeout=60s")
    rig.wait_for(lambda: not team.get("milepost,jobs,deployments,leases"), "all that it owned to go")
    yield
    assert (snapshot(volume), snapshot(scratch)) == before
