"""Tells a bucket that does not answer from one that is slow, so that the first holds up no other tier.

A request's own deadlines must be long, since a healthy server can take a minute to confirm a large upload. So when
nothing has been heard for a few seconds, the watchdog sends small probes. If the bucket answers neither those nor
anything else, it is silent: requests under way are broken off, and new ones fail at once until a probe is answered.
"""

import io
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from milepost.stores.s3_failures import FAILURES, Silent, kind_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

PROBE_SECONDS: float = 3
# Counted in probes and not in seconds, so that a process which was itself paused does not blame the bucket.
_UNANSWERED_PROBES = 5


class _Probe(threading.Thread):
    """The only kind of thread that may connect to a silent bucket."""


class Watchdog:
    """Watches one client's requests. It does nothing until `watch` is called. Methods are thread-safe."""

    def __init__(self) -> None:
        self._send_probe: Callable[[], object] | None = None
        self._changed = threading.Condition()
        self._sockets = weakref.WeakSet[socket.socket]()
        self._thread: threading.Thread | None = None
        self._waiting = self._probes = 0
        self._quiet_since: float | None = None
        """When the wait for an answer began, or when the last probe was sent. None if no answer is outstanding."""
        self._probe_error = ""
        self._silence: str | None = None
        """While the bucket is silent, the message that requests fail with."""

    def watch(self, client: "S3Client", send_probe: Callable[[], object]) -> None:
        self._send_probe = send_probe
        # boto3 has no public way to break off a request. Without this table, each one runs to its own deadline.
        with suppress(AttributeError):
            pools = client._endpoint.http_session._pool_classes_by_scheme  # type: ignore[attr-defined]
            pools.update({scheme: self._watched_pool(pool) for scheme, pool in pools.items()})

    def stop(self) -> None:
        self._send_probe = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Surrounds a request, or one read of a reply's body. Raises Silent in place of its result or its error."""
        with self._changed:
            self._check()
            self._waiting += 1
            self._quiet_since = self._quiet_since or monotonic()
            if self._send_probe and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
        is_answered = True
        try:
            yield
        except FAILURES as error:
            is_answered = _is_an_answer(error)
            raise
        finally:
            with self._changed:
                self._waiting -= 1
                self._check()  # A reply that was broken off can look whole.
                if is_answered:
                    self._note_answer()

    def upload(self, data: bytes) -> io.BytesIO:
        """A request's body. A server that is still taking it after seconds is slow, and not silent."""
        began, watchdog = monotonic(), self

        class Body(io.BytesIO):
            def read(self, size: int | None = -1, /) -> bytes:
                # What is taken at once proves nothing: the kernel buffers megabytes for a server that reads none.
                if monotonic() - began > PROBE_SECONDS:
                    with watchdog._changed, suppress(Silent):
                        watchdog._check()
                        watchdog._note_answer()
                return super().read(size)

        return Body(data)

    def _check(self) -> None:
        if self._silence:
            raise Silent(self._silence)

    def _note_answer(self) -> None:
        self._quiet_since = monotonic() if self._waiting else None
        self._probes, self._probe_error, self._silence = 0, "", None

    def _run(self) -> None:
        with self._changed:
            while self._quiet_since and (send_probe := self._send_probe):
                if (left := self._quiet_since + PROBE_SECONDS - monotonic()) > 0:
                    self._changed.wait(left)
                    continue
                if self._probes >= _UNANSWERED_PROBES and not self._silence:
                    self._declare_silent()
                self._quiet_since, self._probes = monotonic(), self._probes + 1
                _Probe(target=self._probe, args=(send_probe,), daemon=True).start()
            self._thread = None

    def _probe(self, send_probe: Callable[[], object]) -> None:
        try:
            send_probe()
        except FAILURES as error:
            if not _is_an_answer(error):
                self._probe_error = str(error)
                return
        with self._changed:
            self._note_answer()

    def _declare_silent(self) -> None:
        seconds = (_UNANSWERED_PROBES + 1) * PROBE_SECONDS
        cause = f" ({self._probe_error})" if self._probe_error else ""
        self._silence = f"the server has not answered for {seconds:g} s{cause}; check it, and the network in between"
        self._changed.notify_all()
        for open_socket in self._sockets:
            with suppress(OSError):
                # Not SSLSocket's own method, which would take the TLS state away from a thread that is using it.
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)

    def _watched_pool(self, pool: Any) -> type:
        """A subclass of this urllib3 pool, whose connections can be broken off."""
        watchdog = self

        class WatchedConnection(pool.ConnectionCls):  # type: ignore[misc]
            def connect(self) -> None:
                if isinstance(threading.current_thread(), _Probe):
                    super().connect()
                else:
                    watchdog._connect(super().connect)
                connected: Any = getattr(self.sock, "socket", self.sock)  # TLS through a TLS proxy wraps it.
                with watchdog._changed:
                    watchdog._sockets.add(connected)

        WatchedConnection.__name__ = pool.ConnectionCls.__name__  # urllib3's messages quote it.
        return type(pool.__name__, (pool,), {"ConnectionCls": WatchedConnection})

    def _connect(self, connect: Callable[[], None]) -> None:
        """Connects in another thread, since nothing can interrupt a name lookup, or a try of each address in turn."""
        outcome: list[Exception | None] = []

        def run() -> None:
            failure = None
            try:
                connect()
            except Exception as error:
                failure = error
            with self._changed:
                outcome.append(failure)
                self._changed.notify_all()

        threading.Thread(target=run, daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: outcome or self._silence)
            self._check()
        if outcome[0]:
            raise outcome[0]


def _is_an_answer(error: Exception) -> bool:
    """A refusal is one. A broken connection is not, and nor is a 5xx, which a gateway gives for a silent server."""
    return kind_of(error) != "passing"
