"""Kubernetes objects as plain dictionaries: the kinds that Milepost uses, and their names, labels and owners."""

import hashlib
from collections.abc import Iterator
from typing import Any

from milepost.policy.fields import API_VERSION, GROUP

Object = dict[str, Any]
KINDS = {
    "CheckpointClass": (API_VERSION, "checkpointclasses"),
    "CheckpointPolicy": (API_VERSION, "checkpointpolicies"),
    "Checkpoint": (API_VERSION, "checkpoints"),
    "CheckpointRestore": (API_VERSION, "checkpointrestores"),
    "Deployment": ("apps/v1", "deployments"),
    "Event": ("v1", "events"),
    "Job": ("batch/v1", "jobs"),
    "JobSet": ("jobset.x-k8s.io/v1alpha2", "jobsets"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
    "MPIJob": ("kubeflow.org/v2beta1", "mpijobs"),
    "Namespace": ("v1", "namespaces"),
    "Node": ("v1", "nodes"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "Pod": ("v1", "pods"),
    "PyTorchJob": ("kubeflow.org/v1", "pytorchjobs"),
    "ResourceQuota": ("v1", "resourcequotas"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "ServiceAccount": ("v1", "serviceaccounts"),
    "VolcanoJob": ("batch.volcano.sh/v1alpha1", "jobs"),
}
MANAGED_BY, MANAGER = "app.kubernetes.io/managed-by", "milepost"
MANAGED_SELECTOR = f"{MANAGED_BY}={MANAGER}"
COMPONENT = "app.kubernetes.io/component"
JOB_NAME, INDEX = "batch.kubernetes.io/job-name", "batch.kubernetes.io/job-completion-index"
TRAINER_LABEL = f"{GROUP}/policy"
"""The label by which users name a training pod's policy."""
ROLE, TRAINER_ROLE = f"{GROUP}/role", "trainer"
"""The operator watches the pods that have a role: its own, and the training pods that the webhook has admitted."""
HOOK_COMPONENT = "hook"
"""The component and the role of the Jobs of spec.onCheckpoint. They are their author's, and no workers."""
POLICY_LABEL = f"{GROUP}/for-policy"
OWNER_LABELS = {"CheckpointPolicy": POLICY_LABEL, "CheckpointRestore": f"{GROUP}/for-restore"}
RUN_ANNOTATION = f"{GROUP}/run"
DURABLE_ANNOTATION = f"{GROUP}/durable-checkpoint-time"
POD_WARNINGS = f"{GROUP}/warnings"
RESCAN = f"{GROUP}/rescan"
"""A policy's watcher lists the tiers at once when this annotation changes."""
OWNER_UID = f"{GROUP}/owner-uid"


def annotation(found: Object, key: str) -> str | None:
    value: str | None = found["metadata"].get("annotations", {}).get(key)
    return value


def is_terminating(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def true_conditions(found: Object) -> dict[str, Object]:
    return {c["type"]: c for c in found.get("status", {}).get("conditions", ()) if c["status"] == "True"}


def claim_of(volume: Object) -> str | None:
    name: str | None = volume.get("persistentVolumeClaim", {}).get("claimName")
    return name


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def child_name(owner: Object, suffix: str, indexes: int = 1) -> str:
    """The owner's name with a suffix, shortened to 63 characters, since a Job's name becomes a label.

    The name of an Indexed Job with its last index is a pod's host name, which must be as short and have no dots.
    """
    name, room = owner["metadata"]["name"], 62 - len(suffix) - len(f"-{indexes - 1}") * (indexes > 1)
    plain = name.replace(".", "-") if indexes > 1 else name
    if len(name) > room or plain != name:
        name = f"{plain[: room - 7].rstrip('.-')}-{digest(name, 6)}"
    return f"{name}-{suffix}"


def child_labels(owner: Object, component: str) -> dict[str, str]:
    return {MANAGED_BY: MANAGER, COMPONENT: component, OWNER_LABELS[owner["kind"]]: owner["metadata"]["name"]}


def watcher_selector(policy: Object) -> str:
    return ",".join(f"{key}={value}" for key, value in child_labels(policy, "watcher").items())


def pod_selector(job: Object) -> str:
    return f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"


def reference_to(owner: Object) -> Object:
    fields = {key: owner[key] for key in ("apiVersion", "kind")}
    return fields | {"name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"], "controller": True}


def child(owner: Object, kind: str, name: str, component: str, **fields: object) -> Object:
    """An object that is garbage-collected with its owner, so that no finalizer is needed."""
    metadata = {"namespace": owner["metadata"]["namespace"], "name": name, "labels": child_labels(owner, component)}
    metadata["ownerReferences"] = [reference_to(owner)]
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata, **fields}


def pod_templates(node: object) -> Iterator[Object]:
    """The pod templates anywhere in a job's spec."""
    if isinstance(node, dict) and isinstance(node.get("spec"), dict) and "containers" in node["spec"]:
        yield node | {"metadata": node.get("metadata") or {}}
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from pod_templates(child)
