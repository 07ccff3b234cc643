"""Tells a bucket that does not answer from one that is slow, so that the first holds up no other tier.

A request's own deadlines must be long, since a healthy server can take a minute to confirm a large upload. So when
nothing has been heard for a few seconds, the watchdog sends small probes. If the bucket answers neither those nor
anything else, it is silent: requests under way are broken off, and new ones fail at once until a probe is answered.

Listings and writes are also watched by themselves, with probes of their own kind. A server whose index or disks have
hung may still answer reads.
"""

import io
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

from milepost.stores.s3_failures import FAILURES, Silent, code_of, kind_of

Verb = Literal["read", "list", "write", "delete"]
SendProbe = Callable[[Verb], object]

PROBE_SECONDS: float = 3
# Counted in probes and not in seconds, so that a process which was itself paused does not blame the bucket.
_UNANSWERED_PROBES = 4


class _Probe(threading.Thread):
    """The only kind of thread that may connect to a silent bucket."""


@dataclass
class _Watch:
    """The wait for an answer to one kind of request."""

    verb: Verb
    """What its probes do."""
    subject: str = ""
    send_probe: SendProbe | None = None
    waiting: int = 0
    quiet_since: float | None = None
    """When the wait began, or when the last probe was sent. None if no answer is outstanding."""
    probes: int = 0
    probe_error: str = ""
    silence: str | None = None
    """While the bucket is silent, the message that these requests fail with."""

    def check(self) -> None:
        if self.silence:
            raise Silent(self.silence)

    def note_answer(self) -> None:
        self.quiet_since = monotonic() if self.waiting else None
        self.probes, self.probe_error, self.silence = 0, "", None


class Watchdog:
    """Watches one bucket's requests. Methods are thread-safe."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._changed = threading.Condition()
        self._sockets = weakref.WeakSet[socket.socket]()
        self._thread: threading.Thread | None = None
        self._all = _Watch("read")
        self._own = {watch.verb: watch for watch in (_Watch("list", " a listing"), _Watch("write", " a write"))}
        self._break_offs = 0

    def watch(self, client: Any) -> None:
        """Makes it possible to break off this boto3 client's requests."""
        # boto3 has no public way to do that. Without this table, each request runs to its own deadline.
        with suppress(AttributeError):
            pools = client._endpoint.http_session._pool_classes_by_scheme
            pools.update({scheme: self._watched_pool(pool) for scheme, pool in pools.items() if self._is_on})

    def stop(self) -> None:
        self._is_on = False

    def is_silent(self, verb: Verb) -> bool:
        return any(watch.silence for watch in self._watches(verb))

    @contextmanager
    def waiting(self, verb: Verb, send_probe: SendProbe) -> Iterator[None]:
        """Surrounds a request, or one read of a reply's body. Raises Silent in place of its result or its error."""
        watches = self._watches(verb)
        with self._changed:
            self._check(verb)
            for watch in watches:
                watch.waiting += 1
                watch.quiet_since, watch.send_probe = watch.quiet_since or monotonic(), send_probe
            if self._is_on and not (self._thread and self._thread.is_alive()):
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
                for watch in watches:
                    watch.waiting -= 1
                self._check(verb)  # A reply that was broken off can look whole.
                if is_answered:
                    self._note_answer(verb)

    def upload(self, data: bytes) -> io.BytesIO:
        """A request's body. A server that is still taking it after seconds is slow, and not silent."""
        began, watchdog = monotonic(), self

        class Body(io.BytesIO):
            def read(self, size: int | None = -1, /) -> bytes:
                # What is taken at once proves nothing: the kernel buffers megabytes for a server that reads none.
                if monotonic() - began > PROBE_SECONDS:
                    with watchdog._changed:
                        if not watchdog.is_silent("write"):
                            watchdog._note_answer("write")
                return super().read(size)

        return Body(data)

    def _watches(self, verb: Verb) -> list[_Watch]:
        return [self._all, self._own[verb]] if verb in self._own else [self._all]

    def _check(self, verb: Verb) -> None:
        for watch in self._watches(verb):
            watch.check()

    def _note_answer(self, verb: Verb) -> None:
        for watch in self._watches(verb):
            watch.note_answer()

    def _run(self) -> None:
        with self._changed:
            watches = (self._all, *self._own.values())
            while self._is_on and (due := [(watch.quiet_since, watch) for watch in watches if watch.quiet_since]):
                quiet_since, watch = min(due, key=lambda pair: pair[0])
                if (left := quiet_since + PROBE_SECONDS - monotonic()) > 0:
                    self._changed.wait(left)
                    continue
                if watch.probes >= _UNANSWERED_PROBES and not watch.silence:
                    self._declare_silent(watch)
                watch.quiet_since, watch.probes = monotonic(), watch.probes + 1
                _Probe(target=self._probe, args=(watch, self._break_offs), daemon=True).start()
            self._thread = None

    def _probe(self, watch: _Watch, break_offs: int) -> None:
        assert watch.send_probe
        try:
            watch.send_probe(watch.verb)
        except FAILURES as error:
            if not _is_an_answer(error):
                watch.probe_error = code_of(error) or type(error).__name__  # Its text may quote a credential.
                return
        with self._changed:
            if break_offs == self._break_offs:  # A reply that was broken off can look whole.
                self._note_answer(watch.verb)

    def _declare_silent(self, watch: _Watch) -> None:
        how_long = f"for {(_UNANSWERED_PROBES + 1) * PROBE_SECONDS:g} s"
        cause = f" ({watch.probe_error})" if watch.probe_error else ""
        fix = "check it, and the network in between"
        watch.silence = f"the server has not answered{watch.subject} {how_long}{cause}; {fix}"
        self._break_offs += 1
        self._changed.notify_all()
        for open_socket in self._sockets:  # A request of another kind is tried again, like any that breaks.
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
            self._changed.wait_for(lambda: outcome or self._all.silence)
            self._all.check()
        if outcome[0]:
            raise outcome[0]


def _is_an_answer(error: Exception) -> bool:
    """A refusal is one. A broken connection is not, and nor is a 5xx, which a gateway gives for a silent server.

    That includes SlowDown, which MinIO says for as long as too few of its disks are up.
    """
    return kind_of(error) not in ("passing", "throttled")
