"""The operator. kopf watches; each event queues the resource that it concerns for its reconciler."""

import logging
import os
import time
from typing import Any

import kopf

from milepost_operator.builders.metadata import MANAGED_BY, MANAGER, OWNER_LABELS
from milepost_operator.controllers.policy import reconcile_policy
from milepost_operator.controllers.queue import WorkQueue
from milepost_operator.controllers.restore import reconcile_restore
from milepost_operator.kube import KINDS, Kube
from milepost_operator.settings import Settings

_RECONCILERS = {"CheckpointPolicy": reconcile_policy, "CheckpointRestore": reconcile_restore}
_CHILDREN = ("Deployment", "Job", "Pod")
# A backstop for a missed event, and what puts back a watcher's Role if someone removes it.
_RESYNC_SECONDS = 300
Key = tuple[str, str, str]


def _operator_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # so that it needs no rights to CRDs and namespaces
    settings.posting.enabled = False
    settings.watching.server_timeout, settings.watching.client_timeout = 300, 330
    settings.networking.connect_timeout, settings.networking.request_timeout = 10, 60
    for kind in _CHILDREN:
        settings.watching.label_selectors[KINDS[kind]] = f"{MANAGED_BY}={MANAGER}"
    return settings


def _registry(queue: WorkQueue[Key]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def changed(resource: kopf.Resource, namespace: str | None, name: str, labels: kopf.Labels, **_: Any) -> None:
        if resource.kind in _RECONCILERS:
            queue.add((str(resource.kind), str(namespace), name))
        else:
            for kind, label in OWNER_LABELS.items():
                if label in labels:
                    queue.add((kind, str(namespace), labels[label]), delay=0.2)

    for kind in (*_RECONCILERS, *_CHILDREN):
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
    kube, settings = Kube(), Settings.from_environment()
    # kopf looks for its resources once, and on a first install the CRDs may not be served yet.
    while missing := [kind for kind in _RECONCILERS if not kube.serves(kind)]:
        logging.warning("waiting for the CRD of %s", missing[0])
        time.sleep(2)

    def reconcile(key: Key) -> float | None:
        resource = kube.get(*key)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        again_in = _RECONCILERS[key[0]](kube, settings, resource)
        return min(again_in or _RESYNC_SECONDS, _RESYNC_SECONDS) if key[0] == "CheckpointPolicy" else again_in

    address = os.environ["POD_IP"]
    kopf.run(
        registry=_registry(WorkQueue(reconcile)),
        settings=_operator_settings(),
        standalone=True,
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
        liveness_endpoint=f"http://{f'[{address}]' if ':' in address else address}:8080/healthz",
    )


if __name__ == "__main__":
    main()
