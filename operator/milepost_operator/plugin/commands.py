"""Runs one `milepost` command in a short Job, for what the plugin cannot do without the policy's storage."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.errors import Invalid, MilepostError, Unavailable
from milepost.policy.models import PolicySpec
from milepost_operator.builders.jobs import Jobs
from milepost_operator.builders.metadata import pod_selector, watcher_selector
from milepost_operator.controllers.job_state import JobState, interpret
from milepost_operator.kube import Object
from milepost_operator.plugin.kubectl import Kubectl
from milepost_operator.plugin.picking import wait_for
from milepost_operator.settings import Settings
from milepost_operator.volumes import Anchor

_PATIENCE_SECONDS = 300


@contextmanager
def finished_job(
    kubectl: Kubectl, resource: Object, spec: PolicySpec, arguments: list[str], read_only: bool = False
) -> Iterator[tuple[Object, JobState]]:
    """The Job and its state, once it has succeeded. It is deleted afterwards, and also if it fails."""
    jobs = _like_the_watcher(kubectl, resource, spec)
    job = kubectl.create((jobs.query if read_only else jobs.command)(arguments, secrets.randbelow(10**6)))
    name = job["metadata"]["name"]

    def look() -> JobState | None:
        pods = kubectl.items("pods", pod_selector(job))
        state = interpret(kubectl.get("jobs", name), next(iter(pods), None), time.time())
        if state.problem:
            raise (Invalid if state.problem.reason == "Invalid" else MilepostError)(state.problem.message)
        return state if state.phase == "succeeded" else None

    try:
        if (state := wait_for(look, _PATIENCE_SECONDS)) is None:
            raise Unavailable(f"its Job did not run within {_PATIENCE_SECONDS} s; see `kubectl get events`")
        yield job, state
    finally:
        kubectl.run("delete", f"jobs/{name}", "--wait=false")


def _like_the_watcher(kubectl: Kubectl, resource: Object, spec: PolicySpec) -> Jobs:
    """The watcher's pod shows the image to use, and the node that has any ReadWriteOnce volume."""
    pods = kubectl.items("pods", watcher_selector(resource))
    pod = next((pod for pod in pods if pod["status"]["phase"] == "Running"), None)
    if pod is None:
        raise Unavailable("the policy's watcher is not running; `kubectl milepost status` says why")
    [container] = (found for found in pod["spec"]["containers"] if found["name"] == "watcher")
    settings = Settings(
        image=container["image"],
        gpu_image=container["image"],
        image_pull_policy=container["imagePullPolicy"],
        image_pull_secrets=pod["spec"].get("imagePullSecrets", []),
        worker_resources=container["resources"],
    )
    # It takes seconds, and must not wait in a GPU queue.
    queueing = dict.fromkeys(("resources", "labels", "scheduler_name", "priority_class_name"))
    spec = spec.model_copy(update={"worker": spec.worker.model_copy(update=queueing)})
    is_tied = any(owner["kind"] == "Job" for owner in pod["metadata"].get("ownerReferences", ()))
    return Jobs(resource, spec, settings, Anchor.beside(pod) if is_tied else None)
