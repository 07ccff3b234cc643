"""`kubectl milepost pin` and `unpin`."""

import secrets
import time

import click

from milepost.errors import Invalid, MilepostError, Unavailable
from milepost.policy.models import Policy
from milepost_operator.builders.jobs import Jobs
from milepost_operator.builders.metadata import pod_selector, watcher_selector
from milepost_operator.controllers.job_state import interpret
from milepost_operator.kube import Object
from milepost_operator.plugin.kubectl import Kubectl, policy_argument, with_kubectl
from milepost_operator.plugin.picking import read_policy, selecting, wait_for
from milepost_operator.settings import Settings
from milepost_operator.volumes import Anchor

_PIN_SECONDS = 300


@click.command()
@policy_argument
@selecting
@with_kubectl
def pin(kubectl: Kubectl, name: str | None, picked: Object, run: str | None) -> None:
    """Keep a checkpoint from being pruned anywhere. By default, it is the latest that is archived."""
    _change_pin(kubectl, "pin", name, picked, run)


@click.command()
@policy_argument
@selecting
@with_kubectl
def unpin(kubectl: Kubectl, name: str | None, picked: Object, run: str | None) -> None:
    """Remove a checkpoint's pin from every tier."""
    _change_pin(kubectl, "unpin", name, picked, run)


def _change_pin(kubectl: Kubectl, verb: str, name: str | None, picked: Object, run: str | None) -> None:
    """A pin is a record in storage, so that it outlives the cluster. Writing it takes a Job."""
    resource, policy = read_policy(kubectl, name, run)
    options = [f"--{key}={value}" for key, value in (picked | {"run": run}).items() if value is not None]
    job = kubectl.create(
        _like_the_watcher(kubectl, resource, policy).command([verb, *options], secrets.randbelow(10**6))
    )
    job_name = job["metadata"]["name"]

    def look() -> Object | None:
        pods = kubectl.items("pods", pod_selector(job))
        state = interpret(kubectl.get("jobs", job_name), next(iter(pods), None), time.time())
        if state.problem:
            raise (Invalid if state.problem.reason == "Invalid" else MilepostError)(state.problem.message)
        return state.result if state.phase == "succeeded" else None

    try:
        result = wait_for(look, _PIN_SECONDS)
    finally:
        kubectl.run("delete", f"jobs/{job_name}", "--wait=false")
    if result is None:
        raise Unavailable(f"its Job did not run within {_PIN_SECONDS} s; see `kubectl get events`")
    kubectl.report(result.get("checkpoint", {}) | {"pinned": verb == "pin"}, *result.get("lines", ()))


def _like_the_watcher(kubectl: Kubectl, resource: Object, policy: Policy) -> Jobs:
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
    spec = policy.spec.model_copy(update={"worker": policy.spec.worker.model_copy(update=queueing)})
    is_tied = any(owner["kind"] == "Job" for owner in pod["metadata"].get("ownerReferences", ()))
    return Jobs(resource, spec, settings, Anchor.beside(pod) if is_tied else None)
