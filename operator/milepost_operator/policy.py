"""A policy's effective settings. The controllers, the watcher, the webhook and the plugin get them only from here."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from milepost.errors import Invalid
from milepost.policy.fields import KEEP_SECTIONS
from milepost.policy.keep import Keep
from milepost.policy.loading import validate
from milepost.policy.models import Policy, PolicySpec
from milepost.policy.tier import Tier
from milepost.policy.workloads import HookJob
from milepost_operator.classes.merging import SECTIONS, merge, uses_class
from milepost_operator.objects import Object, annotation, digest
from milepost_operator.resources.status import ApiModel, ClassCopy, WorkloadsReport

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_NOT_A_SPEC = (ValueError, LookupError, TypeError, AttributeError, RecursionError)  # That annotation is free text.
_KEEP_FIELDS = {str(field.alias) for field in Keep.model_fields.values()}
_DEFAULT_USER = 1000


class WorkerCaps(ApiModel):
    """The most worker pods of one namespace, and the most GPUs in them. 0 is no cap, and None is the chart's usual."""

    max_pods: int | None = None
    max_gpus: int | None = None


class ChartSettings(ApiModel):
    """The chart's values, as the operator and the webhook receive them."""

    image: str
    gpu_image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[dict[str, str]] = []
    priority_class_name: str | None = None
    worker_resources: Object = {}
    watcher_resources: Object = {}
    sidecar_resources: Object = {}
    drain_resources: Object = {}
    max_workers: int = 0
    max_gpus: int = 0
    per_namespace: WorkerCaps = WorkerCaps()
    namespace_caps: dict[str, WorkerCaps] = {}
    urgent_queue: str = ""
    checks_authors: bool = False
    namespaces: list[str] = []

    def caps_of(self, namespace: str) -> tuple[int, int]:
        """The most pods and GPUs that one namespace's workers may have. 0 is no cap."""
        own = self.namespace_caps.get(namespace, WorkerCaps()).model_dump(exclude_none=True)
        caps = self.per_namespace.model_copy(update=own)
        return caps.max_pods or 0, caps.max_gpus or 0

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ["MILEPOST_SETTINGS"])


_NO_CHART = ChartSettings(image="", gpu_image="")


@dataclass(frozen=True)
class EffectivePolicy:
    """A valid CheckpointPolicy, with the class, defaults and chart settings that fill in what its author left out."""

    resource: Object
    """The object in the cluster. Use its metadata and status, but never its spec."""
    model: Policy
    chart: ChartSettings
    workloads: WorkloadsReport | None = None
    """What a worker is told of the runs' jobs. It decides with that whether a run has ended."""
    deleted_claim: str | None = None
    """The source's claim, if that is gone and all runs have ended. Pods then get an empty directory as the source."""
    hook_jobs: Sequence[HookJob] = ()
    """What a worker is told of the Jobs of spec.onCheckpoint. It writes their outcomes to the tiers."""
    parent_tiers: Sequence[Tier] = ()
    """The stores that restore.from names, for a pod that may have to start from there."""

    @property
    def spec(self) -> PolicySpec:
        return self.model.spec

    @property
    def version(self) -> str:
        """Changes when the policy is edited, or its class gives it other settings."""
        generation = str(self.resource["metadata"]["generation"])
        copy = class_copy(self.resource)
        return f"{generation}-{digest(json.dumps(copy.spec, sort_keys=True), 8)}" if copy else generation

    @property
    def pod_user(self) -> Object:
        """The user and group of Milepost's pods, as the fields of a securityContext."""
        user, group = self.spec.worker.run_as_user, self.spec.worker.run_as_group
        user = _DEFAULT_USER if user is None else user
        return {"runAsUser": user, "runAsGroup": user if group is None else group}

    @property
    def worker_resources(self) -> Object:
        own = self.spec.worker.resources
        return own.model_dump(exclude_none=True) if own else self.chart.worker_resources

    @property
    def priority_class_name(self) -> str | None:
        return self.spec.worker.priority_class_name or self.chart.priority_class_name

    def with_spec(self, **changes: object) -> Self:
        return replace(self, model=self.model.model_copy(update={"spec": self.spec.model_copy(update=changes)}))

    def document(self) -> Object:
        """The policy as a manifest, for the `milepost` command in a pod. Such pods therefore need no API access."""
        document = {key: self.resource[key] for key in ("apiVersion", "kind")}
        document["spec"] = self.spec.model_dump(by_alias=True, exclude_unset=True)
        document["metadata"] = self.model.metadata.model_dump()
        status = {"knownStores": self.resource.get("status", {}).get("knownStores", [])}
        if self.hook_jobs:
            status["hookJobs"] = [job.model_dump(by_alias=True, exclude_defaults=True) for job in self.hook_jobs]
        if self.parent_tiers:
            status["parentTiers"] = [tier.model_dump(by_alias=True, exclude_unset=True) for tier in self.parent_tiers]
        return document | {"status": status | ({"workloads": self.workloads.document()} if self.workloads else {})}


