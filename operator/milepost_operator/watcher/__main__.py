"""python -m milepost_operator.watcher NAMESPACE POLICY [READ_WRITE_ONCE_CLAIM...]"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import logging
import signal
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from milepost_operator import lease
from milepost_operator.builders.watcher import HEALTH_PORT
from milepost_operator.kube import ApiError, Kube
from milepost_operator.volumes import find_anchor
from milepost_operator.watcher.loop import Watcher
from milepost_operator.watcher.operator_check import OperatorCheck

_SCAN_SECONDS = 4
# A hung mount must show in the policy's status, and not leave it green with an old inventory.
_STALE_SECONDS = 300


class Health(BaseHTTPRequestHandler):
    last_scan = float("-inf")

    def do_GET(self) -> None:
        self.send_response(200 if time.monotonic() - self.last_scan < _STALE_SECONDS else 503)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def _give_way(namespace: str, claims: tuple[str, ...]) -> None:
    """In a thread of its own, since a scan can hang on its storage."""
    kube, node = Kube(), os.environ["NODE_NAME"]
    while True:
        try:
            if (anchor := find_anchor(kube, namespace, claims)) and anchor.node != node:
                logging.info("ending, since a pod on %s needs %s", anchor.node, " or ".join(claims))
                os._exit(0)
        except ApiError as error:
            logging.warning("%s", error)
        time.sleep(_SCAN_SECONDS)


def _check_operator(namespace: str, name: str) -> None:
    """Follows the operator's Lease in a thread of its own, since a scan can hang on its storage."""
    check = OperatorCheck(Kube(), namespace, name)
    while True:
        try:
            check.look(time.monotonic())
        except ApiError as error:
            logging.warning("%s", error)
        time.sleep(lease.RENEW_SECONDS)


def main(namespace: str, name: str, *movable: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s: %(message)s")
    logging.getLogger("botocore").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    address = os.environ["POD_IP"]
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
    threading.Thread(target=ThreadingHTTPServer((address, HEALTH_PORT), Health).serve_forever, daemon=True).start()
    if movable:
        threading.Thread(target=_give_way, args=(namespace, movable), daemon=True).start()
    threading.Thread(target=_check_operator, args=(namespace, name), daemon=True).start()
    watcher = Watcher(Kube(), namespace, name)
    logging.info("watching the storage of %s/%s; what it finds is in that policy's status", namespace, name)
    while True:
        try:
            watcher.scan()
            Health.last_scan = time.monotonic()
        except ApiError as error:
            logging.warning("%s", error)
        time.sleep(_SCAN_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
