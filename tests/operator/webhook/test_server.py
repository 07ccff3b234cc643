"""The webhook's HTTPS server: certificates, limits, slow clients, slow answers and shutdown."""

import asyncio
import http.client
import json
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from milepost_operator.webhook import server
from support.certificates import issue

REVIEW = b'{"request": {"uid": "1"}}'
BLOCKING_REVIEW = b'{"request": {"blocks": true}}'


class Webhook:
    """A real server that echoes each request. A request with `blocks` is answered once `release` is set."""

    def __init__(self, directory):
        self.trust, self.blocked, self.release = issue(directory, "first"), threading.Semaphore(0), threading.Event()
        self._started, self.stop = Future(), threading.Event()
        self.thread = threading.Thread(target=asyncio.run, args=(self._serve(directory),))

    def __enter__(self):
        self.thread.start()
        self.port = self._started.result(30)
        return self

    def __exit__(self, *_):
        self.release.set()
        self.stop.set()
        self.thread.join()

    async def _serve(self, directory):
        async with server.serving("127.0.0.1", 0, directory, self._answer) as port:
            self._started.set_result(port)
            await asyncio.to_thread(self.stop.wait)

    def _answer(self, request):
        if "blocks" in request:
            self.blocked.release()
            self.release.wait()
        if "fails" in request:
            raise RuntimeError("a bug")
        return request

    def post(self, body=REVIEW, trust=None):
        url = f"https://127.0.0.1:{self.port}/?timeout=10s"
        with urllib.request.urlopen(url, body, timeout=30, context=trust or self.trust) as reply:
            return json.load(reply)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)


@pytest.fixture
def webhook(tmp_path):
    with Webhook(tmp_path) as started:
        yield started


def test_a_renewed_certificate_is_served_without_a_restart(webhook, tmp_path):
    assert webhook.post() == {"uid": "1"}
    second = issue(tmp_path, "second")
    assert webhook.post(trust=second) == {"uid": "1"}
    with pytest.raises(urllib.error.URLError, match="CERTIFICATE_VERIFY_FAILED"):
        webhook.post()


@pytest.mark.parametrize("body", [b"[]", b"", b"{}", b'{"request": []}', b"\xff"])
def test_what_is_no_admission_review_is_refused(webhook, body):
    with pytest.raises(urllib.error.HTTPError, match="expected an AdmissionReview"):
        webhook.post(body)


def test_a_request_may_be_as_large_as_the_limit_and_no_larger(webhook):
    assert webhook.post(REVIEW.ljust(server.MAX_REQUEST_BYTES - 1)) == {"uid": "1"}
    with pytest.raises(urllib.error.HTTPError, match="413"):
        webhook.post(REVIEW.ljust(server.MAX_REQUEST_BYTES + 1))


def test_a_failing_answer_admits_nothing_and_stops_nothing(webhook):
    with pytest.raises(urllib.error.HTTPError, match="500"):
        webhook.post(b'{"request": {"fails": true}}')
    assert webhook.post() == {"uid": "1"}


def test_no_connection_is_kept_that_would_outlive_the_pods_place_in_the_service(webhook):
    connection = http.client.HTTPSConnection("127.0.0.1", webhook.port, context=webhook.trust)
    connection.request("POST", "/", REVIEW)
    reply = connection.getresponse()
    assert json.load(reply) == {"uid": "1"} and reply.will_close


def test_blocked_answers_and_silent_clients_delay_neither_other_admissions_nor_the_health_check(webhook):
    count = 40  # More than asyncio's default executor has threads.
    with ThreadPoolExecutor(count) as clients, webhook.connect():
        replies = [clients.submit(webhook.post, BLOCKING_REVIEW) for _ in range(count)]
        try:
            assert all(webhook.blocked.acquire(timeout=30) for _ in replies)
            assert webhook.post() == {"uid": "1"} and webhook.post(body=None) == {}
        finally:
            webhook.release.set()
        assert [reply.result() for reply in replies] == [{"blocks": True}] * count


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"", b""),
        (b"POST / HTTP/1.1\r\nHost: webhook\r\n", b""),
        (b"POST / HTTP/1.1\r\nHost: webhook\r\nContent-Length: 100\r\n\r\n{", b"HTTP/1.1 400"),
    ],
    ids=["nothing", "part of the headers", "part of the body"],
)
def test_a_client_that_stops_sending_is_given_up_on(tmp_path, monkeypatch, sent, reply):
    monkeypatch.setattr(server, "CLIENT_TIMEOUT_SECONDS", 0.2)
    with Webhook(tmp_path) as webhook:
        with webhook.trust.wrap_socket(webhook.connect(), server_hostname="127.0.0.1") as client:
            client.sendall(sent)
            assert client.recv(12) == reply
        assert webhook.post() == {"uid": "1"}


def test_a_request_that_is_under_way_at_shutdown_is_answered(webhook):
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(webhook.post, BLOCKING_REVIEW)
        assert webhook.blocked.acquire(timeout=30)
        webhook.stop.set()
        webhook.thread.join(0.2)
        is_waiting = webhook.thread.is_alive()
        webhook.release.set()
        assert is_waiting and reply.result() == {"blocks": True}
