"""What the API server makes of labelled pods. Only the Job's controller is here, so the others' labels are given."""

import json

import pytest
import yaml

from milepost.policy.models import Policy
from milepost.resume.membership import Member
from support import rig
from support.cluster import RESTRICTED, labelled_pod
from support.policies import policy_document

pytestmark = pytest.mark.cluster
SPEC = {"source": {"claimName": "training"}, "tiers": [{"name": "fast", "claimName": "scratch", "path": "fast"}]}


def example(name):
    return list(yaml.safe_load_all((rig.REPOSITORY / f"examples/kubernetes-{name}.yaml").read_text()))


def job_labels(rank, attempt, name="llama-70b"):
    return {"batch.kubernetes.io/job-name": name, "batch.kubernetes.io/job-completion-index": str(rank)}


def jobset_labels(rank, attempt):
    own = {"jobset-name": "llama-70b", "replicatedjob-name": "node", "job-index": "0", "restart-attempt": str(attempt)}
    return job_labels(rank, attempt, "llama-70b-node-0") | {f"jobset.sigs.k8s.io/{k}": v for k, v in own.items()}


def pytorchjob_labels(rank, attempt):
    own = {"job-name": "llama-70b", "replica-type": ("master", "worker")[rank], "replica-index": "0"}
    return {f"training.kubeflow.org/{key}": value for key, value in own.items()}


def volcano_labels(rank, attempt):
    return {"volcano.sh/job-name": "llama-70b", "volcano.sh/task-spec": "node", "volcano.sh/task-index": str(rank)}


def templates():
    """Each workload's pod template, the labels that its controller adds, and whether it asks for exec."""
    job = example("job")[0]["spec"]["template"]
    runtime, trainjob = example("trainjob")
    trained = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    trainer = trainjob["spec"]["trainer"]
    trained["spec"]["containers"][0] |= {"command": trainer["command"], "resources": trainer["resourcesPerNode"]}
    return [
        (job, job_labels, False),
        (example("jobset")[0]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"], jobset_labels, False),
        (trained, jobset_labels, True),
        (example("pytorchjob")[0]["spec"]["pytorchReplicaSpecs"]["Worker"]["template"], pytorchjob_labels, True),
        (job, volcano_labels, False),
    ]


def test_the_pods_of_each_example_get_resume_and_know_their_gang(team):
    def admitted(template, labels):
        metadata = template["metadata"] | {"name": "pod", "labels": template["metadata"]["labels"] | labels}
        containers = [container | {"securityContext": RESTRICTED} for container in template["spec"]["containers"]]
        return team.admit(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata,
                "spec": template["spec"] | {"containers": containers},
            }
        )

    def member(pod, uid):
        [value] = (v["value"] for v in pod["spec"]["containers"][0]["env"] if v["name"] == "MILEPOST_MEMBER")
        return Member.parse(value.replace("$(MILEPOST_POD_UID)", uid))

    team.claim("training")
    team.claim("scratch")
    [policy] = example("policy")
    team.apply(policy | {"spec": policy["spec"] | {"suspend": True}})
    for template, labels, wants_exec in templates():
        pods = [admitted(template, labels(*place)) for place in ((0, 0), (1, 0), (0, 0), (1, 1))]
        first, peer, successor, of_next_attempt = (member(pod, str(uid)) for uid, pod in enumerate(pods))
        assert first.job == peer.job != "" and not peer.replaces(first) and successor.replaces(first)
        assert of_next_attempt.replaces(first) == (labels is jobset_labels)

        [trainer], [*_, resume, sidecar] = pods[0]["spec"]["containers"], pods[0]["spec"]["initContainers"]
        assert resume["command"][:3] == ["milepost", "resume", "--device=auto"]
        assert resume["resources"] == trainer["resources"] and resume["resources"]["limits"]["nvidia.com/gpu"] == "8"
        assert {"name": "training", "mountPath": "/training"} in resume["volumeMounts"]
        assert "runAsUser" not in resume["securityContext"] and sidecar["restartPolicy"] == "Always"
        assert (
            ("exec" in trainer["command"]) == wants_exec == ("milepost-secret" in json.dumps(trainer["volumeMounts"]))
        )


def test_pods_that_could_not_resume_are_refused_with_the_reason(team):
    def refusal(pod):
        return team.apply(pod, check=False, dry_run="server").stderr

    assert "milepost.dev/policy=run names no CheckpointPolicy" in refusal(labelled_pod("pod", "true"))
    team.claim("training")
    team.policy(**SPEC)
    assert "; it has run" in refusal(labelled_pod("pod", "true", labels={"milepost.dev/policy": "rum"}))
    pod = labelled_pod("pod", "true")
    pod["spec"]["containers"][0]["volumeMounts"][0]["readOnly"] = True
    assert "no container can write to the claim training" in refusal(pod)
    assert "needs `command`" in refusal(labelled_pod("pod", annotations={"milepost.dev/exec": "true"}))
    assert '"true" or "false"' in refusal(labelled_pod("pod", "true", annotations={"milepost.dev/exec": "yes"}))

    on_cpus = labelled_pod("pod", "true", annotations={"milepost.dev/resume-on-gpu": "false"})
    on_cpus["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1, "memory": "1Gi"}}
    assert team.admit(on_cpus)["spec"]["initContainers"][0]["resources"]["limits"] == {"memory": "1Gi"}

    lacking_a_tier = team.apply(labelled_pod("pod", "true"), dry_run="server")
    assert "Warning: the claim scratch has no volume" in lacking_a_tier.stderr


@pytest.mark.parametrize("server_side", ["false", "true"])
def test_a_pod_gets_the_policys_uid_and_its_empty_keep_rules(team, server_side):
    for every_steps in (None, 5, None):  # kubectl treats a null differently when it creates and when it patches.
        keep = {"keep": {"last": 1, "everySteps": every_steps, "within": None}}
        manifest = policy_document({"source": SPEC["source"] | keep, "tiers": [SPEC["tiers"][0] | keep]})
        team.kubectl("apply", f"--server-side={server_side}", "-f-", input=json.dumps(manifest))
        annotations = team.admit(labelled_pod("pod", "true"))["metadata"]["annotations"]
        policy = Policy.model_validate_json(annotations["milepost.dev/policy-document"])
        expected = ["within"] if every_steps else ["within", "everySteps"]
        assert [place.keep.empty_rules for _, place in policy.spec.places()] == [expected, expected]
    assert policy.metadata.uid == team.get("checkpointpolicy/run")["metadata"]["uid"]
