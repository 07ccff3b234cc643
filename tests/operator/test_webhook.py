import http.client
import json
import ssl
import subprocess
import threading
import urllib.error
import urllib.request

import pytest

from milepost.policy.models import PolicySpec
from milepost_operator.settings import Settings
from milepost_operator.webhook.injection import Injection
from milepost_operator.webhook.server import Server
from support.cluster import labelled_pod
from support.policies import policy_document


def issue(directory, version):
    """As the kubelet does: new files, and then a new link."""
    (new := directory / version).mkdir()
    files = ["-keyout", new / "tls.key", "-out", new / "tls.crt", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=webhook", *files], check=True
    )
    (directory / "link").symlink_to(new / "tls.crt")
    (directory / "link").replace(directory / "tls.crt")
    return ssl.create_default_context(cafile=new / "tls.crt")


def test_a_renewed_certificate_is_served_without_a_restart(tmp_path):
    def post(trust, body=b'{"request": {"uid": "1"}}'):
        return json.load(urllib.request.urlopen(f"https://127.0.0.1:{server.server_port}", body, context=trust))

    first = issue(tmp_path, "first")
    with Server(("127.0.0.1", 0), tmp_path, lambda request: request) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert post(first) == {"uid": "1"}
        second = issue(tmp_path, "second")
        assert post(second) == {"uid": "1"}
        with pytest.raises(urllib.error.URLError, match="CERTIFICATE_VERIFY_FAILED"):
            post(first)
        with pytest.raises(urllib.error.HTTPError, match="expected an AdmissionReview"):
            post(second, b"[]")
        server.shutdown()


def test_no_connection_is_kept_that_would_outlive_the_pods_place_in_the_service(tmp_path):
    trust = issue(tmp_path, "first")
    with Server(("127.0.0.1", 0), tmp_path, lambda request: request) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        connection = http.client.HTTPSConnection("127.0.0.1", server.server_port, context=trust)
        connection.request("POST", "/", b'{"request": {"uid": "1"}}')
        reply = connection.getresponse()
        assert json.load(reply) == {"uid": "1"} and reply.will_close
        server.shutdown()


def inject(pod, **worker):
    spec = {"source": {"claimName": "training"}, "tiers": [{"name": "s3", "s3": {"bucket": "b"}}], "worker": worker}
    policy = policy_document(spec)
    policy["metadata"] |= {"namespace": "team", "uid": "abcdef"}
    injection = Injection(pod, policy, PolicySpec.model_validate(spec), Settings(image="slim", gpu_image="gpu"))
    return injection.apply(["training"])["spec"], injection.warnings


def test_resume_has_the_trainers_user_and_none_of_its_privileges():
    pod = labelled_pod("pod", "train", securityContext={"runAsGroup": 7}, restartPolicy="Never")
    [trainer] = pod["spec"]["containers"]
    trainer["securityContext"] = {"runAsUser": 0, "privileged": True, "capabilities": {"add": ["IPC_LOCK", "FOWNER"]}}
    hardened = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True}
    assert inject(pod, runAsUser=5)[0]["initContainers"][0]["securityContext"] == {
        "runAsUser": 0,
        "capabilities": {"add": ["FOWNER"]},
        **hardened,
    }

    del trainer["securityContext"]
    spec, warnings = inject(pod, runAsUser=5)
    assert (
        spec["initContainers"][0]["securityContext"] == {"runAsUser": 5, "runAsGroup": 7, **hardened} and not warnings
    )
    assert "resumes as user 1000" in inject(pod)[1][0]


def test_a_claim_that_the_trainer_has_part_of_is_mounted_whole_from_the_same_volume():
    pod = labelled_pod("pod", "train", initContainers=[{"name": "chown"}])
    pod["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "run"
    pod["spec"]["containers"].insert(0, {"name": "proxy"})
    spec, _ = inject(pod)
    own, resume, _ = spec["initContainers"]
    assert own == {"name": "chown"} and spec["containers"][0] == {"name": "proxy"}
    assert {"name": "data", "mountPath": "/milepost/volumes/training"} in resume["volumeMounts"]
    assert sum("persistentVolumeClaim" in volume for volume in spec["volumes"]) == 1
