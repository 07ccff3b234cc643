"""Runs Milepost's code as processes that can be paused or killed at any storage operation, on a virtual clock.

One process runs at a time, in one thread, so a run can be repeated. A dead process still unwinds its stack, but
every operation that it tries is refused: no `finally` block reaches storage.
"""

import builtins
import errno
import fcntl
import hashlib
import io
import itertools
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from types import SimpleNamespace

from botocore.client import BaseClient

from milepost import lanes
from milepost.archive import copier
from milepost.errors import MilepostError
from milepost.format.file_tree import Tree
from milepost.inventory import tiers
from milepost.inventory.inspection import InspectedSave
from milepost.layouts.listing import SourceEntry
from milepost.layouts.series import Series
from milepost.repository import cache, catalog, leases
from milepost.stores.s3.direct import DirectClient
from milepost.workspace import directory, journal
from support.files import transfer_in_python

_CHANGES = ("rename", "replace", "link", "symlink", "unlink", "rmdir", "mkdir", "chmod", "ftruncate", "sendfile")
_LOOKS = ("scandir", "listdir")
_local = threading.local()
_utime = os.utime


def current_process():
    return getattr(_local, "process", None)


class Killed(BaseException):
    pass


class _Lane:
    def __init__(self, target, args, daemon):
        self.start = lambda: target(*args)


class _Renewer:
    """A process is either quick or paused, and so never renews its lease."""

    def __init__(self, target, daemon):
        self.is_alive = self.join = lambda: False

    def start(self):
        self.is_alive = lambda: True


class Process:
    """`work` does not begin until `run`. With `counts_reads`, a read is an operation too.

    It can create no file under the directory `full`.
    """

    def __init__(self, simulation, work, skew=0, counts_reads=False, full=None):
        self.simulation, self.skew, self._work, self._counts_reads = simulation, skew, work, counts_reads
        self._refused = f"create {full}/"
        self.operations, self.result, self.error = [], None, None
        self.is_dead = self.has_ended = False
        self._began = simulation.now
        self._stops_at, self._stop, self._thread = None, None, None
        self._turn, self._callers_turn = threading.Semaphore(0), threading.Semaphore(0)

    def run(self, operations=None, until=None):
        """To its end, or else pause it after so many more operations, or before the one that `until` accepts."""
        end = None if operations is None else len(self.operations) + operations
        self._stops_at, self._stop = until or (lambda _: len(self.operations) == end), self._pause
        if self._thread:
            self._turn.release()
        else:
            self._thread = threading.Thread(target=self._main, daemon=True)
            self._thread.start()
        self._callers_turn.acquire()
        if self.error and not isinstance(self.error, MilepostError):
            raise self.error
        return self

    def run_unless_ended(self, operations=None):
        return self if self.has_ended else self.run(operations)

    @property
    def age(self):
        return self.simulation.now - self._began

    def is_in(self, function):
        stack = traceback.walk_stack(sys._current_frames()[self._thread.ident])
        return any(frame.f_code is function.__code__ for frame, _ in stack)

    def kill(self):
        if not self.has_ended:
            self.is_dead = True
            self.run()
        return self

    def run_or_die(self, operations=None, until=None):
        """As `run` and then `kill`, which needs no thread."""
        self._stops_at, self._stop = until or (lambda _: len(self.operations) == operations), self._die
        try:
            self._main()
        finally:
            _local.process = None
        if self.error and not isinstance(self.error, MilepostError):
            raise self.error
        return self

    def run_in_a_child(self, operations):
        """A real process, which gets a real SIGKILL. Returns whether it came to that."""

        def is_the_end(operation):
            if is_it := len(self.operations) == operations:
                os.write(1, f"kill -9 before operation {operations}: {operation}\n".encode())
            return is_it

        if (child := os.fork()) == 0:
            try:
                self._stops_at, self._stop = is_the_end, lambda: os.kill(os.getpid(), signal.SIGKILL)
                self._main()
                if self.error:
                    traceback.print_exception(self.error)
            finally:
                os._exit(bool(self.error))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        self.simulation.catch_up()
        return code != 0

    def before(self, operation, is_read=False):
        if not self.is_dead and (self._counts_reads or not is_read):
            if self._stops_at(operation):
                self._stop()
            self.operations.append(operation)
        if self.is_dead:
            raise Killed
        self.simulation.now += 0.001
        if operation.startswith(self._refused):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _die(self):
        self.is_dead = True

    def _pause(self):
        self._callers_turn.release()
        self._turn.acquire()

    def _main(self):
        _local.process = self
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = None if self.is_dead else error
        self.has_ended = True
        self._callers_turn.release()


