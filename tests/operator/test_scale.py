"""Indexed Jobs, the chart's caps, and missed checkpoints, in orders that a real cluster does not let a test choose."""

import json
from types import SimpleNamespace

import pytest

from milepost.errors import Invalid
from milepost.nodelocal.coordination_log import SidecarReport
from milepost.policy.models import PolicySpec
from milepost.units import format_time
from milepost_operator.builders.jobs import Jobs, Work
from milepost_operator.builders.metadata import INDEX
from milepost_operator.controllers.capacity import Capacity
from milepost_operator.controllers.job_state import interpret_indexed
from milepost_operator.resources.status import InventoryReport
from milepost_operator.settings import Settings
from milepost_operator.watcher.report import RunView, count_missed
from milepost_operator.webhook.gangs import count_nodes
from support.policies import policy_document


def job_for(settings, name="run", stage="compress", gpus=0, shares=1, **worker):
    spec = {"source": {"claimName": "training"}, "tiers": [{"name": "s3", "s3": {"bucket": "b"}}], "worker": worker}
    policy = policy_document(spec, name)
    policy["metadata"] |= {"namespace": "team", "uid": "abcdef", "generation": 1}
    return Jobs(policy, PolicySpec.model_validate(spec), settings).sync(stage, 1, gpus, Work(shares=shares))


class Cluster:
    def __init__(self, **caps):
        self.settings, self.jobs = Settings(image="slim", gpu_image="gpu", **caps), {}
        self.capacity = Capacity(self, self.settings)

    def create(self, job):
        self.jobs[job["metadata"]["labels"]["milepost.dev/for-policy"]] = job

    def list(self, *_, **__):
        return list(self.jobs.values())

    def starts(self, name, *arguments, **options):
        job = job_for(self.settings, name, *arguments, **options)
        return self.capacity.create(("CheckpointPolicy", "team", name), job) is None

    def end(self, name):
        self.jobs[name]["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        self.capacity.recount()


def test_flushes_go_first_and_the_rest_in_the_order_of_their_asking_also_after_a_restart():
    cluster = Cluster(max_workers=2)
    assert cluster.starts("running", shares=5) and cluster.jobs["running"]["spec"]["parallelism"] == 2
    cluster.capacity = Capacity(cluster, cluster.settings)
    line = {"wide": {"shares": 2}, "narrow": {}, "urgent": {"stage": "flush"}}
    assert not any(cluster.starts(name, **options) for name, options in line.items())
    for ending, expected in (("running", "urgent"), ("urgent", "wide"), ("wide", "narrow")):
        cluster.end(ending)
        assert [name for name, options in line.items() if cluster.starts(name, **options)] == [expected]
        del line[expected]


def test_work_on_cpus_passes_those_that_wait_for_gpus():
    cluster = Cluster(max_workers=3, max_gpus=2)
    assert cluster.starts("running", gpus=8, shares=4)
    spec = cluster.jobs["running"]["spec"]
    assert (spec["parallelism"], spec["template"]["spec"]["containers"][0]["resources"]["limits"]) == (
        1,
        {"nvidia.com/gpu": 2},
    )
    assert not any(cluster.starts(f"gpu-{number}", gpus=1) for number in range(5))
    assert cluster.starts("cpu", stage="tier")
    cluster.end("running")
    assert [cluster.starts(f"gpu-{number}", gpus=1) for number in (2, 1, 0)] == [False, True, True]


def pod(index, phase, created=0, ended=None, result=None, scheduled=True, **metadata):
    conditions = [{"type": "PodScheduled", "status": str(scheduled), "lastTransitionTime": format_time(created)}]
    terminated = {"finishedAt": format_time(ended), "message": json.dumps(result)} if ended else {}
    statuses = [{"name": "worker", "state": {"terminated": terminated}}]
    return {
        "metadata": {"creationTimestamp": format_time(created), "annotations": {INDEX: str(index)}, **metadata},
        "status": {"phase": phase, "conditions": conditions, "containerStatuses": statuses},
    }


def state_of(*pods, condition=None):
    status = {"conditions": [{"type": condition, "status": "True"}] * bool(condition)}
    return interpret_indexed({"metadata": {"creationTimestamp": format_time(0)}, "status": status}, [*pods], 1000)[0]


def test_an_indexed_job_is_judged_by_the_newest_pod_of_each_index():
    share = pod(0, "Succeeded", ended=990, result={"actions": 1, "lines": ["did share"], "tier": "a"})
    last = pod(1, "Succeeded", 5, 995, {"actions": 1, "lines": ["archive"], "checkpoint": {}, "tier": "b"})
    on_a_dead_node, waiting = pod(1, "Running", deletionTimestamp=format_time(4)), pod(1, "Pending", 5, scheduled=False)
    failed = pod(2, "Failed", ended=9, result={"error": {"reason": "Unavailable", "message": "full"}})
    assert state_of(pod(0, "Running"), waiting).phase == state_of(share, failed).phase == "running"
    assert (state_of(share, waiting).phase, state_of(share, waiting).age) == ("unscheduled", 10)
    done = state_of(last, share, on_a_dead_node, condition="SuccessCriteriaMet")
    assert (done.phase, done.result["actions"], done.result["tier"]) == ("succeeded", 2, "b")
    assert state_of(share, on_a_dead_node, condition="FailureTarget").phase == "disrupted"
    assert state_of(on_a_dead_node, failed, condition="FailureTarget").problem.message == "full"


def test_what_the_sidecars_have_missed_is_counted_once_through_restarts():
    before = None
    for start, missed, total in (("a", [1], 1), ("a", [1], 1), ("a", [], 1), ("a", [1, 2], 2), ("b", [7], 3)):
        nodes = [SidecarReport(missed={f"step-{step}": step for step in missed})] * 2
        report = InventoryReport(generation=1)
        count_missed(report, [RunView(None, None, None, [SimpleNamespace(id=start)], nodes=nodes)], before)
        assert report.missed == total
        before = InventoryReport.model_validate(report.document())
    assert [found.step for found in before.last_missed] == [1, 2, 7]


def test_the_number_of_nodes_comes_from_each_kind_of_workload():
    def count(labels, annotations=None, env=()):
        kube = SimpleNamespace(get=lambda *_: {"spec": {"completions": 4}})
        metadata = {"labels": labels, "annotations": annotations or {}}
        return count_nodes(kube, "team", {"metadata": metadata, "spec": {"containers": [{"env": env}]}})

    job = {"batch.kubernetes.io/job-name": "a", INDEX: "0"}
    jobset = {"jobset-name": "a", "replicatedjob-name": "b", "job-index": "0", "replicatedjob-replicas": "3"}
    pytorchjob = {f"training.kubeflow.org/{key}": "0" for key in ("job-name", "replica-type", "replica-index")}
    assert count(job) == 4 and count(job | {f"jobset.sigs.k8s.io/{k}": v for k, v in jobset.items()}) == 12
    assert count(pytorchjob, env=[{"name": "PET_NNODES", "value": "8"}]) == 8
    assert count({}, {"milepost.dev/nodes": "1"}) == 1
    for arguments, phrase in [
        ((pytorchjob, None, [{"name": "PET_NNODES", "value": "2:8"}]), "give their number"),
        (({"batch.kubernetes.io/job-name": "a"},), "needs a rank"),
        ((job, {"milepost.dev/nodes": "0"}), "a number of pods"),
    ]:
        with pytest.raises(Invalid, match=phrase):
            count(*arguments)
