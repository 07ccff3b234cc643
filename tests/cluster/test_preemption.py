"""A labelled Job of two pods is disrupted in each way, and finishes as if it had not been.

For the long tests, test_outages.py and test_recovery.py also have an eviction, a half-written save and a lost claim.
"""

import re
import shutil

import pytest

from support import rig
from support.cluster import RESTRICTED, advertise
from support.training import Training

pytestmark = pytest.mark.cluster
MIG = "nvidia.com/mig-1g.10gb"


def test_preemption_by_a_pod_of_higher_priority(team):
    for node in ("n1", "n2"):
        advertise(node, MIG, 1)
    # Nothing would be archived for an hour, and then only on a GPU that there is none of.
    source = {"claimName": "training", "path": "run", "settle": "1h"}
    training = Training(team, source=source, worker={"gpus": 8, "gpuWaitTimeout": "1h"})
    training.start(limits={MIG: 1})
    resume = training.pods()[0]["spec"]["initContainers"][0]
    assert (resume["image"], resume["resources"]["limits"]) == ("localhost/milepost:gpu", {MIG: "1"})
    assert not team.places()

    priority = {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "urgent"},
        "value": 1000,
    }
    container = {"name": "urgent", "image": "localhost/pause:dev", "resources": {"limits": {MIG: 1}}}
    spec = {"priorityClassName": "urgent", "containers": [container | {"securityContext": RESTRICTED}]}
    # With a choice of nodes, the scheduler may preempt on both, and then the ranks make one more save together.
    spec["nodeSelector"] = {"kubernetes.io/hostname": "n2"}
    team.apply(priority)
    team.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "urgent"}, "spec": spec})
    team.wait("pod/urgent")
    training.wait_until_stored(15)
    assert team.event("Archived").startswith("archive step-15 to durable: training was disrupted")

    team.kubectl("delete", "pod/urgent")
    training.check_finishes(resumed_from=15)
    recovery = training.recovery()
    assert (recovery["cause"]["reason"], recovery["checkpoint"]["step"]) == ("PreemptionByScheduler", 15)
    event = team.event("Recovered")
    assert re.fullmatch(
        r"training resumes from step-15, already in the source, after [\d.]+ s; cause: Preempt\w+", event
    )
    assert team.places() == {15: "source,durable"}


@pytest.mark.long
def test_eviction(team):
    training = Training(team)
    training.start()
    team.evict(training.pods()[0])
    training.check_finishes(resumed_from=15)
    assert training.recovery()["cause"]["reason"] == "EvictionByEvictionAPI"


def test_suspend_and_unsuspend_while_the_old_pods_are_still_saving(team):
    def is_waiting(pod):
        options = pod["metadata"]["name"], "--container=milepost-resume"
        return (
            pod["status"]["phase"] == "Pending"
            and "waiting for train-" in team.kubectl("logs", *options, check=False).stdout
        )

    training = Training(team)
    training.start()
    with training.last_save_held():
        training.suspend(True)
        team.event("TrainingDisrupted")
        training.suspend(False)
        rig.wait_for(lambda: any(map(is_waiting, training.pods())), "a new pod to wait for the old ones")
    training.check_finishes(resumed_from=17)
    recovery = training.recovery()
    assert (recovery["cause"]["reason"], recovery.get("movedAside")) == ("Suspended", None)


@pytest.mark.long
def test_a_kill_in_the_middle_of_a_save(team):
    training = Training(team)
    training.start(interrupt="die")
    training.check_finishes(resumed_from=15)
    assert training.recovery()["cause"]["reason"] == "Failed"
    team.event("Recovered", "moved aside step-20")
    assert len(list(training.volume.glob(".run.milepost/aside/*/step-20/*.distcp"))) == 2


@pytest.mark.long
def test_a_wiped_volume(team):
    training = Training(team)
    training.start()
    training.suspend(True)
    training.wait_until_stored(17)
    rig.wait_for(lambda: not training.pods(), "the pods to go")
    team.wait("checkpointpolicy/run", "Synced")
    team.kubectl("delete", "persistentvolumeclaim/training", "--timeout=90s")
    shutil.rmtree(training.volume)
    team.claim("training")
    training.suspend(False)
    training.check_finishes(resumed_from=17)
    assert training.recovery()["tier"] == "durable"
    assert "step-17, restored from durable" in team.event("Recovered")
