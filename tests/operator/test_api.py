"""What the Kubernetes client sends, and what it makes of the replies of a scripted server on the loopback address."""

import datetime
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
import urllib3
from kubernetes.config import ConfigException, incluster_config

from milepost_operator.api import ApiError, Kube
from support.certificates import issue

JOB = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": "team", "name": "a", "uid": "1"}}
SILENCE = None


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, _, query = self.path.partition("?")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        request = SimpleNamespace(path=path, query=dict(parse_qsl(query)), headers=self.headers, body=body)
        self.server.requests.append(request)
        reply = self.server.replies.pop(0) if self.server.replies else (200, {})
        if reply is SILENCE:
            self.rfile.read()
            return
        status, document = reply
        data = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 429:
            self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Records `requests`, and gives `replies` in order. `connect` makes a client for it."""
    monkeypatch.setattr(urllib3.Retry, "sleep", lambda *_: None)
    issue(tmp_path, "server")
    (tmp_path / "ca.crt").symlink_to(tmp_path / "tls.crt")
    (tmp_path / "token").write_text("first")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server/tls.crt", tmp_path / "server/tls.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as found:
        found.socket, found.requests, found.replies = tls.wrap_socket(found.socket, server_side=True), [], []
        environ = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(found.server_port)}
        found.connect = lambda timeout=30: Kube(timeout, tmp_path, environ)
        threading.Thread(target=found.serve_forever, args=(0.01,)).start()
        yield found
        found.shutdown()


def test_a_list_follows_every_page_even_an_empty_one(server):
    pages = [([1, 2], "a/b+="), ([], "c"), ([3], "")]
    server.replies += [(200, {"items": items, "metadata": {"continue": token}}) for items, token in pages]
    assert server.connect().list("Job", "", labelSelector="a=b,c!=d") == [1, 2, 3]
    first = {"limit": "500", "labelSelector": "a=b,c!=d"}
    assert [r.query for r in server.requests] == [first, first | {"continue": "a/b+="}, first | {"continue": "c"}]
    assert {request.path for request in server.requests} == {"/apis/batch/v1/jobs"}


def test_a_list_whose_next_page_has_expired_fails_and_is_not_taken_for_complete(server):
    server.replies += [(200, {"items": [1], "metadata": {"continue": "a"}}), (410, {"message": "too old"})]
    with pytest.raises(ApiError, match="too old"):
        server.connect().list("Pod", "team")


def test_a_name_from_a_status_stays_a_name(server):
    kube = server.connect()
    assert [kube.get("Job", "team", name) for name in ("", ".", "..")] == [None] * 3 and not server.requests
    kube.get("Job", "team", "../?watch=true")
    assert server.requests[0].path.endswith("/team/jobs/..%2F%3Fwatch%3Dtrue")


def test_each_write_has_its_content_type_and_only_changed_status_fields_are_patched(server):
    kube, job = server.connect(), JOB | {"status": {"same": 1}}
    kube.create(JOB)
    kube.apply(JOB)
    kube.set_status(job, {"same": 1})
    kube.set_status(job, {"same": 1, "new": {"empty": None}})
    uid = {"op": "test", "path": "/metadata/uid", "value": "1"}
    assert [(request.headers["Content-Type"], request.body) for request in server.requests] == [
        ("application/json", JOB),
        ("application/apply-patch+yaml", JOB),
        ("application/json-patch+json", [uid, {"op": "add", "path": "/status/new", "value": {"empty": None}}]),
    ]


def test_a_missing_or_existing_object_is_no_error_and_other_failures_keep_their_status(server):
    kube = server.connect()
    server.replies += [(404, {}), (404, {}), (409, {})]
    assert kube.get("Job", "team", "a") is kube.delete("Job", "team", "a") is kube.create(JOB) is None
    for status, reply, is_refusal in ((403, {"message": "quota"}, True), (502, b"<p>quota", False)):
        server.replies.append((status, reply))
        with pytest.raises(ApiError, match="quota") as raised:
            kube.create(JOB)
        assert (raised.value.status, raised.value.is_refusal) == (status, is_refusal)


def test_a_read_is_retried_when_the_server_sheds_load_or_is_silent_and_a_create_is_not(server):
    server.replies += [(429, {}), (200, JOB)]
    assert server.connect().get("Job", "team", "a") == JOB
    server.replies += [SILENCE, (200, JOB), SILENCE]
    kube = server.connect(timeout=0.4)
    assert kube.get("Job", "team", "a") == JOB
    with pytest.raises(ApiError, match="does not answer") as raised:
        kube.create(JOB)
    assert raised.value.status == 0 and len(server.requests) == 5


def test_a_rotated_token_is_used_a_minute_later(server, tmp_path, monkeypatch):
    kube, later = server.connect(), datetime.datetime.now() + datetime.timedelta(seconds=61)  # noqa: DTZ005
    kube.get("Job", "team", "a")
    (tmp_path / "token").write_text("second")
    monkeypatch.setattr(incluster_config, "datetime", SimpleNamespace(datetime=SimpleNamespace(now=lambda: later)))
    kube.get("Job", "team", "a")
    assert [request.headers["Authorization"].lower() for request in server.requests] == [
        "bearer first",
        "bearer second",
    ]


def test_a_server_that_the_accounts_authority_did_not_certify_gets_no_request(server, tmp_path):
    issue(tmp_path, "another")
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        server.connect().get("Job", "team", "a")
    assert not server.requests


def test_a_proxy_in_the_environment_is_not_used(server, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{server.server_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server.replies.append((200, JOB))
    assert server.connect().get("Job", "team", "a") == JOB


def test_without_a_named_server_there_is_no_default(tmp_path):
    with pytest.raises(ConfigException, match="not set"):
        Kube(account=tmp_path, environ={})
