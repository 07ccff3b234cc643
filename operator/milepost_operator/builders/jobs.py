"""Worker Jobs. They run the ordinary command line, and have no Kubernetes credentials."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from milepost.planner.actions import Stage
from milepost.policy.fields import GROUP
from milepost.policy.models import PolicySpec
from milepost.policy.tier import Tier
from milepost.policy.worker import GPU_RESOURCE
from milepost_operator.builders.metadata import INDEX, OWNER_UID, ROLE, child, child_name, labels, reference_to
from milepost_operator.builders.pods import (
    POLICY_DOCUMENT,
    POLICY_FILE,
    RESULT_VARIABLE,
    SECRETS,
    VOLUMES,
    anchor_pod,
    anchored_to,
    field_variable,
    literal,
    pod_spec,
    policy_document,
    policy_volume,
)
from milepost_operator.kube import Object
from milepost_operator.resources.restore import RestoreSpec
from milepost_operator.settings import Settings
from milepost_operator.volumes import Anchor

_GENERATION, _SETTINGS, _GPUS = f"{GROUP}/policy-generation", f"{GROUP}/settings", f"{GROUP}/gpus"
_POLICY_DIRECTORY = "/etc/milepost"
_KEEP_FINISHED_SECONDS, _RETRIES_OF_AN_INDEX = 3600, 2


def job_name(owner: Object, component: str, number: int) -> str:
    """The UID keeps it apart from the Jobs of an earlier resource with the same name."""
    return child_name(owner, f"{component}-{owner['metadata']['uid'][:4]}-{number}")


class Work(NamedTuple):
    """What a Job is limited to. Pods that plan for themselves at different times could otherwise never meet."""

    runs: Sequence[str] = ()
    only: str | None = None
    shares: int = 1


@dataclass(frozen=True)
class Jobs:
    policy: Object
    spec: PolicySpec
    settings: Settings
    anchor: Anchor | None = None
    ends_with: Object | None = None
    """The watcher's Job, where that gives way to a trainer on another node. Workers are then collected with it."""

    def sync(self, stage: Stage, number: int, gpus: int, work: Work) -> Object:
        device = self.spec.compression.device if gpus else "cpu"
        arguments = ["sync", f"--stage={stage}", f"--device={device}", *(f"--run={run}" for run in work.runs)]
        arguments += [f"--only={work.only}"] if work.only else []
        return self._job(self.policy, stage, number, arguments, self.spec.claims(), gpus, work.shares)

    def command(self, arguments: list[str], number: int) -> Object:
        """One that needs only the tiers."""
        claims = sorted({tier.claim_name for tier in self.spec.tiers if tier.claim_name})
        return self._job(self.policy, arguments[0], number, arguments, claims, 0, 1)

    def query(self, arguments: list[str], number: int) -> Object:
        """A command that only reads. It gets the source and the tiers, mounted read-only."""
        return self._job(self.policy, arguments[0], number, arguments, self.spec.claims(), 0, 1, read_only=True)

    def restore(self, restore: Object, request: RestoreSpec, number: int) -> Object:
        device = request.device or ("cuda" if self.spec.compression.algorithm == "ans" else "cpu")
        picked = request.checkpoint
        options = {
            "name": picked.name,
            "id": picked.id,
            "step": picked.step,
            "as-of": picked.as_of,
            "tier": request.tier,
            "run": request.run,
        }
        arguments = ["restore", f"--device={device}", *(f"--{k}={v}" for k, v in options.items() if v is not None)]
        arguments += [f"--include={glob}" for glob in request.include or ()]
        arguments += [f"--tensors={glob}" for glob in request.tensors or ()]
        arguments.append(str(VOLUMES / request.target.claim_name / request.target.path))
        narrowed = replace(self, spec=self.spec.model_copy(update={"tiers": self._tiers_for(request)}))
        shares = 1 if request.include or request.tensors else self.spec.worker.parallelism
        arguments += [f"--crew={restore['metadata']['uid']}"] * (shares > 1)
        claims = self.claims_for(request)
        return narrowed._job(restore, "restore", number, arguments, claims, int(device == "cuda"), shares)

    def claims_for(self, request: RestoreSpec) -> list[str]:
        """Only what it will read: the source's claim, or another tier's, may be the very thing that was lost."""
        return sorted({request.target.claim_name, *(t.claim_name for t in self._tiers_for(request) if t.claim_name)})

    def _tiers_for(self, request: RestoreSpec) -> list[Tier]:
        return [tier for tier in self.spec.tiers if request.tier == tier.name] or self.spec.tiers

    def is_outdated(self, job: Object, is_running: bool) -> bool:
        """A running Job would prune by rules that no longer hold; one that cannot start may need the new settings."""
        built_from = job["metadata"].get("annotations", {})
        return any(
            built_from.get(key) != self._versions()[key] for key in ([_GENERATION] if is_running else self._versions())
        )

    def is_misplaced(self, job: Object) -> bool:
        return self.anchor is not None and anchored_to(job) != self.anchor.node

    def _versions(self) -> dict[str, str]:
        settings = hashlib.sha256(self.settings.model_dump_json().encode()).hexdigest()[:16]
        return {_GENERATION: str(self.policy["metadata"]["generation"]), _SETTINGS: settings}

    def _job(
        self,
        owner: Object,
        component: str,
        number: int,
        arguments: list[str],
        claims: Sequence[str],
        gpus: int,
        shares: int,
        read_only: bool = False,
    ) -> Object:
        worker, settings = self.spec.worker, self.settings
        gpus = min(gpus, settings.max_gpus or gpus)
        arguments = [*arguments, f"--file={_POLICY_DIRECTORY}/{POLICY_FILE}"]
        arguments += [f"--mount={claim}={VOLUMES / claim}" for claim in claims]
        arguments += [f"--secret={secret}={SECRETS / secret}" for secret in self.spec.secrets()]
        container = {
            "name": "worker",
            "image": settings.gpu_image if gpus else settings.image,
            "command": [*literal(["milepost", *arguments]), *[f"--share=$(SHARE)/{shares}"] * (shares > 1)],
            "env": [RESULT_VARIABLE, *[field_variable("SHARE", f"metadata.annotations['{INDEX}']")] * (shares > 1)],
            "resources": self._resources(gpus),
            "volumeMounts": [{"name": "policy", "mountPath": _POLICY_DIRECTORY, "readOnly": True}],
        }
        pod = pod_spec(self.spec, settings, container, claims, read_only)
        pod["volumes"].append(policy_volume("policy"))
        if self.anchor:
            anchor_pod(pod, self.anchor)
        pod |= {"restartPolicy": "Never", "automountServiceAccountToken": False}
        if priority := worker.priority_class_name or settings.priority_class_name:
            pod["priorityClassName"] = priority
        if worker.service_account_name:
            pod["serviceAccountName"] = worker.service_account_name
        if worker.scheduler_name:
            pod["schedulerName"] = worker.scheduler_name
        if gpus:
            for key in dict.fromkeys((GPU_RESOURCE, worker.gpu_resource)):
                pod["tolerations"].append({"key": key, "operator": "Exists", "effect": "NoSchedule"})
            if worker.runtime_class_name:
                pod["runtimeClassName"] = worker.runtime_class_name
        all_labels = (worker.labels or {}) | labels(owner, component)
        annotations = (worker.annotations or {}) | {POLICY_DOCUMENT: policy_document(self.policy, self.spec)}
        template = {"metadata": {"labels": all_labels | {ROLE: "worker"}, "annotations": annotations}, "spec": pod}
        spec = {**self._retries(gpus, shares), "ttlSecondsAfterFinished": _KEEP_FINISHED_SECONDS, "template": template}
        job = child(owner, "Job", job_name(owner, component, number), component, spec=spec)
        job["metadata"] |= {
            "labels": all_labels,
            "annotations": self._versions() | {OWNER_UID: owner["metadata"]["uid"], _GPUS: str(gpus)},
        }
        if self.ends_with:
            job["metadata"]["ownerReferences"] = [reference_to(self.ends_with)]
        return job

    def _retries(self, gpus: int, shares: int) -> Object:
        """The operator retries a Job, since only it can tell a preemption from a failure and report the cause."""
        if shares == 1:
            return {"backoffLimit": 0}
        # No share waits for another, so fewer pods can take them in turns.
        most_with_gpus = self.settings.max_gpus // gpus if gpus and self.settings.max_gpus else shares
        at_once = min(shares, self.settings.max_workers or shares, most_with_gpus)
        # With a podFailurePolicy, an index would not be replaced until its pod on a dead node had gone.
        indexed = {"completionMode": "Indexed", "completions": shares, "parallelism": at_once}
        return indexed | {"backoffLimitPerIndex": _RETRIES_OF_AN_INDEX}

    def _resources(self, gpus: int) -> Object:
        own, gpu = self.spec.worker.resources, self.spec.worker.gpu_resource
        given = own.model_dump(exclude_none=True) if own else self.settings.worker_resources
        resources = {
            kind: {k: v for k, v in given.get(kind, {}).items() if k not in (gpu, GPU_RESOURCE)}
            for kind in ("requests", "limits")
        }
        if gpus:
            resources["limits"][gpu] = gpus
        return resources


def gpus_of(job: Object) -> int:
    """Those of each of its pods."""
    count = job["metadata"].get("annotations", {}).get(_GPUS, "")
    return int(count) if count.isdecimal() else 0
