"""What is read from imported code: the signatures of `milepost.torch`, the error classes and the metrics."""

import dataclasses
import importlib
import inspect
import sys
from pathlib import Path

import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from surface.options import root_command

_PUBLIC_MODULES = ("milepost.torch", "milepost.torch.lightning", "milepost.numpy")
# These are always caught, so no output has their reasons.
_INTERNAL_ERRORS = {"Incomplete"}


def signatures(tree):
    for module in map(importlib.import_module, _PUBLIC_MODULES):
        for name in module.__all__:
            subject, found = f"{module.__name__}.{name}", getattr(module, name)
            yield from _class(subject, found) if inspect.isclass(found) else _function(subject, found)


def _class(subject, found):
    yield f"{subject}: is a class"
    foreign = [base for base in found.__mro__[:-1] if not base.__module__.startswith("milepost")]
    own = [base for base in found.__mro__[:-1] if base not in foreign]
    # Only the bases that Milepost names itself: what those derive from is up to their libraries.
    for base in (base for derived in own for base in derived.__bases__):
        if base in foreign:
            yield f"{subject}: derives from {base.__name__} of {base.__module__.partition('.')[0]}"
        elif base.__name__ in sys.modules[_PUBLIC_MODULES[0]].__all__:
            yield f"{subject}: derives from {base.__name__}"
    if dataclasses.is_dataclass(found):
        yield from (f"{subject}.{field.name}: is a field of type {_type(field)}" for field in dataclasses.fields(found))
    elif not issubclass(found, BaseException):  # Callers only receive records and errors, and construct the rest.
        yield from _function(subject, found)
    # The methods that DCP and Lightning call. Any others are Milepost's own business.
    for name, method in (item for base in own for item in vars(base).items()):
        if inspect.isfunction(method) and name[0] != "_" and any(hasattr(base, name) for base in foreign):
            yield from _function(f"{subject}.{name}", method)


def _type(field):
    return field.type.__name__ if inspect.isclass(field.type) else field.type


def _function(subject, function):
    yield f"{subject}: can be called"
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items(), 1):
        kind = parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject}: takes any {kind.description} arguments"
        elif name != "self":
            if kind != parameter.KEYWORD_ONLY:
                yield f"{subject}({name}): has position {position}"
            if kind != parameter.POSITIONAL_ONLY:
                yield f"{subject}({name}): can be given by name"
            if parameter.default is parameter.empty:
                yield f"{subject}: requires {name}"
            else:
                yield f"{subject}({name}): defaults to {parameter.default!r}"


def errors(tree):
    """The reason and exit code of each error class. outputs.py also provokes those that a command can be made to."""
    root_command(tree, "milepost")
    classes = _loaded("milepost", "MilepostError").__subclasses__()
    for found in classes:
        classes += found.__subclasses__()
        if found.__name__ not in _INTERNAL_ERRORS:
            error = found.__new__(found)
            yield f"{error.reason}: has exit code {error.exit_code}"


def metrics(tree):
    """What a scrape returns once the operator follows the policy in cluster.yaml."""
    importlib.import_module("milepost_operator.__main__")
    policy = yaml.safe_load(Path(__file__).with_name("cluster.yaml").read_text())["checkpointpolicies"]
    status = _loaded("milepost_operator", "PolicyStatus").model_validate(policy["status"])
    _loaded("milepost_operator", "follow")("team", "run", status)
    for family in text_string_to_metric_families(generate_latest().decode()):
        for sample in family.samples if family.name.startswith("milepost") else ():
            yield f"{sample.name}: has type {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name}: has the label {label}"
                if label not in ("namespace", "policy", "tier", "version"):
                    yield f"{sample.name}: has a series with {label}={value}"


def _loaded(package, name):
    """The class or function of this name, in whichever imported module of the package defines it."""
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] == package and getattr(vars(module).get(name), "__module__", None) == path:
            return vars(module)[name]
    raise LookupError(f"no module of {package} defines {name}; if it was renamed, use its new name in {__file__}")
