"""The Lease by which the operator shows that it serves a namespace.

Only the operator keeps a policy's conditions up to date, so without it they would stay green for ever.
"""

from datetime import UTC, datetime

from milepost.units import format_duration, parse_time
from milepost_operator.builders.metadata import MANAGED_BY, MANAGER
from milepost_operator.kube import KINDS, Object

NAME = "milepost-operator"
RENEW_SECONDS, DURATION_SECONDS = 10, 60
OPERATOR_DOWN = "the operator is not running, or no longer serves this namespace, so no Job archives new checkpoints"


def lease_for(namespace: str, owner: Object, holder: str, now: float) -> Object:
    """`owner` is one of the namespace's policies, so the Lease goes with the last. An empty holder releases it."""
    renewed = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {
        "apiVersion": KINDS["Lease"][0],
        "kind": "Lease",
        "metadata": {"namespace": namespace, "name": NAME, "labels": {MANAGED_BY: MANAGER}, "ownerReferences": [owner]},
        "spec": {"holderIdentity": holder, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": renewed},
    }


def duration_of(lease: Object) -> int:
    """For how many seconds a renewal holds."""
    return int(lease.get("spec", {}).get("leaseDurationSeconds", DURATION_SECONDS))


def why_lapsed(lease: Object, now: float) -> str | None:
    """None while an operator holds it."""
    spec = lease.get("spec", {})
    silence = max(0, now - parse_time(spec.get("renewTime") or lease["metadata"]["creationTimestamp"]))
    if spec.get("holderIdentity") and silence <= duration_of(lease):
        return None
    return f"{OPERATOR_DOWN}; it was last seen {format_duration(silence)} ago"
