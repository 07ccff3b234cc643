"""Keeps a policy's watcher running."""

import hashlib
import json

from milepost.policy.fields import GROUP
from milepost.units import parse_time
from milepost_operator.controllers.job_state import PATIENCE_SECONDS, last_warning, why_waiting
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.kube import ApiError, Object
from milepost_operator.resources.status import Problem

_DIGEST = f"{GROUP}/digest"
STARTING = Problem(reason="Progressing", message="the watcher is starting")


def ensure_watcher(run: Reconciliation, objects: list[Object]) -> Problem | None:
    """Returns why the watcher is not at work, if it is not."""
    try:
        deployment = [_apply(run, wanted) for wanted in objects][-1]
    except ApiError as error:
        if not error.is_refusal:
            raise
        run.look_again(10)
        return Problem(reason="WatcherRefused", message=str(error))
    status = deployment.get("status", {}) if deployment else {}
    if (
        deployment
        and status.get("readyReplicas")
        and status["observedGeneration"] == deployment["metadata"]["generation"]
    ):
        return None
    run.look_again(PATIENCE_SECONDS)
    cause = _diagnose(run, deployment) if deployment else None
    return Problem(reason="WatcherNotRunning", message=f"the watcher cannot run: {cause}") if cause else STARTING


def _apply(run: Reconciliation, wanted: Object) -> Object | None:
    """The object, if it was already as it should be."""
    metadata = wanted["metadata"]
    digest = hashlib.sha256(json.dumps(wanted, sort_keys=True).encode()).hexdigest()[:16]
    metadata["annotations"] = {_DIGEST: digest}
    current = run.kube.get(wanted["kind"], run.namespace, metadata["name"])
    if current is None:
        run.kube.create(wanted)
        return None
    # One that an earlier policy of this name left behind is about to be garbage-collected.
    if current["metadata"].get("ownerReferences") != metadata["ownerReferences"]:
        raise ApiError(403, f"the {wanted['kind']} {metadata['name']} is not this policy's; remove it if it stays")
    if current["metadata"].get("annotations", {}).get(_DIGEST) == digest:
        return current
    run.kube.replace(wanted)
    return None


def _diagnose(run: Reconciliation, deployment: Object) -> str | None:
    for condition in deployment.get("status", {}).get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return str(condition["message"])
    if deployment["spec"]["replicas"] == 0:
        return f"the Deployment {deployment['metadata']['name']} has been scaled to zero"
    selector = ",".join(f"{key}={value}" for key, value in deployment["spec"]["selector"]["matchLabels"].items())
    for pod in run.kube.list("Pod", run.namespace, labelSelector=selector):
        if "deletionTimestamp" not in pod["metadata"]:
            is_late = run.now - parse_time(pod["metadata"]["creationTimestamp"]) > PATIENCE_SECONDS
            return why_waiting(pod) or (last_warning(run.kube, pod) if is_late else None)
    return None
