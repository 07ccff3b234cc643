"""What the operator concludes from a Job and its pods."""

import json

import pytest

from milepost.units import format_time
from milepost_operator.job_state import reported_lines, state_of_indexed_job, state_of_job
from milepost_operator.objects import INDEX


@pytest.mark.parametrize(
    ("terminated", "status", "reason", "phrase"),
    [
        ({"reason": "OOMKilled"}, {}, "OOMKilled", "raise spec.worker.resources"),
        ({"message": "Traceback\n  ...\nKeyError: 'x'\n"}, {}, "WorkerFailed", "KeyError: 'x'"),
        ({"exitCode": 139}, {}, "WorkerFailed", "exit code 139"),
        ({}, {"message": "Pod was rejected: Allocate failed"}, "WorkerFailed", "Allocate failed"),
        (
            {},
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "message": "drained"}]},
            "Disrupted",
            "drained",
        ),
    ],
)
def test_the_real_cause_of_a_failed_job(terminated, status, reason, phrase):
    job = {
        "metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"},
        "status": {"conditions": [{"type": "Failed", "status": "True"}]},
    }
    pod = {
        "metadata": {},
        "status": {"containerStatuses": [{"name": "worker", "state": {"terminated": terminated}}], **status},
    }
    problem = state_of_job(job, pod, 0).problem
    assert problem.reason == reason and phrase in problem.message


def test_a_pod_that_hangs_on_a_dead_node_is_a_disruption():
    pod = {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "status": {"phase": "Running"}}
    assert (
        state_of_job({"status": {"conditions": [{"type": "FailureTarget", "status": "True"}]}}, pod, 0).phase
        == "disrupted"
    )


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
    return state_of_indexed_job({"metadata": {"creationTimestamp": format_time(0)}, "status": status}, [*pods], 1000)[0]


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


def test_the_lines_of_an_indexed_jobs_pods_keep_their_actions_whichever_release_wrote_them():
    released = pod(0, "Succeeded", ended=9, result={"lines": ["did share 1/2 of: archive a", "prune b"]})
    current = pod(1, "Succeeded", ended=9, result={"lines": ["stored a"], "lineActions": ["archive"]})
    assert reported_lines(state_of(released, current, condition="Complete").result) == [
        ("did share 1/2 of: archive a", None),
        ("prune b", "prune"),
        ("stored a", "archive"),
    ]
