"""Answers an AdmissionReview for a pod that has the label. Whatever cannot be made to resume is refused."""

import base64
import json

from milepost.errors import Invalid
from milepost.policy.runs import check_run
from milepost_operator.builders.metadata import (
    MANAGED_BY,
    MANAGER,
    POD_WARNINGS,
    ROLE,
    RUN_ANNOTATION,
    TRAINER_LABEL,
    TRAINER_ROLE,
)
from milepost_operator.kube import ApiError, Kube, Object
from milepost_operator.resources.policy import parse_policy
from milepost_operator.settings import Settings
from milepost_operator.volumes import check_access, look_up_claims
from milepost_operator.webhook.gangs import count_nodes
from milepost_operator.webhook.injection import RESUME_CONTAINER, Injection


def review(kube: Kube, settings: Settings, request: Object) -> Object:
    try:
        response = {"allowed": True, **_admit(kube, settings, request["namespace"], request["object"])}
    except Invalid as error:
        response = {"allowed": False, "status": {"code": 403, "message": str(error)}}
    except ApiError as error:
        response = {"allowed": False, "status": {"code": 503, "message": f"the policy cannot be read now: {error}"}}
    return {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": request["uid"], **response},
    }


def _admit(kube: Kube, settings: Settings, namespace: str, pod: Object) -> Object:
    labels = pod["metadata"]["labels"]
    is_done = any(container["name"] == RESUME_CONTAINER for container in pod["spec"].get("initContainers", ()))
    if is_done or labels.get(MANAGED_BY) == MANAGER:  # A policy's worker.labels may include this one.
        return {}
    policy = _find_policy(kube, settings, namespace, labels[TRAINER_LABEL])
    try:
        spec = parse_policy(policy).spec
        check_access(spec, claims := look_up_claims(kube, namespace, spec.claims()))
    except Invalid as error:
        raise Invalid(f"the CheckpointPolicy {labels[TRAINER_LABEL]} is wrong: {error}") from None
    check_run(spec, pod["metadata"].get("annotations", {}).get(RUN_ANNOTATION), f"the annotation {RUN_ANNOTATION}")
    labels[ROLE], warnings = TRAINER_ROLE, []
    if spec.source:  # Without one, the trainer resumes by itself, and the label only calls for a flush.
        nodes = count_nodes(kube, namespace, pod) if spec.pod_volume else None
        injection = Injection(pod, policy, spec, settings, nodes)
        pod, warnings = injection.apply([name for name, claim in claims.items() if claim.is_bound]), injection.warnings
    if warnings:  # The reply's warnings reach only the workload's controller, so the operator tells people.
        pod["metadata"]["annotations"][POD_WARNINGS] = "\n".join(warnings)
    patch = [{"op": "replace", "path": f"/{section}", "value": pod[section]} for section in ("metadata", "spec")]
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"patchType": "JSONPatch", "patch": encoded, "warnings": warnings}


def _find_policy(kube: Kube, settings: Settings, namespace: str, name: str) -> Object:
    if settings.namespaces and namespace not in settings.namespaces:
        raise Invalid(f"Milepost does not serve the namespace {namespace}; add it to the chart's watchNamespaces")
    policy = kube.get("CheckpointPolicy", namespace, name) if name else None
    if policy is None:
        others = ", ".join(found["metadata"]["name"] for found in kube.list("CheckpointPolicy", namespace)[:10])
        fix = f"it has {others}" if others else "apply the policy first"
        raise Invalid(f"the label {TRAINER_LABEL}={name} names no CheckpointPolicy in the namespace {namespace}; {fix}")
    return policy
