"""Makes boto3 clients, and shares them: one takes megabytes, and a policy may have a store for hundreds of runs."""

import base64
import hashlib
import logging
import os
import tempfile
import threading
import weakref
from typing import TYPE_CHECKING, Any

import boto3
import botocore.loaders
import botocore.session
from botocore.awsrequest import AWSRequest
from botocore.config import Config

from milepost.policy.tier import S3
from milepost.stores.s3_watchdog import Watchdog

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Deadlines for progress, not for a whole transfer. urllib3 applies the first to connecting and to each 128 KiB sent.
SEND_SECONDS: float = 10
RECEIVE_SECONDS: float = 60

_SHARED: "weakref.WeakValueDictionary[str, Connection]" = weakref.WeakValueDictionary()
_LOCK = threading.Lock()
# Otherwise each session parses the API's description again, and new credentials need a new session.
_API_LOADER = botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))

# Its warning of a failed renewal quotes the reply, which may hold the new credentials.
logging.getLogger("botocore.credentials").setLevel(logging.ERROR)


class _WatchedSession(botocore.session.Session):
    """Has the watchdog watch each of its clients, since a request also waits for the one that asks STS for a role."""

    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__()
        self._watchdog = watchdog

    def create_client(self, *arguments: Any, **options: Any) -> Any:
        client = super().create_client(*arguments, **options)
        self._watchdog.watch(client)
        return client


class Connection:
    """A client for one bucket, and what has been learnt through it."""

    def __init__(self, settings: S3, credentials: dict[str, Any], is_watched: bool) -> None:
        self.credentials = credentials
        self.is_refused = False
        """Its credentials were refused, so the next request looks for new ones."""
        self.creates_atomically = False
        style = {True: "path", False: "virtual", None: "auto"}[settings.path_style]
        config = Config(
            connect_timeout=SEND_SECONDS,
            read_timeout=RECEIVE_SECONDS,
            max_pool_connections=64,
            tcp_keepalive=True,
            # The store retries. boto3 would not for a body that breaks off, and stops once many threads have had to.
            retries={"mode": "standard", "total_max_attempts": 1},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False, "addressing_style": style},  # type: ignore[arg-type]
        )
        verify = None
        if settings.ca_bundle:
            # boto3 takes certificates only from a file, which it opens for each new connection.
            self._certificates = tempfile.NamedTemporaryFile("w", suffix=".pem")  # noqa: SIM115
            self._certificates.write(settings.ca_bundle)
            self._certificates.flush()
            verify = self._certificates.name
        self.watchdog = Watchdog(is_watched)
        weakref.finalize(self, self.watchdog.stop)
        core = _WatchedSession(self.watchdog)
        session = boto3.Session(region_name=settings.region, botocore_session=core, **credentials)
        core.register_component("data_loader", _API_LOADER)
        self.client: S3Client = session.client("s3", endpoint_url=settings.endpoint, verify=verify, config=config)
        self.client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)


def connect(settings: S3, credentials: dict[str, str], is_watched: bool) -> Connection:
    environment = sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    key = repr((os.getpid(), settings.model_copy(update={"prefix": ""}), credentials, environment, is_watched))
    with _LOCK:
        connection = _SHARED.get(key)
        if connection is None or connection.is_refused:
            connection = _SHARED[key] = Connection(settings, credentials, is_watched)
        return connection


def _add_md5(request: AWSRequest, **_: object) -> None:
    """The API requires it. boto3 sends a CRC in its place, which not every server accepts."""
    if isinstance(request.body, bytes) and "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
