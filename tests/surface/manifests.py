"""What is read from files that ship: pyproject.toml, the CRDs and the chart."""

import json
import subprocess

import yaml

from surface.facts import CHOICE, literal

_BOUNDS = {
    "minimum": "value >=",
    "maximum": "value <=",
    "minLength": "length >=",
    "maxLength": "length <=",
    "minItems": "items >=",
    "maxItems": "items <=",
    "minProperties": "keys >=",
    "maxProperties": "keys <=",
}
_OTHER_DEMANDS = ("pattern", "format", "uniqueItems", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_DEVELOPMENT_EXTRAS = ("dev", "benchmark", "fuzz")
# The chart as it installs by default, and with each optional object.
_RENDERINGS = (
    (),
    (
        "metrics.serviceMonitor.enabled=true",
        "metrics.alerts.enabled=true",
        "metrics.dashboard.enabled=true",
        "networkPolicy.enabled=true",
        "networkPolicy.apiServers[0].ipBlock.cidr=10.0.0.0/28",
        "webhook.certManager.enabled=true",
        "watchNamespaces={team}",
        "crds.install=false",
    ),
)


def _load_all(text):
    return filter(None, yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def package(tree):
    name = tree.project["name"]
    yield from (f"{name}: installs the program {program}" for program in tree.project["scripts"])
    extras = tree.project["optional-dependencies"]
    yield from (f"{name}: has the extra {extra}" for extra in extras if not extra.startswith(_DEVELOPMENT_EXTRAS))


def resources(tree):
    for definition in (found for path in (tree.root / "crds").glob("*.yaml") for found in _load_all(path.read_text())):
        spec = definition["spec"]
        kind = spec["names"]["kind"]
        yield f"{kind}: is {spec['scope']} in {spec['group']}"
        for key, names in spec["names"].items():
            yield from (f"{kind}: has {key} {name}" for name in (names if isinstance(names, list) else [names]))
        for version in (version for version in spec["versions"] if version["served"]):
            subject = f"{kind}/{version['name']}"
            yield from (f"{subject}: has the subresource {name}" for name in version.get("subresources", ()))
            for column in version.get("additionalPrinterColumns", ()):
                yield f"{subject}: has the column {column['name']}"
            yield from _schema(subject, version["schema"]["openAPIV3Schema"], {})


def values(tree):
    schema = json.loads((tree.chart / "values.schema.json").read_text())
    yield from _schema("Values", schema, schema)
    yield from _defaults("Values", yaml.safe_load((tree.chart / "values.yaml").read_text()))


def _schema(subject, schema, root):
    if reference := schema.get("$ref"):
        _, section, name = reference.split("/")
        schema = root[section][name] | schema
    yield f"{subject}: exists"
    types = ["integer", "string"] if schema.get("x-kubernetes-int-or-string") else schema.get("type", [])
    yield from (f"{subject}: takes {name}" for name in ([types] if isinstance(types, str) else types))
    if "default" in schema:
        yield f"{subject}: has a default"
        yield from _defaults(subject, schema["default"])
    if "enum" in schema:
        yield f"{subject}: {CHOICE}"
        yield from (f"{subject}: accepts {literal(choice)}" for choice in schema["enum"])
    yield from (f"{subject}: requires {bound} {schema[key]}" for key, bound in _BOUNDS.items() if key in schema)
    yield from (f"{subject}: requires {key} {literal(schema[key])}" for key in _OTHER_DEMANDS if key in schema)
    for validation in schema.get("x-kubernetes-validations", ()):
        yield f"{subject}: requires that {' '.join(validation['rule'].split())}"
    if schema.get("additionalProperties") is False:
        yield f"{subject}: requires known keys"
    for name, field in schema.get("properties", {}).items():
        if not field.get("description", "").startswith("Internal, and may change"):
            yield from _schema(f"{subject}.{name}", field, root)
            if name in schema.get("required", ()) and "default" not in field:
                yield f"{subject}: requires {name}"
    for key, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(key), dict):
            yield from _schema(subject + suffix, schema[key], root)


def _defaults(subject, default):
    """A fact for each leaf, so that a mapping may gain keys."""
    if isinstance(default, dict):
        for key, value in default.items():
            yield from _defaults(f"{subject}.{key}", value)
    else:
        yield f"{subject}: defaults to {literal(default)}"


def alerts(tree):
    for group in yaml.safe_load((tree.chart / "files/alerts.yaml").read_text())["groups"]:
        for rule in (rule for rule in group["rules"] if "alert" in rule):
            yield f"{rule['alert']}: exists"
            yield from (f"{rule['alert']}: has the label {key}={value}" for key, value in rule["labels"].items())


def rendered(tree):
    """The names, labels, annotations and ports by which other objects refer to those of the chart."""
    for settings in _RENDERINGS:
        options = [f"--set={setting}" for setting in ("image.repository=example", *settings)]
        command = [tree.helm(), "template", "milepost", tree.chart, *options]
        for found in _load_all(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout):
            subject, spec = f"{found['kind']}/{found['metadata']['name']}", found.get("spec", {})
            yield f"{subject}: exists" + " by default" * (not settings)
            yield from _metadata(subject, found["metadata"])
            if found["kind"] == "Service":
                yield from (f"{subject}: has the port {port['port']}" for port in spec["ports"])
            if found["kind"] == "Deployment":
                # A selector cannot be changed, so an upgrade would fail even if it only gained a label.
                yield f"{subject}: selects exactly {literal(spec['selector'])}"
                yield from _metadata(f"{subject} pod", spec["template"]["metadata"])


def _metadata(subject, metadata):
    for key, value in (metadata.get("labels") or {}).items():
        yield f"{subject}: has the label {key}" + f"={value}" * (key != "app.kubernetes.io/version")
    yield from (f"{subject}: has the annotation {key}" for key in metadata.get("annotations") or ())
