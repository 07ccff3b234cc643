"""Works out from a hook's Job and its pods how it is going or has ended, and which metrics it wrote."""

from collections.abc import Iterator

from milepost.errors import Invalid
from milepost.planner.hooks.results import parse_metrics
from milepost.policy.workloads import HookJob
from milepost.units import printable
from milepost_operator.hooks.job import FETCH_CONTAINER
from milepost_operator.job_state import HELD_BY_KUEUE, ORDINARY_WAITS, parse_result, why_waiting
from milepost_operator.objects import Object, true_conditions

# The kubelet keeps this much of a container's termination message, and of all of a pod's together.
_CONTAINER_BYTES, _POD_BYTES = 4096, 12 * 1024


def observed(entry: HookJob, job: Object, pods: list[Object]) -> HookJob | None:
    """The entry as it is now. None if the Job has succeeded but its pods are gone, and their metrics with them."""
    conditions, counts = true_conditions(job), job.get("status", {})
    failures = counts.get("failed", 0) + len(counts.get("uncountedTerminatedPods", {}).get("failed", ()))
    pods = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    last_error = next(filter(None, map(_error_of, reversed(pods))), None)
    if conditions.keys() & {"Complete", "SuccessCriteriaMet"}:
        done = [pod for pod in pods if pod["status"]["phase"] == "Succeeded"]
        return _succeeded(entry.model_copy(update={"attempts": failures + 1, "message": None}), done) if done else None
    if not (failed := conditions.get("FailureTarget") or conditions.get("Failed")):
        message = HELD_BY_KUEUE if job["spec"].get("suspend") else next(map(why_not_running, pods[-1:]), None)
        return entry.model_copy(update={"attempts": failures + 1, "message": _short(message or last_error)})
    state, message = "Failed", last_error or failed.get("message")
    if failed.get("reason") == "DeadlineExceeded":
        cause = last_error or entry.message
        state, message = "TimedOut", f"it did not end within {job['spec']['activeDeadlineSeconds']} s"
        message += f"; {cause}" if cause else ""
    return entry.model_copy(update={"state": state, "attempts": max(failures, 1), "message": _short(message)})


def _succeeded(entry: HookJob, pods: list[Object]) -> HookJob:
    metrics: dict[str, float | None] = {}
    for pod in pods:
        limit = min(_CONTAINER_BYTES, _POD_BYTES // len([*_statuses(pod)]))
        for status in pod["status"]["containerStatuses"]:
            data = status["state"].get("terminated", {}).get("message", "").encode()
            try:
                metrics |= parse_metrics(data)
            except Invalid as error:
                too_long = f"its metrics file has more than the {limit:,} bytes that Kubernetes passes on; write fewer"
                message = too_long if len(data) >= limit else str(error)
                return entry.model_copy(update={"state": "Failed", "message": message})
    return entry.with_metrics(metrics).model_copy(update={"state": "Succeeded"})


def why_not_running(pod: Object) -> str | None:
    return why_broken(pod) or why_waiting(pod)


def why_broken(pod: Object) -> str | None:
    """What keeps a container from starting that waiting will hardly cure, such as a mistyped image."""
    for status in _statuses(pod):
        if (waiting := status["state"].get("waiting")) and waiting.get("reason") not in ORDINARY_WAITS:
            return f"the container {status['name']} waits: {waiting.get('message') or waiting.get('reason')}"
    return None


def _error_of(pod: Object) -> str | None:
    for status in _statuses(pod) if "deletionTimestamp" not in pod["metadata"] else ():
        ended = status["state"].get("terminated") or status.get("lastState", {}).get("terminated") or {}
        if not ended.get("exitCode"):
            continue
        if status["name"] == FETCH_CONTAINER and (error := parse_result(ended.get("message", "")).get("error")):
            return f"the checkpoint was not fetched: {error['message']}"
        how = "ran out of memory" if ended.get("reason") == "OOMKilled" else f"ended with exit code {ended['exitCode']}"
        return ": ".join([f"the container {status['name']} {how}", *ended.get("message", "").strip().splitlines()[-1:]])
    return pod["status"].get("message") if pod["status"]["phase"] == "Failed" else None


def _statuses(pod: Object) -> Iterator[Object]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod["status"].get(key, ())


def _short(message: str | None) -> str | None:
    return message and printable(message)[:600]
