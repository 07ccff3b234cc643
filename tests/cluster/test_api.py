"""The operator's Kubernetes client against the real API server."""

import json
import shutil
import sys

import pytest

from support import api, rig
from support.cluster import inside

pytestmark = pytest.mark.cluster
# It runs in the cluster's network. urllib3 logs each request.
LIST_CLAIMS = """
import json, logging, pathlib, sys
from milepost_operator.api import Kube
logging.basicConfig(level=logging.DEBUG)
environ = {"KUBERNETES_SERVICE_HOST": "10.77.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
kube = Kube(account=pathlib.Path(sys.argv[1]), environ=environ)
claims = kube.list("PersistentVolumeClaim", sys.argv[2], limit=3, labelSelector="wanted=True")
print(json.dumps([claim["metadata"]["name"] for claim in claims]))
"""


def test_a_list_is_fetched_in_pages_and_is_complete(team, tmp_path):
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    for number in range(10):
        metadata = {"name": f"claim-{number}", "labels": {"wanted": str(number not in (2, 5))}}
        api.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}, team.name)
    token = inside("kubectl", "create", "token", "milepost-operator", "-nmilepost-system").stdout
    (tmp_path / "token").write_text(token.strip())
    shutil.copy(rig.ROOT / "state/pki/ca.crt", tmp_path)

    result = inside(sys.executable, "-c", LIST_CLAIMS, tmp_path, team.name)
    assert json.loads(result.stdout) == [f"claim-{number}" for number in (0, 1, 3, 4, 6, 7, 8, 9)]
    requests = [line for line in result.stderr.splitlines() if "persistentvolumeclaims?limit=3" in line]
    assert ["continue=" in request for request in requests] == [False, True, True]
