"""The sidecar of a pod that saves to a local volume: it drains each save, newest first, and outlives the trainer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

from milepost.archive.transfer import Transfer
from milepost.errors import Conflict, MilepostError, SourceChanged
from milepost.format.manifest import Checkpoint
from milepost.inventory.inspection import MAX_CLOCK_SLACK, is_sealed
from milepost.inventory.node_volume import NodeSave, Piece
from milepost.inventory.stray_saves import StraySavesOnNode
from milepost.layouts import Discovery
from milepost.nodelocal.backlog import BacklogReporter
from milepost.nodelocal.coordination_log import Call, CommitPlan, Round
from milepost.nodelocal.drain_round import REMOVED, DrainRound
from milepost.nodelocal.gang_start import JobNode, Ticket
from milepost.nodelocal.neighbours import Neighbours
from milepost.nodelocal.pruning import prune
from milepost.units import seconds
from milepost.workspace import raw_deletion

_BUSY_SECONDS, _LOCAL_SECONDS, _IDLE_SECONDS, _PRUNE_SECONDS = 0.25, 1, 5, 30
# A local disk caches no attributes. This is only for the small files that some ranks write after the marker.
_SEALED_SETTLE_SECONDS = 5
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS, _UNCLAIMED_SECONDS = 5, 300, 600
# One round is open at a time, so a save that a node cannot give must not keep its round open.
_PATIENCE_SECONDS, _ERRORS_IN_A_ROUND = 60, 5
_REMEMBERED = 1000
_SUSPENDED = "the policy was suspended when this pod was created"


class _Retry(NamedTuple):
    inode_digest: str
    failures: int
    at: float
    reason: str


class Drain:
    def __init__(
        self, node: JobNode, transfer: Transfer, ticket: Ticket, say: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self._node, self._transfer, self._ticket, self._say, self._warn = node, transfer, ticket, say, warn
        self._generation, self._settle = ticket.generation, seconds(node.source.spec.settle)
        self._round: DrainRound | None = None
        self._last: Checkpoint | None = None
        self._found, self._saves, self._unreadable = Discovery(), dict[str, NodeSave](), dict[str, str]()
        self._neighbours, self._compare = Neighbours(node), list[str]()
        self._seen: dict[str, None] = {}
        self._sealed: dict[str, tuple[str, bool]] = {}
        self._retries: dict[str, _Retry] = {}
        self._restless: dict[str, float] = {}
        self._backlog = BacklogReporter(node, warn)
        self._strays = StraySavesOnNode(node.source.workspace.directory, node.source.spec.path)
        self._leftover_warnings: list[str] = []
        self._ended, self._has_stopped = 0, False
        self._next_poll = self._next_prune = 0.0

    def run(self, stopped: threading.Event, is_leaving: Callable[[], bool]) -> None:
        """`stopped` is set once the trainer has ended. It returns when nothing more can be drained."""
        membership, said = self._node.membership, ""
        with membership.kept(is_leaving):
            while True:
                if stopped.is_set() and not self._has_stopped:
                    self._has_stopped, self._retries, self._next_poll = True, {}, 0
                try:
                    is_busy, problem = self._step(is_leaving()), ""
                except MilepostError as error:
                    is_busy, problem = bool(self._undrained()), str(error)
                if problem and problem != said:
                    self._warn(problem)
                said = problem
                with suppress(MilepostError):
                    self._publish(problem)
                if self._has_stopped and not is_busy:
                    break
                # Every node is asking, so the more there are, the less often each does.
                pause = _BUSY_SECONDS * (1 + self._node.count // 128) if is_busy and not problem else _LOCAL_SECONDS
                (time.sleep if self._has_stopped else stopped.wait)(pause)
        for name in (*self._undrained(), *self._unreadable):
            self._warn(f"{name} is not archived: {self._obstacle(name) or 'the save did not end on every node'}")
        with suppress(MilepostError):
            membership.deregister([*self._seen])

    def _step(self, is_leaving: bool) -> bool:
        """Whether there is a reason to look again soon, and so to stay."""
        membership = self._node.membership
        try:
            if membership.mine is None:
                self._take_a_seat()
        finally:  # Even without the first tier, since what there is to drain decides whether to stay.
            ended_here = self._look()
        undrained = self._undrained()
        ready = [name for name in ended_here if self._may_call(name, is_leaving)]
        # Asking a bucket costs money, so a node with nothing new does it seldom.
        is_news = any(name not in self._retries and not self._is_stale(name) for name in undrained)
        if not (ready or is_news or self._round or self._has_stopped or time.monotonic() >= self._next_poll):
            return False
        self._next_poll = time.monotonic() + _IDLE_SECONDS
        if not self._seen:
            self._keep_up_with_the_others()
        rounds = self._node.log.rounds(self._generation)
        if ended := [found for found in rounds if found.end and found.number > self._ended]:
            self._take_note(ended)
            return True
        if rounds and not rounds[-1].end:
            return self._take_part(rounds[-1], bool(ready), is_leaving)
        if ready:
            name = max(ready, key=lambda name: self._saves[name].tree.changed_at)
            save = self._saves[name]
            call = Call(
                name=name,
                step=save.step,
                caller=membership.pod_id,
                has_marker=self._sealed[name][1] or "" in save.tree.files,
                has_settled=time.time() - save.tree.changed_at >= self._settle,
                compare=self._compare,
            )
            self._node.log.post(self._generation, self._ended + 1, call)
            return True
        if self._has_stopped:
            return self._is_worth_waiting() and self._others_may_call()
        if time.monotonic() >= self._next_prune:
            self._next_prune = time.monotonic() + _PRUNE_SECONDS
            self._make_room()
        return False

    def _make_room(self) -> None:
        workspace = self._node.source.workspace
        warnings = raw_deletion.clear_leftovers(workspace) if raw_deletion.has_leftovers(workspace) else []
        for warning in warnings:
            if warning not in self._leftover_warnings:
                self._warn(warning)
        self._leftover_warnings = warnings
        for action in prune(self._node, self._transfer, self._saves.values()):
            self._say(f"{action.describe()}: {action.reason}")

    def _take_a_seat(self) -> None:
        member, saves = self._node.membership.come_back(self._generation)
        self._generation, self._seen = member.generation, dict.fromkeys(saves)
        if not saves:
            self._keep_up_with_the_others()

    def _look(self) -> list[str]:
        """Returns the saves that are waiting, and that this node can see to have ended."""
        self._found, self._saves, self._unreadable = self._node.pieces.look([self._last] if self._last else [])
        self._sealed = {name: found for name, found in self._sealed.items() if name in self._found.steps}
        self._retries = {name: found for name, found in self._retries.items() if name in self._found.steps}
        ended = []
        for name in (undrained := self._undrained()):
            try:
                ended += [name] * self._has_ended(name)
            except MilepostError as error:
                self._unreadable[name] = str(error)
        if self._node.membership.mine and undrained.keys() - self._seen.keys():
            seen = [*dict.fromkeys([*self._seen, *undrained])][-_REMEMBERED:]
            self._node.membership.note_saves(seen)
            self._seen = dict.fromkeys(seen)
        return ended

    def _keep_watch_during(self, work: Callable[[], None]) -> None:
        """A delivery may take longer than the trainer keeps a save."""
        with ThreadPoolExecutor(1) as pool:
            task = pool.submit(work)
            while wait([task], _LOCAL_SECONDS).not_done:
                with suppress(MilepostError):
                    self._look()
                    self._publish("")
            task.result()

    def _take_part(self, round_: Round, wants_to_call: bool, is_leaving: bool) -> bool:
        if self._round is None or self._round.number != round_.number:
            self._round = DrainRound(self._node, self._transfer, self._say, self._generation, round_)
        mine = self._round
        # Each try of a delivery may fill the tier again. But a pod that is ending has no time for pauses.
        if mine.paused and time.monotonic() < mine.paused[0] and not self._has_stopped:
            raise mine.paused[1].with_traceback(None)
        try:
            if round_.plan:
                self._deliver(mine, round_.plan, wants_to_call)
            else:
                self._answer_and_judge(mine, wants_to_call, is_leaving)
        except MilepostError as error:
            mine.paused = time.monotonic() + min(_LOCAL_SECONDS * 2 ** min(mine.errors, 10), _PATIENCE_SECONDS), error
            mine.errors += 1
            if mine.errors >= _ERRORS_IN_A_ROUND and not self._has_stopped:
                mine.end(f"rank {self._node.membership.rank}: {error}")
            raise
        return not self._has_stopped or bool(self._undrained())

    def _deliver(self, mine: DrainRound, plan: CommitPlan, wants_to_call: bool) -> None:
        name, is_caller = mine.call.name, mine.call.caller == self._node.membership.pod_id
        self._last, save = plan.checkpoint, self._saves.get(name)
        self._keep_watch_during(lambda: mine.deliver(plan, save))
        if is_caller or wants_to_call or (self._has_stopped and self._undrained().keys() - {name}):
            mine.supervise(plan)

    def _answer_and_judge(self, mine: DrainRound, wants_to_call: bool, is_leaving: bool) -> None:
        call, membership, save = mine.call, self._node.membership, self._saves.get(mine.call.name)
        is_still = self._has_settled(save, call.has_marker, is_leaving) if save else call.name not in self._found.steps
        problem = _SUSPENDED if self._node.scanner.spec.suspend else self._unreadable.get(call.name)
        if is_still and not save and call.name in self._seen:
            problem = REMOVED
        elif not (is_still or is_leaving):
            since = self._restless.setdefault(call.name, time.monotonic())
            if time.monotonic() - since >= self._settle + _PATIENCE_SECONDS:
                problem = problem or "its files are still being written"
        else:
            self._restless.pop(call.name, None)
        if mine.answered_for is None and (is_still or problem):
            mine.answer(self._found, save, self._has_stopped, problem)
        if call.caller == membership.pod_id:
            for warning in mine.judge(self._found, self._saves, self._neighbours):
                self._warn(warning)
        elif (wants_to_call or self._has_stopped) and all(s.pod_id != call.caller for s in membership.members().live):
            mine.end("the node that has its marker was lost")

    def _take_note(self, ended: list[Round]) -> None:
        for number, call, _, end in ended:
            assert end
            save, is_caller = self._saves.get(call.name), call.caller == self._node.membership.pod_id
            delivered = save.piece if save and save.piece and save.piece.round == (self._generation, number) else None
            if end.compare:
                self._compare = end.compare
            elif end.checkpoint:
                # A node may have had nothing to deliver, such as one with a replica of another's files.
                answered_for = self._round.answered_for if self._round and self._round.number == number else None
                if (
                    save
                    and (inode_digest := delivered.inode_digest if delivered else answered_for)
                    == save.tree.inode_digest
                ):
                    inherited, archive = save.piece.inherited if save.piece else [], end.checkpoint
                    piece = Piece(
                        inode_digest=inode_digest, checkpoint=archive.id, committed=archive, inherited=inherited
                    )
                    self._node.pieces.replace(call.name, piece)
                self._retries.pop(call.name, None)
                self._backlog.remove(call.name)
                self._next_prune = 0
            elif save and end.failure:
                if delivered:
                    self._node.pieces.replace(call.name, delivered.replace(inode_digest=""))
                if is_caller:
                    failures = self._retries[call.name].failures + 1 if call.name in self._retries else 0
                    pause = min(_FIRST_RETRY_SECONDS * 2 ** min(failures, 10), _LAST_RETRY_SECONDS)
                    at = float("inf") if self._has_stopped else time.monotonic() + pause
                    self._retries[call.name] = _Retry(save.tree.inode_digest, failures, at, end.failure)
            self._ended, self._round = number, None

    def _undrained(self) -> dict[str, NodeSave]:
        return {name: save for name, save in self._saves.items() if not save.is_recorded and save.own().files}

    def _obstacle(self, name: str) -> str | None:
        if self._node.scanner.spec.suspend:
            return _SUSPENDED
        return self._unreadable.get(name) or (self._retries[name].reason if name in self._retries else None)

    def _has_ended(self, name: str) -> bool:
        """As far as this node can tell, which is so only on the one that has the marker."""
        save, layout = self._saves[name], self._found.layout
        assert layout
        own = save.own()
        with suppress(SourceChanged):
            if self._sealed.get(name, ("",))[0] != save.tree.inode_digest:
                facts = layout.inspect(own, MAX_CLOCK_SLACK)
                if facts.flaw and not facts.was_finished:
                    return False
                self._sealed[name] = save.tree.inode_digest, is_sealed(own, facts)
            if not layout.why_unconfirmed(own, save.step, MAX_CLOCK_SLACK):
                self._backlog.add(name, save.step)
                return True
        return False

    def _may_call(self, name: str, is_leaving: bool) -> bool:
        save, retry = self._saves[name], self._retries.get(name)
        is_due = retry is None or retry.inode_digest != save.tree.inode_digest or time.monotonic() >= retry.at
        is_allowed = not self._node.scanner.spec.suspend
        return is_allowed and is_due and self._has_settled(save, self._sealed[name][1], is_leaving)

    def _has_settled(self, save: NodeSave, sealed: bool, is_leaving: bool) -> bool:
        still = min(self._settle, _LOCAL_SECONDS if is_leaving else _SEALED_SETTLE_SECONDS) if sealed else self._settle
        return self._has_stopped or time.time() - save.tree.changed_at >= still

    def _is_stale(self, name: str) -> bool:
        return time.time() - self._saves[name].tree.changed_at > self._settle + _UNCLAIMED_SECONDS

    def _is_worth_waiting(self) -> bool:
        """Not for what was left long ago by a save that never ended, if a later one has been drained."""
        drained = max((save.step for save in self._saves.values() if save.is_recorded), default=-1)
        waiting = (save.step > drained or not self._is_stale(name) for name, save in self._undrained().items())
        return any(waiting) and not self._node.scanner.spec.suspend

    def _others_may_call(self) -> bool:
        membership = self._node.membership
        membership.raise_flag("idle")
        live = membership.members().live
        return any(member.generation == self._generation and "idle" not in flags for member, flags in live.items())

    def _keep_up_with_the_others(self) -> None:
        """Those who came while this pod was between its resume and its sidecar may have taken it for gone."""
        decision = self._node.log.decision()
        if decision and decision.generation > self._generation:
            if decision.checkpoint != self._ticket.checkpoint or self._ended:
                raise Conflict("the job's other pods have started again without this one; delete it")
            self._generation = decision.generation
            self._node.membership.register(self._generation)

    def _publish(self, problem: str) -> None:
        undrained = self._undrained()
        self._backlog.compare(self._found.steps, undrained, self._round.call.name if self._round else None)
        obstacles = {name: reason for name in (*undrained, *self._unreadable) if (reason := self._obstacle(name))}
        left_out = [one for one in self._found.left_out if not one.may_be_in_progress]
        strays = None if self._seen or self._ended else self._strays.describe(self._has_stopped)
        stale = [*filter(self._is_stale, undrained)]
        self._backlog.publish(self._generation, problem, obstacles, stale, left_out, strays)
