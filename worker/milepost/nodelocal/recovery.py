"""Drains a save that the last start left on the nodes' disks, so that the next start can resume from it.

Each new pod takes the place of the sidecar that last used its disk, whatever its own rank is. Once all disks are back,
they drain as that job would have at its end. So a save is judged by the usual rules, and counts once it is archived.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from milepost.archive.transfer import Transfer
from milepost.errors import Corrupt, MilepostError
from milepost.format.records import Record, read_record
from milepost.nodelocal.coordination_log import StartDecision
from milepost.nodelocal.drain import Drain, newer_than_drained
from milepost.nodelocal.membership import Members
from milepost.nodelocal.node import JobNode, Ticket
from milepost.resume.membership import Member
from milepost.workspace import node_lock

_DIRECTORY, _NAME = "gang", "disk.json"


class DiskUser(Record):
    """Says which pod of which start wrote the saves on a disk, so that those of two starts are never mixed."""

    decision: StartDecision
    rank: str
    pod_id: str
    node: str
    """The `node_id`. After a reboot, a file that was never flushed may have its size but not its bytes."""


class SaveRecovery:
    """One new pod's part in that. It takes part once at most."""

    def __init__(self, node: JobNode, threads: int, say: Callable[[str], None]) -> None:
        self._node, self._threads, self._say = node, threads, say
        self._workspace, self._is_over = node.source.workspace, False

    def record_user(self, decision: StartDecision) -> None:
        """Call it under the workspace's lock, once the files from before this start are marked as such."""
        node = self._node
        user = DiskUser(decision=decision, rank=node.rank, pod_id=node.membership.pod_id, node=node_lock.node_id())
        self._workspace.write(_DIRECTORY, _NAME, user.sealed())
        self._is_over = True

    def take_part(self, last: StartDecision | None, members: Members) -> bool:
        """Recovers, if the last start's pods have gone and a disk has a save to drain. Returns whether it tried."""
        if self._is_over or last is None or "abandoned" in members.marks.get(last.generation, ()):
            return False
        if not all("recovering" in flags for flags in members.live.values()):
            return False
        user = self._user(last, members)
        if not (members.live or (user and self._has_a_later_save())):
            return False
        self._is_over = True
        if user is None:
            self._node.membership.mark(last.generation, "abandoned")
        else:
            self._recover(user)
        return True

    def _user(self, last: StartDecision, members: Members) -> DiskUser | None:
        """The last start's pod that had this disk, if its files can be trusted."""
        path, node = self._workspace.path / _DIRECTORY / _NAME, self._node
        with suppress(FileNotFoundError, Corrupt):
            user = read_record(DiskUser, path.read_bytes(), str(path))
            # If its rank had two pods in that start, the other ranks may have trained with the other one.
            pods = {m.pod_id for m in members.all if (m.generation, m.rank) == (last.generation, user.rank)}
            is_same_job = user.decision == last and last.nodes == node.count and pods <= {user.pod_id}
            if is_same_job and user.node == node_lock.node_id() and not node.scanner.spec.suspend:
                return user
        return None

    def _has_a_later_save(self) -> bool:
        with suppress(MilepostError):  # The resume reports a volume that cannot be read.
            saves = newer_than_drained(self._node.volume.list_saves([]).saves).values()
            for save in sorted(saves, key=lambda save: -save.step):
                # A sidecar that has delivered its files may end before it hears of the commit.
                delivered = save.piece.checkpoint if save.piece and save.is_recorded else None
                if delivered and self._node.catalog.manifest(delivered):
                    return False
                if save.own().files:
                    return True
        return False

    def _recover(self, user: DiskUser) -> None:
        new, decision = self._node, user.decision
        node = JobNode(new.scanner, Member(rank=user.rank, pod_id=user.pod_id), new.pod, new.count, new.timing)
        rounds = node.log.rounds(decision.generation)
        self._say("waiting for the other nodes, whose disks may have a save that was not drained")
        _, saves = node.membership.reregister(decision.generation, "recovering")
        try:
            with node.membership.heartbeat():
                is_gathered = self._gather(node, decision)
            if is_gathered:
                ticket = Ticket(generation=decision.generation, checkpoint=decision.checkpoint)
                drain = Drain(node, Transfer("cpu", self._threads), ticket, self._say, self._say)
                drain.recover(rounds[-1].number if rounds else 0, saves)
        finally:
            node.membership.deregister(saves)

    def _gather(self, node: JobNode, decision: StartDecision) -> bool:
        """Waits until every disk of the last start is back. Returns False once that will not happen in time."""
        deadline, generation = time.monotonic() + node.timing.gather, decision.generation
        # We have registered, and now read the decision. A new start does the reverse, so one of the two gives way.
        while node.log.decision() == decision:
            members = node.membership.members()
            marks = members.marks.get(generation, set())
            if "abandoned" in marks or "gathered" in marks:
                return "abandoned" not in marks
            back = [m for m, flags in members.live.items() if "recovering" in flags]
            if len({member.rank for member in back if member.generation == generation}) == decision.nodes:
                node.membership.mark(generation, "gathered")
                return True
            if time.monotonic() >= deadline:
                self._say(f"only {len(back)} of the {decision.nodes} disks are back, so the job goes on without them")
                node.membership.mark(generation, "abandoned")
                break
            time.sleep(node.timing.poll * (1 + node.count // 128))
        return False
