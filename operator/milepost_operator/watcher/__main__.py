"""Runs a policy's watcher: `python -m milepost_operator.watcher NAMESPACE POLICY [READ_WRITE_ONCE_CLAIM...]`."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from milepost_operator import lease
from milepost_operator.api import ApiError, Kube
from milepost_operator.builders.watcher import HEALTH_PORT
from milepost_operator.volumes import find_placement
from milepost_operator.watcher.loop import Watcher
from milepost_operator.watcher.operator_check import OperatorCheck

_SCAN_SECONDS = 4
# Without a scan for this long the probes fail, so that a hung mount shows in the policy's status.
_STALE_SECONDS = 300


class _Health(BaseHTTPRequestHandler):
    """Answers the kubelet's probes. aiohttp would add several megabytes to every policy's watcher for this."""

    last_scan = float("-inf")

    def do_GET(self) -> None:
        self.send_response_only(200 if time.monotonic() - self.last_scan < _STALE_SECONDS else 503)
        self.end_headers()


def _repeat(step: Callable[[], None], seconds: float) -> None:
    while True:
        try:
            step()
        except ApiError as error:
            logging.warning("%s", error)
        time.sleep(seconds)


def main(namespace: str, name: str, *rwo_claims: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s: %(message)s")
    logging.getLogger("botocore").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    address, kube = os.environ["POD_IP"], Kube()
    watcher, operator = Watcher(kube, namespace, name), OperatorCheck(kube, namespace, name)

    def scan() -> None:
        watcher.scan()
        _Health.last_scan = time.monotonic()

    def exit_if_volume_is_needed() -> None:
        if (needed := find_placement(kube, namespace, rwo_claims)) and needed.node != os.environ["NODE_NAME"]:
            logging.info("ending, since a pod on %s needs %s", needed.node, " or ".join(rwo_claims))
            os._exit(0)

    # Each of these has its own thread, since a scan can hang on its storage.
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
    Thread(target=ThreadingHTTPServer((address, HEALTH_PORT), _Health).serve_forever, daemon=True).start()
    Thread(target=_repeat, args=(lambda: operator.check(time.monotonic()), lease.RENEW_SECONDS), daemon=True).start()
    if rwo_claims:
        Thread(target=_repeat, args=(exit_if_volume_is_needed, _SCAN_SECONDS), daemon=True).start()
    logging.info("watching the storage of %s/%s; what it finds is in that policy's status", namespace, name)
    _repeat(scan, _SCAN_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
