"""Sequences of a hook's Jobs that are hard to bring about on a real cluster. tests/cluster has the rest."""

from dataclasses import replace

import pytest

from milepost.errors import Invalid
from milepost.policy.loading import validate
from milepost_operator.builders.jobs import JobBuilder
from milepost_operator.builders.pods import Placement, required_node
from milepost_operator.controllers.capacity import Capacity
from milepost_operator.controllers.context import ReconcileContext
from milepost_operator.hooks.controller import HookController
from milepost_operator.hooks.job import hook_job
from milepost_operator.resources.checkpoint_class import ClassSpec
from milepost_operator.resources.status import DueCheckpoint, HookReport, PolicyStatus
from support.effective import CHART, policy_in_cluster

CHECKED = CHART.model_copy(update={"checks_authors": True})
CONTAINER = {"name": "score", "image": "mine"}
TEMPLATE = {"spec": {"template": {"spec": {"containers": [CONTAINER]}}}}
NOW = "2026-01-01T00:00:00Z"


def due(step, run=None, name=None):
    return DueCheckpoint(id=f"{step:016x}", name=name or f"step-{step}", step=step, entry=name or "entry", run=run)


class Hooks:
    """Drives the controller, and stands in for the API server."""

    def __init__(self, chart=CHECKED, **hook):
        self.chart, self.status, self.jobs, self.pods, self.created = chart, PolicyStatus(), {}, {}, 0
        self.policy = policy_in_cluster(chart=chart, onCheckpoint={"jobTemplate": TEMPLATE, **hook})

    def list(self, kind, _, labelSelector="", **__):
        return [*self.jobs.values()] if kind == "Job" else self.pods.get(labelSelector.partition("=")[2], [])

    def create(self, job, strict):
        if (name := job["metadata"]["name"]) not in self.jobs:
            job["metadata"] |= {"uid": name, "creationTimestamp": NOW}
            self.jobs[name], self.created = job, self.created + 1

    def delete(self, _, __, name):
        del self.jobs[name]

    def complete(self, message):
        """Ends the newest Job. Without a message, its pod is gone."""
        name = [*self.jobs][-1]
        self.jobs[name]["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        container = {"name": "score", "state": {"terminated": {"exitCode": 0, "message": message}}}
        pod = {
            "metadata": {"creationTimestamp": NOW},
            "status": {"phase": "Succeeded", "containerStatuses": [container]},
        }
        self.pods[name] = [pod] if message else []

    def advance(self, *checkpoints, recorded=()):
        ctx = ReconcileContext(self, self.chart, Capacity(self, self.chart), self.policy.resource)
        report = HookReport(next=checkpoints, recorded=recorded)
        return HookController(ctx, self.status, JobBuilder(self.policy)).advance(report, may_start=True)


def test_a_job_that_was_created_just_before_a_crash_counts_and_is_not_repeated():
    hooks = Hooks()
    hooks.advance(due(1))
    hooks.status = PolicyStatus()
    hooks.advance(due(2))
    assert hooks.created == 1 and [job.name for job in hooks.status.hook_jobs] == ["step-1"]
    hooks.status = PolicyStatus()
    hooks.complete('{"wer": 2, "bleu": NaN}')
    for _ in range(2):
        hooks.advance(due(1))
    [job] = hooks.status.hook_jobs
    assert (hooks.created, job.state, job.metrics, job.non_finite_metrics) == (1, "Succeeded", {"wer": 2}, ["bleu"])
    hooks.advance(due(2), recorded=[job.job])
    assert [job.name for job in hooks.status.hook_jobs] == ["step-2"]


def test_a_job_whose_metrics_went_with_its_pod_is_run_again():
    hooks = Hooks()
    hooks.advance(due(1))
    hooks.complete(None)
    for _ in range(2):
        hooks.advance(due(1))
    assert hooks.created == 2 and [job.state for job in hooks.status.hook_jobs] == ["Running"]


def test_a_new_rerun_gets_a_job_beside_the_one_that_has_succeeded():
    hooks = Hooks()
    hooks.advance(due(1))
    hooks.complete('{"wer": 2}')
    hooks.advance(due(1))
    [old] = hooks.status.hook_jobs
    hooks.policy = Hooks(rerun="2").policy
    for _ in range(2):
        hooks.advance(due(1), recorded=[old.job])
    assert len(hooks.jobs) == 2 and [job.state for job in hooks.status.hook_jobs] == ["Running"]


def test_a_variable_that_nothing_would_expand_gets_no_job():
    def advance(**container):
        hooks = Hooks(jobTemplate={"spec": {"template": {"spec": {"containers": [CONTAINER | container]}}}})
        return hooks.advance(due(1)) or hooks.created

    assert "write $(MILEPOST_RUN)" in advance(args=["--run=$MILEPOST_RUN"])
    assert "no variable MILEPOST_OWN" in advance(args=["$(MILEPOST_OWN)"])
    assert advance(args=["$(MILEPOST_OWN)"], env=[{"name": "MILEPOST_OWN", "value": "1"}]) == 1
    assert advance(command=["/bin/bash", "-c"], args=["$MILEPOST_CHECKPOINT_PATH/score"]) == 1


def test_runs_that_share_a_checkpoints_id_each_get_a_job_under_one_cap():
    hooks = Hooks(maxConcurrent=2)
    hooks.advance(due(1, "a"), due(1, "b"), due(1, "c"))
    assert hooks.created == 2 and [job.run for job in hooks.status.hook_jobs] == ["a", "b"]


def test_no_hook_runs_unless_authors_are_checked_and_no_class_has_one():
    hooks = Hooks(chart=CHART)
    assert "rbac.checkAuthors is off" in hooks.advance(due(1)) and not hooks.jobs
    with pytest.raises(Invalid, match="onCheckpoint: unknown field"):
        validate(
            ClassSpec, {"tiers": [{"name": "a", "s3": {"bucket": "b"}}], "onCheckpoint": {"jobTemplate": TEMPLATE}}
        )


def test_only_the_init_container_gets_the_tiers_and_names_stay_text():
    mounts = [{"name": "own", "mountPath": "/models", "subPath": "models"}]
    volumes = [{"name": "own", "persistentVolumeClaim": {"claimName": "scratch"}}]
    volumes.append({"name": "milepost-checkpoint", "persistentVolumeClaim": {"claimName": "exports"}})
    pod = {"containers": [CONTAINER | {"volumeMounts": mounts}], "volumes": volumes}
    template = {"metadata": {"labels": {"milepost.dev/policy": "run", "team": "a"}}, "spec": pod}
    hook = {"jobTemplate": {"spec": {"template": template, "backoffLimit": 7, "ttlSecondsAfterFinished": 0}}}
    tiers = [
        {"name": "a", "claimName": "scratch", "path": "a"},
        {"name": "b", "s3": {"bucket": "b", "secretName": "s"}},
    ]
    policy = policy_in_cluster(tiers=tiers, onCheckpoint=hook | {"export": {"config": "/models/base"}})
    builder = replace(JobBuilder(policy), placement=Placement("n1", []))
    job = hook_job(builder, policy.spec.on_checkpoint, due(1, name="$(HOME)"), 4)
    spec = job["spec"]["template"]["spec"]
    [fetch], [own] = spec["initContainers"], spec["containers"]
    assert [mount["name"] for mount in own["volumeMounts"]] == ["own", "milepost-checkpoint"]
    writable = [mount["name"] for mount in fetch["volumeMounts"] if not mount.get("readOnly")]
    assert writable == ["milepost-tmp", "milepost-checkpoint"]
    assert {"/volumes/scratch", "/secrets/s", "/models"} < {mount["mountPath"] for mount in fetch["volumeMounts"]}
    assert [volume for volume in spec["volumes"] if "persistentVolumeClaim" in volume] == volumes
    assert {"name": "MILEPOST_CHECKPOINT_NAME", "value": "$$(HOME)"} in own["env"]
    assert "milepost.dev/policy" not in job["spec"]["template"]["metadata"]["labels"] and required_node(job) == "n1"
    assert job["spec"]["backoffLimit"] == 7 and job["spec"]["ttlSecondsAfterFinished"] > 86400
