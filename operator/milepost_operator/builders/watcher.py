"""A policy's watcher, and the rights that it needs: to that policy's status, and to Checkpoint objects."""

from milepost.policy.fields import GROUP
from milepost.policy.models import PolicySpec
from milepost_operator.builders.metadata import child, child_name, labels
from milepost_operator.builders.pods import pod_spec
from milepost_operator.kube import Object
from milepost_operator.settings import Settings

HEALTH_PORT = 8080


def watcher_objects(policy: Object, spec: PolicySpec, settings: Settings) -> list[Object]:
    """The Deployment comes last. It names only volumes, so that a change of rules does not restart the pod."""
    name, metadata = child_name(policy, "milepost-watcher"), policy["metadata"]
    this_policy = {"apiGroups": [GROUP], "resourceNames": [metadata["name"]]}
    rules = [
        {**this_policy, "resources": ["checkpointpolicies"], "verbs": ["get"]},
        {**this_policy, "resources": ["checkpointpolicies/status"], "verbs": ["patch"]},
        {"apiGroups": [GROUP], "resources": ["checkpoints"], "verbs": ["list", "create", "update", "delete"]},
    ]
    probe = {"httpGet": {"path": "/", "port": HEALTH_PORT}, "timeoutSeconds": 5}
    container = {
        "name": "watcher",
        "image": settings.image,
        "command": ["python", "-m", "milepost_operator.watcher", metadata["namespace"], metadata["name"]],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "resources": settings.watcher_resources,
        "readinessProbe": {**probe, "periodSeconds": 3},
        "livenessProbe": {**probe, "periodSeconds": 30, "failureThreshold": 30},
    }
    pod = pod_spec(spec, settings, container, spec.claims(), read_only=True)
    selector = labels(policy, "watcher")
    deployment = {
        "replicas": 1,
        "revisionHistoryLimit": 1,
        # Not Recreate, which would wait for ever for a pod on a dead node.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "selector": {"matchLabels": selector},
        "template": {
            "metadata": {"labels": selector, "annotations": spec.worker.annotations or {}},
            "spec": {**pod, "serviceAccountName": name, "terminationGracePeriodSeconds": 5},
        },
    }
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": name, "namespace": metadata["namespace"]}
    return [
        child(policy, "ServiceAccount", name, "watcher"),
        child(policy, "Role", name, "watcher", rules=rules),
        child(policy, "RoleBinding", name, "watcher", roleRef=role, subjects=[account]),
        child(policy, "Deployment", name, "watcher", spec=deployment),
    ]
