"""What the watcher's pod and the workers' have in common: volumes, placement, and Pod Security `restricted`."""

from collections.abc import Sequence
from pathlib import Path

from milepost.policy.models import PolicySpec
from milepost_operator.kube import Object
from milepost_operator.settings import Settings

VOLUMES = Path("/volumes")
SECRETS = Path("/secrets")
_DEFAULT_USER = 1000


def pod_spec(spec: PolicySpec, settings: Settings, container: Object, claims: Sequence[str], read_only: bool) -> Object:
    worker = spec.worker
    volumes: list[Object] = [{"name": "tmp", "emptyDir": {}}]
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}, *container.get("volumeMounts", ())]
    for number, claim in enumerate(claims):
        # Read-only at the mount and not at the claim: some drivers mount a volume one way for all pods of a node.
        volumes.append({"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": f"claim-{number}", "mountPath": str(VOLUMES / claim), "readOnly": read_only})
    for number, secret in enumerate(spec.secrets()):
        # Optional, so that a missing Secret is an error in the policy's status and not a pod that never starts.
        volumes.append({"name": f"secret-{number}", "secret": {"secretName": secret, "optional": True}})
        mounts.append({"name": f"secret-{number}", "mountPath": str(SECRETS / secret), "readOnly": True})
    environment = {"HOME": "/tmp", "USER": "milepost", "AWS_EC2_METADATA_DISABLED": "true"}
    user = _DEFAULT_USER if worker.run_as_user is None else worker.run_as_user
    group = user if worker.run_as_group is None else worker.run_as_group
    security: Object = {
        "runAsNonRoot": user != 0,
        "runAsUser": user,
        "runAsGroup": group,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if worker.fs_group is not None:
        # Otherwise the kubelet would walk terabytes of checkpoints at the start of every Job.
        security |= {"fsGroup": worker.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
    return {
        "containers": [
            {
                **container,
                "imagePullPolicy": settings.image_pull_policy,
                "env": [*({"name": k, "value": v} for k, v in environment.items()), *container.get("env", ())],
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
