"""Resumes a pod with a local volume whose trainer restarts in place, as if it were a new pod with the same disk.

`milepost exec` counts the trainer's launches in a file, and waits until the ticket is for its launch. The sidecar sees
the count, drains as at the job's end, takes part in a new start, and writes that ticket.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from milepost.archive.transfer import Stopwatch, Transfer
from milepost.errors import MilepostError, Unavailable, os_errors
from milepost.format.records import read_record
from milepost.nodelocal.drain import Drain
from milepost.nodelocal.gang_start import NodeStart
from milepost.nodelocal.node import JobNode, Ticket
from milepost.resume.result import ResumeResult
from milepost.workspace import heartbeats, presence

_POLL_SECONDS = 0.2


class Handover:
    """The files that a pod's containers share, in an `emptyDir`."""

    def __init__(self, ticket_file: Path) -> None:
        self._ticket, self._launches = ticket_file, ticket_file.with_suffix(".launches")

    def ticket(self) -> Ticket:
        with os_errors(f"read {self._ticket}"):
            return read_record(Ticket, self._ticket.read_bytes().partition(b"\n")[2], str(self._ticket))

    def write_ticket(self, ticket: Ticket) -> None:
        _replace(self._ticket, os.fsencode(self._ticket) + b"\n" + ticket.sealed())

    def launches(self) -> int:
        with os_errors(f"read {self._launches}"), suppress(FileNotFoundError, ValueError):
            return int(self._launches.read_bytes())
        return 0

    def is_leaving(self) -> bool:
        return os.path.exists(f"{self._ticket}{presence.LEAVING}")

    def await_launch(self, say: Callable[[str], None]) -> Ticket:
        """Counts a launch of the trainer, and returns once the volume is ready for it."""
        _replace(self._launches, b"%d" % (launch := self.launches() + 1))
        if self.ticket().launch < launch:
            say("the trainer has restarted; waiting for the sidecar milepost-drain, whose log says more")
        while (ticket := self.ticket()).launch < launch:
            time.sleep(_POLL_SECONDS)
        if ticket.failure:
            raise Unavailable(ticket.failure)
        return ticket


class Sidecar:
    """The life of a pod's sidecar. `node_for` makes its node, given a suffix for the pod's id."""

    def __init__(
        self,
        handover: Handover,
        node_for: Callable[[str], JobNode],
        transfer: Transfer,
        say: Callable[[str], None],
        warn: Callable[[str], None],
        report: Callable[[ResumeResult, float], object],
    ) -> None:
        self._handover, self._node_for, self._transfer = handover, node_for, transfer
        self._say, self._warn, self._report = say, warn, report
        self._has_ended, self._launch_has_ended = threading.Event(), threading.Event()
        self.is_resuming = False
        """While this is true, there is nothing to drain, and the process may be ended at any moment."""

    def stop(self) -> None:
        """Says that the pod's trainer has ended for good."""
        self._has_ended.set()
        self._launch_has_ended.set()

    def run(self) -> None:
        ticket = self._handover.ticket()
        while True:
            if not ticket.is_drained:
                self._drain(ticket)
            while not self._has_ended.is_set() and self._handover.launches() <= ticket.launch:
                self._has_ended.wait(_POLL_SECONDS)
            if self._has_ended.is_set():
                return
            # Recorded first, so that a sidecar that is killed in the new start does not go back to the old one.
            self._handover.write_ticket(ticket := ticket.replace(is_drained=True))
            self._handover.write_ticket(ticket := self._resume(ticket))

    def _drain(self, ticket: Ticket) -> None:
        def look() -> None:
            if self._has_ended.is_set() or self._handover.launches() > ticket.launch:
                self._launch_has_ended.set()

        self._launch_has_ended.clear()
        look()
        drain = Drain(self._node_for(ticket.suffix), self._transfer, ticket, self._say, self._warn)
        with heartbeats.beating(look, _POLL_SECONDS):
            drain.run(self._launch_has_ended, self._handover.is_leaving, self._has_ended.is_set)

    def _resume(self, old: Ticket) -> Ticket:
        launch, watch, self.is_resuming = self._handover.launches(), Stopwatch(), True
        try:
            result, ticket = NodeStart(self._node_for(suffix := f"-{launch}"), self._transfer, self._say).resume()
        except MilepostError as error:
            self._warn(str(error))
            return old.replace(launch=launch, failure=str(error))
        finally:
            self.is_resuming = False
        self._report(result, watch.lap())
        return ticket.replace(launch=launch, suffix=suffix)


def _replace(path: Path, data: bytes) -> None:
    with os_errors(f"write {path}"):
        (staged := path.with_name(f"{path.name}.new")).write_bytes(data)
        staged.replace(path)
