"""Turns a policy's conditions false once the operator is gone. An operator that comes back writes them anew."""

import time

from milepost.units import format_time
from milepost_operator import lease
from milepost_operator.kube import Kube, Object
from milepost_operator.resources.status import Condition

_CONDITIONS = {"Synced": "False", "Ready": "False", "Stalled": "True"}


class OperatorCheck:
    """Follows the operator's Lease. It times the renewals by its own clock, so nodes' clocks need not agree."""

    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube, self._namespace, self._name = kube, namespace, name
        self._renewal: str | None = None
        self._unchanged_since: float | None = None

    def look(self, now: float) -> None:
        # If this request fails, the count begins again: the operator may not reach the API server either.
        since, self._unchanged_since = self._unchanged_since, None
        found = self._kube.get("Lease", self._namespace, lease.NAME) or {}
        renewal = found.get("spec", {}).get("renewTime")
        self._unchanged_since = now if since is None or renewal != self._renewal else since
        self._renewal = renewal
        has_lapsed = now - self._unchanged_since >= lease.duration_of(found)
        if has_lapsed and (policy := self._kube.get("CheckpointPolicy", self._namespace, self._name)):
            self._mark(policy)

    def _mark(self, policy: Object) -> None:
        generation, before = policy["metadata"]["generation"], policy.get("status", {}).get("conditions", ())
        since = {(found["type"], found["status"]): found["lastTransitionTime"] for found in before}
        conditions = [
            Condition.model_validate(
                {
                    "type": kind,
                    "status": status,
                    "reason": "OperatorDown",
                    "message": lease.OPERATOR_DOWN,
                    "lastTransitionTime": since.get((kind, status), format_time(time.time())),
                    "observedGeneration": generation,
                }
            ).document()
            for kind, status in _CONDITIONS.items()
        ]
        self._kube.set_status(policy, {"conditions": conditions})