class Simulation:
    """`now` is the storage's clock. It lies in the past, since a file's real ctime caps the time of a save."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.reset()
        transfer_in_python(monkeypatch)
        for name in (*_CHANGES, *_LOOKS):
            self._intercept(os, name, self._plain(name))
        for owner, name in ((os, "open"), (os, "pwritev"), (os, "utime"), (fcntl, "flock")):
            self._intercept(owner, name, getattr(self, f"_{name}"))
        self._intercept(io, "open", self._open_file)
        self._intercept(builtins, "open", self._open_file)
        self._intercept(BaseClient, "_make_api_call", self._request)
        self._intercept(DirectClient, "send", self._direct_request)
        self._intercept(time, "time", lambda process, _: self.now + process.skew)
        self._intercept(time, "monotonic", lambda *_: self.now)
        self._intercept(secrets, "token_hex", self._token)
        in_turn = SimpleNamespace(Thread=_Lane, Lock=threading.Lock, Semaphore=threading.Semaphore)
        monkeypatch.setattr(lanes, "threading", in_turn)
        monkeypatch.setattr(tiers, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map)))
        # Before Python 3.12 all instances share a lock, which a paused process must not hold.
        for cached in (value for owner in (Tree, SourceEntry, Series, InspectedSave) for value in vars(owner).values()):
            if isinstance(cached, cached_property):
                monkeypatch.setattr(cached, "lock", nullcontext(), raising=False)
        # For speed: the checkpoints are tiny, and a kill loses nothing that the kernel has.
        monkeypatch.setattr(copier, "BLOCK_BYTES", 1 << 16)
        monkeypatch.setattr(os, "fsync", lambda _: None)
        monkeypatch.setattr(directory, "is_mount_point", lambda _: False)
        # Every new process reads the same records, and the same bytes always give the same one.
        for module, name in ((cache, "unseal"), (catalog, "unseal"), (journal, "read_record")):
            monkeypatch.setattr(module, name, lru_cache(256)(getattr(module, name)))
        monkeypatch.setattr(leases, "threading", SimpleNamespace(Thread=_Renewer, Event=threading.Event))

    def reset(self):
        self.now, self._tokens, self._uploaded = 1.6e9, itertools.count(), {}

    def catch_up(self):
        """Pass the times and tokens that a child has used."""
        self.now, self._tokens = self.now + 10, itertools.count(next(self._tokens) + 10_000)

    def date(self, path):
        _utime(path, (self.now, self.now))

    def _intercept(self, owner, name, handler):
        real = getattr(owner, name)

        def call(*arguments, **options):
            process = getattr(_local, "process", None)
            return handler(process, real, *arguments, **options) if process else real(*arguments, **options)

        self._monkeypatch.setattr(owner, name, call)

    def _plain(self, name):
        def handle(process, real, *arguments, **options):
            if name in _LOOKS:
                process.before(name, is_read=True)
            else:
                process.before(" ".join(map(str, (name, *arguments))))
            return real(*arguments, **options)

        return handle

    def _open(self, process, real, path, flags, *arguments, **options):
        creates = flags & os.O_CREAT
        process.before(f"{'create' if creates else 'open'} {path}", is_read=not creates)
        is_new = creates and not os.path.lexists(path)
        descriptor = real(path, flags, *arguments, **options)
        if is_new:
            self.date(descriptor)
        return descriptor

    def _open_file(self, process, real, path, mode="r", *arguments, **options):
        if "w" in mode:
            process.before(f"create {path}")
            real(path, mode).close()
            process.before(f"write {path}")
        return real(path, mode, *arguments, **options)

    def _pwritev(self, process, real, descriptor, data, offset):
        process.before("write")
        count = real(descriptor, data, offset)
        self.date(descriptor)
        return count

    def _utime(self, process, real, path, times=None, **options):
        process.before(f"utime {path}")
        return real(path, times, **options) if times or options else self.date(path)

    def _flock(self, process, real, descriptor, operation):
        """Whoever holds the lock is paused, so a process that waits for it is paused too."""
        while True:
            try:
                return real(descriptor, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                if operation & fcntl.LOCK_NB:
                    raise
            process._stop()
            if process.is_dead:
                raise Killed

    def _request(self, process, real, client, name, request):
        process.before(f"{name} {request.get('Key', '')}", is_read=name.startswith(("Get", "List", "Head")))
        reply = real(client, name, request)
        if name == "PutObject":
            self._uploaded[request["Key"]] = self.now
        for found in reply.get("Contents", ()):
            found["LastModified"] = datetime.fromtimestamp(self._uploaded.setdefault(found["Key"], self.now), UTC)
        return reply

    def _direct_request(self, process, real, client, method, request, route):
        process.before(f"{method.title()}Object {request['Key']}", is_read=method == "GET")
        reply = real(client, method, request, route)
        if method == "PUT":
            self._uploaded[request["Key"]] = self.now
        return reply

    def _token(self, process, real, size):
        return hashlib.sha256(b"%d" % next(self._tokens)).hexdigest()[: 2 * size]
