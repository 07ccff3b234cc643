"""Reads a CheckpointPolicy resource as its author wrote it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy

from milepost.policy.keep import Keep
from milepost.policy.loading import validate
from milepost.policy.models import Policy
from milepost_operator.kube import Object

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_KEEP_FIELDS = {field.alias for field in Keep.model_fields.values()}


def parse_policy(resource: Object) -> Policy:
    """The policy, with the keep rules that were written without a value. Raises Invalid.

    Client-side `kubectl apply` leaves nulls out of the spec that it sends, so `everySteps:` would read as no rule, and
    what it was meant to keep would be pruned. The nulls are still in kubectl's annotation, and are put back from there.
    """
    spec, applied = deepcopy(resource["spec"]), resource["metadata"].get("annotations", {}).get(_LAST_APPLIED, "")
    stored = dict(_keep_sections(spec))
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):  # It can hold any text.
        written_spec = json.loads(applied)["spec"]
        for place, written in _keep_sections(written_spec):
            for rule, value in written.items():
                if value is None and rule in _KEEP_FIELDS and place in stored:
                    stored[place].setdefault(rule, None)
        empty = {tier["name"] for tier in written_spec["tiers"] if tier.get("undo", ...) is None}
        for tier in (tier for tier in spec["tiers"] if tier["name"] in empty):
            tier.setdefault("undo", None)
    return validate(Policy, resource | {"spec": spec})


def _keep_sections(spec: Object) -> Iterator[tuple[tuple[str | None, str], Object]]:
    """Each `keep` and `keepWeights`, with the name of its tier (None for the source) and its own."""
    for place in (spec.get("source") or {}, *spec["tiers"]):
        yield from (((place.get("name"), field), place[field]) for field in ("keep", "keepWeights") if place.get(field))
