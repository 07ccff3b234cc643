"""What the watcher's pod and the workers' have in common: volumes, placement, and Pod Security `restricted`."""

import json
from collections.abc import Sequence
from pathlib import Path

from milepost.policy.fields import GROUP
from milepost.policy.models import PolicySpec
from milepost_operator.kube import Object
from milepost_operator.settings import Settings
from milepost_operator.volumes import Anchor

VOLUMES = Path("/volumes")
SECRETS = Path("/secrets")
POLICY_DOCUMENT, POLICY_FILE = f"{GROUP}/policy-document", "policy.json"
ENVIRONMENT = {"HOME": "/tmp", "USER": "milepost", "AWS_EC2_METADATA_DISABLED": "true"}
RESULT_VARIABLE = {"name": "MILEPOST_RESULT_FILE", "value": "/dev/termination-log"}
_DEFAULT_USER = 1000


def policy_document(policy: Object, spec: PolicySpec) -> str:
    """For a pod's annotation, from which `policy_volume` makes a file. So no pod needs to reach the API."""
    document = {key: policy[key] for key in ("apiVersion", "kind")}
    document["spec"] = spec.model_dump(by_alias=True, exclude_unset=True)
    document["metadata"] = {key: policy["metadata"][key] for key in ("name", "namespace", "uid")}
    document["status"] = {"knownStores": policy.get("status", {}).get("knownStores", [])}
    return json.dumps(document, ensure_ascii=False)


def policy_volume(name: str) -> Object:
    document = {"path": POLICY_FILE, "fieldRef": {"fieldPath": f"metadata.annotations['{POLICY_DOCUMENT}']"}}
    return {"name": name, "downwardAPI": {"items": [document]}}


def secret_volume(name: str, secret: str) -> Object:
    # Optional, so that a missing Secret is an error that names it, and not a pod that never starts.
    return {"name": name, "secret": {"secretName": secret, "optional": True}}


def variables(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]


def field_variable(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def literal(arguments: Sequence[str]) -> list[str]:
    """The kubelet would expand $(NAME) in a command."""
    return [argument.replace("$", "$$") for argument in arguments]


def identity(spec: PolicySpec) -> Object:
    user, group = spec.worker.run_as_user, spec.worker.run_as_group
    user = _DEFAULT_USER if user is None else user
    return {"runAsUser": user, "runAsGroup": user if group is None else group}


def anchor_pod(pod: Object, anchor: Anchor) -> None:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [anchor.node]}]}
    pod["affinity"] = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    }
    pod["tolerations"] += [toleration for toleration in anchor.tolerations if toleration not in pod["tolerations"]]


def anchored_to(job: Object) -> str | None:
    affinity = job["spec"]["template"]["spec"].get("affinity", {}).get("nodeAffinity")
    terms = affinity and affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return str(terms[0]["matchFields"][0]["values"][0]) if terms and "matchFields" in terms[0] else None


def pod_spec(spec: PolicySpec, settings: Settings, container: Object, claims: Sequence[str], read_only: bool) -> Object:
    worker = spec.worker
    volumes: list[Object] = [{"name": "tmp", "emptyDir": {}}]
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}, *container.get("volumeMounts", ())]
    for number, claim in enumerate(claims):
        # Read-only at the mount and not at the claim: some drivers mount a volume one way for all pods of a node.
        volumes.append({"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": f"claim-{number}", "mountPath": str(VOLUMES / claim), "readOnly": read_only})
    for number, secret in enumerate(spec.secrets()):
        volumes.append(secret_volume(f"secret-{number}", secret))
        mounts.append({"name": f"secret-{number}", "mountPath": str(SECRETS / secret), "readOnly": True})
    security = identity(spec)
    security |= {"runAsNonRoot": security["runAsUser"] != 0, "seccompProfile": {"type": "RuntimeDefault"}}
    if worker.fs_group is not None:
        # Otherwise the kubelet would walk terabytes of checkpoints at the start of every Job.
        security |= {"fsGroup": worker.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
    return {
        "containers": [
            {
                **container,
                "imagePullPolicy": settings.image_pull_policy,
                "env": [*variables(ENVIRONMENT), *container.get("env", ())],
                "volumeMounts": mounts,
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "readOnlyRootFilesystem": True,
                    "capabilities": {"drop": ["ALL"]},
                },
            }
        ],
        "volumes": volumes,
        "securityContext": security,
        "imagePullSecrets": settings.image_pull_secrets,
        "enableServiceLinks": False,
        "nodeSelector": worker.node_selector or {},
        "tolerations": [
            toleration.model_dump(by_alias=True, exclude_none=True) for toleration in worker.tolerations or ()
        ],
    }
