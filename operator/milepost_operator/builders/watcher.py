"""A policy's watcher, and the rights that it needs: to its status, Checkpoint objects and the operator's Lease."""

from collections.abc import Sequence

from milepost.policy.fields import GROUP
from milepost.policy.models import PolicySpec
from milepost_operator import lease
from milepost_operator.builders.metadata import ROLE, child, child_name, labels
from milepost_operator.builders.pods import field_variable, pod_spec
from milepost_operator.kube import Object
from milepost_operator.settings import Settings

HEALTH_PORT = 8080


def watcher_name(policy: Object) -> str:
    return child_name(policy, "milepost-watcher")


def watcher_objects(policy: Object, spec: PolicySpec, settings: Settings, movable: Sequence[str] = ()) -> list[Object]:
    """The workload comes last. It names only volumes, so that a change of rules does not restart the pod.

    `movable` are the claims that only one node can have at a time.
    """
    name, metadata = watcher_name(policy), policy["metadata"]
    this_policy = {"apiGroups": [GROUP], "resourceNames": [metadata["name"]]}
    rules = [
        {**this_policy, "resources": ["checkpointpolicies"], "verbs": ["get"]},
        {**this_policy, "resources": ["checkpointpolicies/status"], "verbs": ["patch"]},
        {"apiGroups": [GROUP], "resources": ["checkpoints"], "verbs": ["list", "create", "update", "delete"]},
        {
            "apiGroups": ["coordination.k8s.io"],
            "resources": ["leases"],
            "resourceNames": [lease.NAME],
            "verbs": ["get"],
        },
        *[{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}] * bool(movable),
    ]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": _account(policy, spec), "namespace": metadata["namespace"]}
    template = _template(policy, spec, settings, movable)
    return [
        child(policy, "ServiceAccount", name, "watcher"),
        child(policy, "Role", name, "watcher", rules=rules),
        child(policy, "RoleBinding", name, "watcher", roleRef=role, subjects=[account]),
        _job(policy, template) if movable else _deployment(policy, template),
    ]


def _account(policy: Object, spec: PolicySpec) -> str:
    return spec.worker.service_account_name or watcher_name(policy)


def _template(policy: Object, spec: PolicySpec, settings: Settings, movable: Sequence[str]) -> Object:
    metadata, probe = policy["metadata"], {"httpGet": {"path": "/", "port": HEALTH_PORT}, "timeoutSeconds": 5}
    container = {
        "name": "watcher",
        "image": settings.image,
        "command": ["python", "-m", "milepost_operator.watcher", metadata["namespace"], metadata["name"], *movable],
        "env": [field_variable("POD_IP", "status.podIP"), field_variable("NODE_NAME", "spec.nodeName")],
        "resources": settings.watcher_resources,
        "readinessProbe": {**probe, "periodSeconds": 3},
        "livenessProbe": {**probe, "periodSeconds": 30, "failureThreshold": 30},
    }
    pod = pod_spec(spec, settings, container, spec.claims(), read_only=True)
    return {
        "metadata": {
            "labels": labels(policy, "watcher") | {ROLE: "watcher"},
            "annotations": spec.worker.annotations or {},
        },
        "spec": {
            **pod,
            "serviceAccountName": _account(policy, spec),
            "automountServiceAccountToken": True,
            "terminationGracePeriodSeconds": 5,
        },
    }


def _deployment(policy: Object, template: Object) -> Object:
    spec = {
        "replicas": 1,
        "revisionHistoryLimit": 1,
        # Not Recreate, which would wait for ever for a pod on a dead node.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "selector": {"matchLabels": labels(policy, "watcher")},
        "template": template,
    }
    return child(policy, "Deployment", watcher_name(policy), "watcher", spec=spec)


def _job(policy: Object, template: Object) -> Object:
    """A watcher that can end. Kubernetes then removes it and its workers, which frees the volume with no operator."""
    template["spec"]["restartPolicy"] = "OnFailure"
    spec = {"backoffLimit": 1_000_000, "ttlSecondsAfterFinished": 0, "template": template}
    return child(policy, "Job", watcher_name(policy), "watcher", spec=spec)
