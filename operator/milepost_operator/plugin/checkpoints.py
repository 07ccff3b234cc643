"""A policy's checkpoints, from their objects in the cluster or, for those that have none, from storage."""

from milepost.units import format_bytes
from milepost_operator.objects import POLICY_LABEL, Object
from milepost_operator.plugin.jobs import json_of
from milepost_operator.plugin.kubectl import CHECKPOINTS, Kubectl
from milepost_operator.policy import EffectivePolicy


def checkpoints_of(kubectl: Kubectl, policy: Object, run: str | None = None) -> list[Object]:
    """The policy's Checkpoint objects, oldest first, each with its spec and status merged into one dictionary."""
    items = kubectl.items(CHECKPOINTS, f"{POLICY_LABEL}={policy['metadata']['name']}")
    return _oldest_first([item["spec"] | item["status"] for item in items if run in (None, item["spec"].get("run"))])


def checkpoints_in_storage(kubectl: Kubectl, policy: EffectivePolicy, run: str | None) -> list[Object]:
    """All of one run's checkpoints, in the same form. It takes a Job, and so some seconds."""
    plan = json_of(kubectl, policy, ["plan", *[f"--run={run}"] * bool(run)], read_only=True)
    found = []
    for one in (one for one in plan["checkpoints"] if not one["runFile"]):
        in_source = next((place["reasons"] for place in one["places"] if place["tier"] is None), None)
        copies = [{k: v for k, v in place.items() if k != "keep"} for place in one["places"] if "verified" in place]
        facts = {key: value for key, value in one.items() if key not in ("entries", "runFile", "places")}
        facts |= {"size": format_bytes(one["originalBytes"]), "inSource": bool(in_source), "sourceReasons": in_source}
        if in_source or copies:  # The plan also has the archives that it is about to make.
            found.append({key: value for key, value in facts.items() if value is not None} | {"copies": copies})
    return _oldest_first(found)


def _oldest_first(checkpoints: list[Object]) -> list[Object]:
    def key(c: Object) -> tuple[object, ...]:
        return c.get("run", ""), c["timeline"], c.get("step", -1), c["savedAt"], c.get("exact", True)

    return sorted(checkpoints, key=key)
