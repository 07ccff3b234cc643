"""`python -m milepost_operator.resources.crds REPOSITORY` writes the CRDs, the chart's copies, and their manual."""

import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from milepost.policy.fields import GROUP, VERSION, cel
from milepost.policy.keep import Keep, KeepWeights
from milepost.policy.models import PolicySpec
from milepost_operator.resources.checkpoint import CheckpointSpec, CheckpointStatus
from milepost_operator.resources.manual import fields_page
from milepost_operator.resources.restore import RestoreSpec, RestoreStatus
from milepost_operator.resources.status import PolicyStatus

Schema = dict[str, Any]
_HEADER = "# Generated from the models by `make generate`. Do not edit.\n"
_RULES = "x-kubernetes-validations"


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _column(name: str, path: str, kind: str = "string", wide: bool = False) -> Schema:
    return {"name": name, "type": kind, "jsonPath": path, **({"priority": 1} if wide else {})}


_AGE = _column("Age", ".metadata.creationTimestamp", "date")


def definitions() -> list[Schema]:
    return [
        _definition(
            ("CheckpointPolicy", "checkpointpolicies", "ckptpolicy"),
            "Says where a training run saves its checkpoints, which tiers keep them, and for how long.",
            (PolicySpec, PolicyStatus),
            [
                _column("Ready", _condition("Ready", "status")),
                _column("Synced", _condition("Synced", "status")),
                _column("Latest", ".status.inventory.latest.step", "integer"),
                _column("Checkpoints", ".status.inventory.checkpoints", "integer"),
                _column("Stored", ".status.inventory.stored"),
                _column("Layout", ".status.inventory.layout", wide=True),
                _AGE,
                _column("Status", _condition("Ready", "message")),
            ],
        ),
        _definition(
            ("Checkpoint", "checkpoints", "ckpt"),
            "One checkpoint, as Milepost sees it in storage. Changing or deleting this object changes nothing there.",
            (CheckpointSpec, CheckpointStatus),
            [
                _column("Policy", ".spec.policyName"),
                _column("Run", ".spec.run"),
                _column("Step", ".spec.step", "integer"),
                _column("Size", ".status.size"),
                _column("Ratio", ".status.ratio"),
                _column("Places", ".status.places"),
                _column("Pinned", ".status.pinned", "boolean"),
                _column("Resumable", ".spec.resumable", "boolean"),
                _column("Abandoned", ".status.abandoned", "boolean"),
                _column("Saved", ".spec.savedAt", "date"),
                _column("ID", ".spec.id", wide=True),
                _column("Timeline", ".spec.timeline", "integer", wide=True),
            ],
        ),
        _definition(
            ("CheckpointRestore", "checkpointrestores", "ckptrestore"),
            "Restores one checkpoint of a policy to a volume, once.",
            (RestoreSpec, RestoreStatus),
            [
                _column("Policy", ".spec.policyName"),
                _column("Ready", _condition("Ready", "status")),
                _column("Checkpoint", ".status.checkpoint.name"),
                _column("Tier", ".status.tier"),
                _AGE,
                _column("Status", _condition("Ready", "message")),
            ],
        ),
    ]


def _definition(
    names: tuple[str, str, str],
    description: str,
    models: tuple[type[BaseModel], type[BaseModel]],
    columns: list[Schema],
) -> Schema:
    kind, plural, short_name = names
    spec, status = structural(models[0], defaults=True), structural(models[1], defaults=False)
    schema: Schema = {
        "type": "object",
        "description": description,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string", "description": "The group and version of this schema."},
            "kind": {"type": "string", "description": "The kind of resource."},
            "metadata": {"type": "object"},
            "spec": {
                **spec,
                "description": "What is asked for." if kind != "Checkpoint" else "Facts that never change.",
            },
            "status": {**status, "description": "What Milepost has observed."},
        },
    }
    version = {"name": VERSION, "served": True, "storage": True, "additionalPrinterColumns": columns}
    if kind != "Checkpoint":
        # kstatus takes a resource without a status for finished, so a new one says that nothing has seen it yet.
        schema["properties"]["status"]["default"] = {"observedGeneration": -1}
        schema |= cel(("size(self.metadata.name) <= 63", "the name becomes a label, so use 63 characters at most"))
        version["subresources"] = {"status": {}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Removing a CRD would remove every policy of the cluster with it.
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": plural,
                "singular": kind.lower(),
                "shortNames": [short_name],
                "categories": ["milepost"],
            },
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def structural(model: type[BaseModel], defaults: bool) -> Schema:
    """Pydantic's JSON Schema in the form that Kubernetes takes: no references, no null types and no titles."""
    root = model.model_json_schema()
    models = root.pop("$defs", {})
    # The API server drops a null unless its field is nullable, and a keep rule without a value must stop pruning.
    for keep in models.keys() & {Keep.__name__, KeepWeights.__name__}:
        for rule in models[keep]["properties"].values():
            rule["nullable"] = True

    def convert(node: Schema) -> Schema:
        node = dict(node)
        if "anyOf" in node:
            [inner] = (choice for choice in node.pop("anyOf") if choice.get("type") != "null")
            return convert(inner | node)
        if "$ref" in node:
            return convert(models[node.pop("$ref").rpartition("/")[2]] | node)
        node.pop("title", None)
        if not defaults or node.get("default") is None:
            node.pop("default", None)
        if "description" in node:
            node["description"] = " ".join(node["description"].split())
        if "properties" in node:
            node.pop("additionalProperties", None)
            node["properties"] = {name: convert(child) for name, child in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if key in node:
                node[key] = convert(node[key])
        if node.get("type") == "integer":
            node["format"] = "int64"
        return dict(
            sorted(node.items(), key=lambda item: (item[0] != "description", item[0] in ("properties", _RULES)))
        )

    return convert(root)


def generated_files() -> dict[str, str]:
    """Their contents, by path in the repository."""
    files = {"docs/fields.md": fields_page(definitions())}
    for definition in definitions():
        name = f"{definition['spec']['names']['plural']}.yaml"
        text = _HEADER + yaml.dump(definition, Dumper=_Dumper, sort_keys=False, width=120)
        files[f"crds/{name}"] = text
        # As templates and not in the chart's crds/, which `helm upgrade` would never update.
        files[f"charts/milepost/templates/crds/{name}"] = f"{{{{- if .Values.crds.install }}}}\n{text}{{{{- end }}}}\n"
    return files


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


if __name__ == "__main__":
    for relative, contents in generated_files().items():
        path = Path(sys.argv[1], relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents)
