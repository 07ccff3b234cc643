"""The operator. kopf watches; each event queues the resource that it concerns for its reconciler."""

import logging
import os
import time
from typing import Any

import kopf
from prometheus_client import start_http_server

from milepost.policy.fields import GROUP
from milepost_operator import metrics
from milepost_operator.builders.metadata import MANAGED_BY, MANAGER, OWNER_LABELS, ROLE, TRAINER_LABEL, TRAINER_ROLE
from milepost_operator.controllers.capacity import Capacity, has_ended
from milepost_operator.controllers.disruptions import Signs, signs_of
from milepost_operator.controllers.leases import Leases
from milepost_operator.controllers.policy import reconcile_policy
from milepost_operator.controllers.queue import WorkQueue
from milepost_operator.controllers.restore import reconcile_restore
from milepost_operator.kube import KINDS, Kube
from milepost_operator.settings import Settings

_CLAIM = "PersistentVolumeClaim"
_SELECTORS = {"Deployment": f"{MANAGED_BY}={MANAGER}", "Job": f"{MANAGED_BY}={MANAGER}", "Pod": ROLE}
# A backstop for a missed event, and what puts back a watcher's Role if someone removes it.
_RESYNC_SECONDS = 300
Key = tuple[str, str, str]


def _operator_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # so that it needs no rights to CRDs and namespaces
    settings.posting.enabled = False
    # It sets none. With the default name, kopf would try to remove those of other kopf operators.
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.watching.server_timeout, settings.watching.client_timeout = 300, 330
    settings.networking.connect_timeout, settings.networking.request_timeout = 10, 60
    for kind, selector in _SELECTORS.items():
        settings.watching.label_selectors[KINDS[kind]] = selector
    return settings


def _registry(queue: WorkQueue[Key], signs: Signs, capacity: Capacity) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def changed(resource: kopf.Resource, body: kopf.Body, type: str | None, **_: Any) -> None:
        namespace, labels = body.metadata.namespace, body.metadata.labels
        if resource.kind in OWNER_LABELS:
            queue.add((str(resource.kind), str(namespace), str(body.metadata.name)))
        elif resource.kind == _CLAIM:
            if type is not None:  # At the start, every policy has an event of its own.
                queue.add((_CLAIM, str(namespace), str(body.metadata.name)), delay=0.2)
        elif labels.get(ROLE) == TRAINER_ROLE:
            for sign in signs_of(dict(body)) if TRAINER_LABEL in labels else ():
                signs.add(str(namespace), labels[TRAINER_LABEL], sign)
                queue.add(("CheckpointPolicy", str(namespace), labels[TRAINER_LABEL]), delay=0.2)
        else:
            if resource.kind == "Job" and (type == "DELETED" or has_ended(dict(body))):
                capacity.recount()
            for kind, label in OWNER_LABELS.items():
                if label in labels:
                    queue.add((kind, str(namespace), labels[label]), delay=0.2)

    for kind in (*OWNER_LABELS, *_SELECTORS, _CLAIM):
        kopf.on.event(*KINDS[kind], id=kind, registry=registry)(changed)

    @kopf.on.login(registry=registry)
    def login(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**context)

    @kopf.on.probe(registry=registry)
    def reconcilers(**_: Any) -> str:
        if queue.is_stuck():
            raise kopf.PermanentError("a reconciler is stuck")
        return "working"

    return registry


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "kopf.activities.probe", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    kube, settings, signs = Kube(), Settings.from_environment(), Signs()
    # kopf looks for its resources once, and on a first install the CRDs may not be served yet.
    while missing := [kind for kind in OWNER_LABELS if not kube.serves(kind)]:
        logging.warning("waiting for the CRD of %s", missing[0])
        time.sleep(2)

    def reconcile(key: Key) -> float | None:
        if key[0] == _CLAIM:
            for policy in kube.list("CheckpointPolicy", key[1]):
                places = (policy["spec"].get("source", {}), *policy["spec"]["tiers"])
                if any(place.get("claimName") == key[2] for place in places):
                    queue.add(("CheckpointPolicy", key[1], policy["metadata"]["name"]))
            return None
        found = kube.get(*key)
        resource = found if found and "deletionTimestamp" not in found["metadata"] else None
        if key[0] == "CheckpointRestore":
            return reconcile_restore(kube, settings, capacity, resource) if resource else None
        leases.follow(*key[1:], resource)
        with signs.taken(*key[1:]) as seen:
            if resource is None:
                metrics.follow(*key[1:], None)
                return None
            return min(reconcile_policy(kube, settings, capacity, resource, seen) or _RESYNC_SECONDS, _RESYNC_SECONDS)

    address, queue = os.environ["POD_IP"], WorkQueue(reconcile)
    capacity, leases = Capacity(kube, settings, queue.add), Leases(kube, queue.is_stuck)
    start_http_server(metrics.PORT, address)
    kopf.run(
        registry=_registry(queue, signs, capacity),
        settings=_operator_settings(),
        standalone=True,
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
        liveness_endpoint=f"http://{f'[{address}]' if ':' in address else address}:8080/healthz",
    )
    leases.release()


if __name__ == "__main__":
    main()
