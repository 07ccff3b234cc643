"""What the webhook adds to a training pod."""

from milepost_operator.webhook.injection import Injection
from support.cluster import labelled_pod
from support.effective import policy_in_cluster


def inject(pod, **worker):
    injection = Injection(pod, policy_in_cluster(worker=worker))
    return injection.apply(["training"])["spec"], injection.warnings


def test_resume_has_the_trainers_user_and_none_of_its_privileges():
    pod = labelled_pod("pod", "train", securityContext={"runAsGroup": 7}, restartPolicy="Never")
    [trainer] = pod["spec"]["containers"]
    trainer["securityContext"] = {"runAsUser": 0, "privileged": True, "capabilities": {"add": ["IPC_LOCK", "FOWNER"]}}
    hardened = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True}
    assert inject(pod, runAsUser=5)[0]["initContainers"][0]["securityContext"] == {
        "runAsUser": 0,
        "capabilities": {"add": ["FOWNER"]},
        **hardened,
    }

    del trainer["securityContext"]
    spec, warnings = inject(pod, runAsUser=5)
    assert (
        spec["initContainers"][0]["securityContext"] == {"runAsUser": 5, "runAsGroup": 7, **hardened} and not warnings
    )
    assert "resumes as user 1000" in inject(pod)[1][0]


def test_a_claim_that_the_trainer_has_part_of_is_mounted_whole_from_the_same_volume():
    pod = labelled_pod("pod", "train", initContainers=[{"name": "chown"}])
    pod["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "run"
    pod["spec"]["containers"].insert(0, {"name": "proxy"})
    spec, _ = inject(pod)
    own, resume, _ = spec["initContainers"]
    assert own == {"name": "chown"} and spec["containers"][0] == {"name": "proxy"}
    assert {"name": "data", "mountPath": "/milepost/volumes/training"} in resume["volumeMounts"]
    assert sum("persistentVolumeClaim" in volume for volume in spec["volumes"]) == 1
