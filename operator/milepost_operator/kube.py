"""The few calls that Milepost makes to the Kubernetes API, on plain dictionaries.

The official client would add 126 MB to an image that is pulled while training waits.
"""

import json
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from milepost.policy.fields import API_VERSION
from milepost.units import format_time

Object = dict[str, Any]
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
KINDS = {
    "CheckpointPolicy": (API_VERSION, "checkpointpolicies"),
    "Checkpoint": (API_VERSION, "checkpoints"),
    "CheckpointRestore": (API_VERSION, "checkpointrestores"),
    "Deployment": ("apps/v1", "deployments"),
    "Event": ("v1", "events"),
    "Job": ("batch/v1", "jobs"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "Pod": ("v1", "pods"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "ServiceAccount": ("v1", "serviceaccounts"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The object itself was refused, by validation, admission or quota; the server is well."""
        return self.status in (400, 403, 422)


class Kube:
    def __init__(self, timeout: float = 30) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        # urllib3 retries only what is safe to, and heeds Retry-After when the server sheds load.
        retries = urllib3.Retry(3, backoff_factor=0.5, raise_on_status=False)
        certificates = str(_ACCOUNT / "ca.crt")
        self._server = urllib3.HTTPSConnectionPool(
            host, port, timeout=timeout, maxsize=8, retries=retries, ca_certs=certificates
        )

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._request("GET", _path(kind, namespace, name), tolerate=404)

    def list(self, kind: str, namespace: str, **selectors: str) -> list[Object]:
        reply = self._request("GET", _path(kind, namespace), query=selectors)
        return reply["items"] if reply else []

    def serves(self, kind: str) -> bool:
        version, plural = KINDS[kind]
        reply = self._request("GET", f"/apis/{version}", tolerate=404)
        return any(resource["name"] == plural for resource in (reply or {}).get("resources", ()))

    def create(self, body: Object) -> None:
        """One that exists already is a success: every name is derived from what it is for."""
        self._request("POST", _path(body["kind"], body["metadata"]["namespace"]), body, tolerate=409)

    def replace(self, body: Object) -> None:
        self._request("PUT", _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"]), body)

    def apply(self, body: Object) -> None:
        """Create or update it, by server-side apply."""
        path = _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
        self._request("PATCH", path, body, query={"fieldManager": "milepost", "force": "true"})

    def delete(self, kind: str, namespace: str, name: str) -> None:
        self._request("DELETE", _path(kind, namespace, name), query={"propagationPolicy": "Background"}, tolerate=404)

    def set_status(self, resource: Object, fields: Object) -> bool:
        """Replace those of these status fields that differ. The operator and the watcher each have their own."""
        metadata, current = resource["metadata"], resource.get("status", {})
        changes = [{"op": "add", "path": f"/status/{k}", "value": v} for k, v in fields.items() if current.get(k) != v]
        if changes:
            same_object = {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]}
            path = _path(resource["kind"], metadata["namespace"], metadata["name"]) + "/status"
            self._request("PATCH", path, [same_object, *changes], tolerate=404)
        return bool(changes)

    def post_event(self, resource: Object, warning: bool, reason: str, message: str) -> None:
        metadata, now = resource["metadata"], format_time(time.time())
        about = {key: resource[key] for key in ("apiVersion", "kind")} | {
            k: metadata[k] for k in ("namespace", "name", "uid")
        }
        self.create(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"namespace": metadata["namespace"], "name": f"{metadata['name']}.{time.time_ns():x}"},
                "involvedObject": about,
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message[:1024],
                "source": {"component": "milepost"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    def _request(
        self, method: str, path: str, body: Any = None, query: dict[str, str] | None = None, tolerate: int | None = None
    ) -> Object | None:
        patch = "application/json-patch+json" if isinstance(body, list) else "application/apply-patch+yaml"
        headers = {
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}",  # The kubelet rotates it.
            "Content-Type": patch if method == "PATCH" else "application/json",
        }
        url, text = f"{path}?{urlencode(query or {})}", None if body is None else json.dumps(body)
        try:
            response = self._server.request(method, url, text, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"the API server does not answer: {error}") from error
        data = response.data
        if response.status == tolerate:
            return None
        try:
            document: Object = json.loads(data)
        except ValueError:
            raise ApiError(response.status, f"{method} {path}: {data[:200]!r}") from None
        if response.status >= 300:
            raise ApiError(response.status, document.get("message", f"{method} {path} failed"))
        return document


def _path(kind: str, namespace: str, name: str | None = None) -> str:
    """Names come from labels and statuses, which tenants write."""
    version, plural = KINDS[kind]
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{plural}" + (
        f"/{quote(name, safe='')}" if name else ""
    )