def effective_policy(resource: Object, chart: ChartSettings = _NO_CHART) -> EffectivePolicy:
    """The settings that are in effect for a CheckpointPolicy. Raises Invalid.

    They follow from the object alone, whose status has a copy of its class. The watcher and the plugin are not told
    the chart's values, and leave `chart` out.
    """
    spec = written_spec(resource)
    if not uses_class(spec):
        return EffectivePolicy(resource, validate(Policy, resource | {"spec": spec}), chart)
    if (copy := class_copy(resource)) is None:
        raise Invalid("it has not got its CheckpointClass yet; `kubectl get checkpointpolicies` says why")
    metadata = resource["metadata"] | ({"uid": copy.stable_id} if copy.stable_id else {})
    model = merge(resource | {"metadata": metadata}, _without_filled_in_defaults(spec, resource), copy.spec)
    return EffectivePolicy(resource, model, chart)


def class_copy(resource: Object) -> ClassCopy | None:
    """The copy of its class that a policy's status has, unless the policy has since named another class or none."""
    spec, copy = resource["spec"], resource.get("status", {}).get("class")
    is_current = copy and uses_class(spec) and spec.get("className", copy["name"]) == copy["name"]
    return ClassCopy.model_validate(copy) if is_current else None


def awaits_class(resource: Object) -> bool:
    """Whether the policy needs a class that the operator has not copied into its status yet."""
    return uses_class(resource["spec"]) and class_copy(resource) is None


def as_applied(resource: Object, manifest: Object) -> Object:
    """A policy as it would be after `kubectl apply` of this manifest."""
    added = (manifest["metadata"].get("annotations") or {}) | {_LAST_APPLIED: json.dumps(manifest, default=str)}
    metadata = resource["metadata"] | {"annotations": resource["metadata"].get("annotations", {}) | added}
    return resource | {"metadata": metadata, "spec": manifest["spec"]}


def written_spec(resource: Object) -> Object:
    """The spec of a policy or a class as its author wrote it, including each keep rule or `undo` that has no value.

    Client-side `kubectl apply` leaves nulls out of the spec that it sends, so `everySteps:` would read as no rule, and
    what it was meant to keep would be pruned. The nulls are still in kubectl's annotation, and are put back from there.
    """
    spec: Object = deepcopy(resource["spec"])
    with suppress(*_NOT_A_SPEC):
        stored = {place: section for place, section, _ in _retention_sections(spec)}
        for place, written, fields in _retention_sections(_last_applied(resource)):
            for field in (field for field in fields if written.get(field, ...) is None and place in stored):
                stored[place].setdefault(field, None)
    return spec


def _last_applied(resource: Object) -> Object:
    spec: Object = json.loads(annotation(resource, _LAST_APPLIED) or "")["spec"]
    return spec


def _retention_sections(spec: Object) -> Iterator[tuple[tuple[str | None, ...], Object, Collection[str]]]:
    """Each section in which a null matters, with a key such as ("fast", "keep") and the fields that may be null."""
    holders: list[tuple[tuple[str | None, ...], Object]] = [((None,), spec.get("source") or {})]
    for tier in spec.get("tiers") or ():
        holders.append(((tier["name"],), tier))
        yield *holders[-1], ["undo"]
        if tier.get("afterFinish"):
            holders.append(((tier["name"], "afterFinish"), tier["afterFinish"]))
            yield *holders[-1], ["after", *KEEP_SECTIONS]
    for place, holder in holders:
        yield from (((*place, key), holder[key], _KEEP_FIELDS) for key in KEEP_SECTIONS if holder.get(key))


def _without_filled_in_defaults(spec: Object, resource: Object) -> Object:
    """The spec without the defaults that the API server has filled in, which would hide the class's values.

    For example, it adds `gpus: 1` to `worker: {runAsUser: 7}`. Such a value counts as the author's own only if the
    last `kubectl apply` had it, or a server-side apply manages it.
    """
    manifests: list[Object] = []
    with suppress(*_NOT_A_SPEC):
        manifests.append({section: set(_last_applied(resource).get(section) or ()) for section in SECTIONS})
    for entry in resource["metadata"].get("managedFields", ()):
        if entry.get("operation") == "Apply":
            managed = entry.get("fieldsV1", {}).get("f:spec", {})
            manifests.append({s: {key.removeprefix("f:") for key in managed.get(f"f:{s}", ())} for s in SECTIONS})
    own = dict(spec)
    for section, model in ((section, model) for section, model in SECTIONS.items() if spec.get(section)):
        defaults = {field.alias: field.default for field in model.model_fields.values()}
        written = {field for manifest in manifests for field in manifest[section]}
        own[section] = {k: v for k, v in spec[section].items() if k in written or v != defaults.get(k, ...)}
    return own
