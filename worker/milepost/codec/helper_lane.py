"""A CPU lane in a process of its own.

NumPy is fast only on pieces that fit the cache, and that many small calls from many threads queue for the GIL. So
lanes after the first do their coding in helper processes, on buffers that they share with their threads.
"""

import json
import mmap
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from milepost import errors
from milepost.codec.base import Coding, Encoded, Lane, Stored
from milepost.codec.block import Segment
from milepost.codec.cpu_lane import CpuLane
from milepost.interpreter import python_command, python_environment

_ERRORS = {kind.reason: kind for kind in (errors.Corrupt, errors.Unsupported)}  # all that a CpuLane raises


class HelperLane(Lane):
    """Sends each batch to a `CpuLane` in a child process, which is started on first use."""

    def __init__(self, buffer_bytes: int) -> None:
        self._descriptor = os.memfd_create("milepost-lane")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, 2 * buffer_bytes)
        shared = memoryview(mmap.mmap(self._descriptor, 0))
        self.buffer, self._output = shared[:buffer_bytes], shared[buffer_bytes:]
        self._is_started = False  # A lane that only copies verbatim blocks needs its buffer, but no process.

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [*python_command(), "-c", f"import {__name__} as helper; helper.serve({self._descriptor})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._descriptor],
            env=python_environment(),
            start_new_session=True,  # Ctrl-C is for the parent. A helper ends when its input does.
        )
        self._end, self._is_started = weakref.finalize(self, _end, self._process, os.getpid()), True

    def encode(self, coding: Coding, blocks: Sequence[Sequence[Segment]]) -> Encoded:
        stored = [Stored(*fields) for fields in self._ask("encode", coding, blocks)]
        return Encoded(self._output[: sum(block.stored_length for block in stored)], stored)

    def decode(self, coding: Coding, blocks: Sequence[Stored], want_data: bool) -> memoryview:
        return self._output[: self._ask("decode", coding, blocks)]

    def _ask(self, *request: Any) -> Any:
        if not self._is_started:
            self._start()
        line = self._send(request)
        if not line:  # Restart once: a scheduler may signal every process of a job just as it makes its last save.
            self._end()
            self._start()
            line = self._send(request)
        if not line:
            raise errors.Unavailable(f"a helper process ended with status {self._process.wait()}; is memory short?")
        failure, result = json.loads(line)
        if failure:
            raise _ERRORS[failure](result)
        return result

    def _send(self, request: object) -> bytes:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return self._process.stdout.readline()


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits this finalizer, but must leave its parent's helper alone.
        process.kill()
        process.communicate()


def serve(descriptor: int) -> None:
    """The helper's main loop: answers each line of JSON on standard input with one on standard output."""
    lane = CpuLane(memoryview(mmap.mmap(descriptor, 0)))
    for line in sys.stdin:
        verb, coding, blocks = json.loads(line)
        try:
            if verb == "encode":
                reply: Any = None, lane.encode(Coding(*coding), [[Segment(*s) for s in b] for b in blocks]).blocks
            else:
                reply = None, len(lane.decode(Coding(*coding), [Stored(*block) for block in blocks], want_data=True))
        except tuple(_ERRORS.values()) as error:
            reply = error.reason, str(error)
        try:
            print(json.dumps(reply), flush=True)
        except BrokenPipeError:
            os._exit(0)  # The parent was killed.
