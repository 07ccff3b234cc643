"""Makes all nodes of a start resume from one checkpoint, although they share no volume and therefore no lock."""

import time
from collections.abc import Callable
from contextlib import suppress

from milepost.archive.transfer import Stopwatch, Transfer
from milepost.errors import Conflict, Corrupt, Invalid, Unavailable, os_errors
from milepost.format.keys import GANG
from milepost.format.manifest import Checkpoint
from milepost.format.records import Record
from milepost.inventory.node_volume import Piece
from milepost.nodelocal.coordination_log import StartDecision
from milepost.nodelocal.fetch import Fetch
from milepost.nodelocal.membership import Members, Registration
from milepost.nodelocal.needed.fetch import NeededFetch
from milepost.nodelocal.node import JobNode
from milepost.restore.origins import Origin, origins_in
from milepost.restore.staging import clear_staging
from milepost.resume.checkpoint_choice import Resume, scan_for_resume
from milepost.resume.result import ResumeResult
from milepost.stores.files import make_directories
from milepost.workspace import raw_deletion
from milepost.workspace.journal import ChosenCheckpoint


class Ticket(Record):
    """What a pod's resume hands to its sidecar."""

    generation: int
    checkpoint: ChosenCheckpoint | None


class NodeStart:
    """One pod's resume. The first pod of a generation chooses the checkpoint, and every pod then restores it."""

    def __init__(self, node: JobNode, transfer: Transfer, say: Callable[[str], None]) -> None:
        self._node, self._transfer, self._say = node, transfer, say
        self._log, self._membership, self._workspace = node.log, node.membership, node.source.workspace
        self._mentioned: set[Registration] = set()
        self._watch = Stopwatch()

    def resume(self) -> tuple[ResumeResult, Ticket]:
        with os_errors(f"prepare {self._workspace.directory}"), self._membership.heartbeat():
            make_directories(self._workspace.directory)
            self._open_the_first_tier()
            try:
                while not (outcome := self._try()):
                    self._membership.deregister()
                    time.sleep(self._node.timing.poll)
            except BaseException:
                self._membership.deregister()
                raise
        return outcome

    def _open_the_first_tier(self) -> None:
        tiers, name = self._node.scanner.tiers, self._node.tier
        state = tiers.scan(self._node.source.journal.known_stores())[name]
        if error := state.error or (None if state.has_store else tiers.initialise([name]).get(name)):
            raise type(error)(f"{error} (with source.podVolume, the nodes need the first tier to agree)")

    def _try(self) -> tuple[ResumeResult, Ticket] | None:
        # Read the decision before the members. A pod registers before it decides, so the members include that pod.
        last, members = self._log.decision(), self._membership.members()
        newest = last.generation if last else 0
        if self._must_wait(members, newest):
            return None
        joins = any(member.generation == newest for member in members.live) and newest not in members.closed
        self._membership.register(generation := newest + (not joins))
        with self._workspace.locked():
            warnings = raw_deletion.recover(self._workspace)
            resume = _NodeResume(self._node, self._transfer)
            proposal = None if joins else resume.propose(generation)
            decision = self._log.decide(proposal) if proposal else last
            assert decision
            self._check_count(decision, members)
            if not resume.knows(decision):  # The chosen checkpoint was committed after this pod's scan.
                resume = _NodeResume(self._node, self._transfer)
            try:
                result = resume.follow(decision)
            except _Damaged as damage:
                self._say(f"{damage}; the job must start again from an earlier checkpoint")
                self._membership.close(generation)
                return None
            with suppress(OSError, Unavailable):  # Garbage must not keep a job from starting.
                clear_staging(self._workspace)
        result.joined, result.warnings = decision is not proposal, [*decision.warnings, *warnings, *result.warnings]
        if self._log.decision() != decision or self._must_wait(self._membership.members(), generation):
            return None
        if not result.joined:
            self._membership.delete_before(generation)
            self._log.record_start(generation, result.as_start(self._watch.lap(), self._node.pod))
        return result, Ticket(generation=generation, checkpoint=decision.checkpoint)

    def _must_wait(self, members: Members, generation: int) -> bool:
        """Whether a pod of an earlier start, or of this rank, is alive. Its sidecar may yet commit a later save."""
        for member, flags in members.live.items():
            is_earlier = member.generation < generation or member.generation in members.closed or flags != {"here"}
            if member.pod_id != self._membership.pod_id and (is_earlier or member.rank == self._membership.rank):
                if member not in self._mentioned:
                    self._mentioned.add(member)
                    self._say(f"waiting for {self._membership.name_of(member)} to stop")
                return True
        return False

    def _check_count(self, decision: StartDecision, members: Members) -> None:
        others = (member.rank for member in members.live if member.generation == decision.generation)
        ranks = {self._membership.rank, *others}
        if decision.nodes != self._node.count or len(ranks) > decision.nodes:
            found = f"others count {decision.nodes}" if decision.nodes != self._node.count else f"{len(ranks)} are up"
            raise Invalid(f"this pod is one of {self._node.count}, but {found}; correct milepost.dev/nodes")


class _Damaged(Exception):
    """Every copy of the chosen checkpoint is damaged, so the nodes must choose again."""


class _NodeResume(Resume):
    """A resume in two steps, since one node chooses (`propose`) and all nodes restore (`follow`)."""

    def __init__(self, node: JobNode, transfer: Transfer) -> None:
        super().__init__(node.scanner, transfer, scan_for_resume(node.scanner))
        self._node = node

    def propose(self, generation: int) -> StartDecision:
        chosen: Checkpoint | None
        rollback, damage = None, []
        if asked := self.pending_rollback() or self.automatic_rollback():
            chosen = self.target_of(asked)
            if self._is_damaged(chosen):
                raise Corrupt(f"spec.restore.rollback: every copy of {chosen.name} is damaged")
            rollback = self.rollback_to(chosen, asked.id)
        else:
            for chosen in [*self._newest_first(), None]:
                if not (chosen and self._is_damaged(chosen)):
                    break
                damage.append(f"every copy of {chosen.name} is damaged")
        if chosen is None:
            self._check_is_new(damage, self._node.log.starts())
        choice = chosen and ChosenCheckpoint.of(chosen)
        warnings = [f"{found}; falling back to an earlier checkpoint" for found in damage]
        return StartDecision(
            generation=generation, nodes=self._node.count, checkpoint=choice, rollback=rollback, warnings=warnings
        )

    def knows(self, decision: StartDecision) -> bool:
        return decision.checkpoint is None or decision.checkpoint.id in self._inventory.checkpoints()

    def follow(self, decision: StartDecision) -> ResumeResult:
        if decision.checkpoint is None:
            self._check_is_new([], [])
            self._preparation.clear_for_a_new_run()
            return self._mark_inherited(None)
        if not self.knows(decision):
            raise Conflict(f"the other nodes resume from {decision.checkpoint.name}, which this one cannot find")
        chosen = self._inventory.checkpoints()[decision.checkpoint.id]
        try:
            self._restore_chosen(chosen, is_rolling_back=bool(decision.rollback))
        except Corrupt as error:
            if _NodeResume(self._node, self._transfer)._is_damaged(chosen):
                raise _Damaged(error) from error
            raise
        if decision.rollback:
            self._result.rollback, self.forks = decision.rollback.forks[-1].rollback, decision.rollback.forks
            self._preparation.forks = self.forks
            # The volumes are lost with the job, so failing to record the rollback in the first tier is an error.
            self._node.catalog.add(decision.rollback)
            self._result.warnings += map(str, self._scanner.tiers.replicate([decision.rollback], self._inventory.tiers))
        self._preparation.move_later_saves_aside(chosen)
        self._finish(chosen)
        return self._mark_inherited(chosen)

    def _mark_inherited(self, chosen: Checkpoint | None) -> ResumeResult:
        """Records that the files on the volume must never be drained, since other nodes may have lost theirs."""
        volume, archives = self._node.volume, self._inventory.checkpoints()
        _, saves, unreadable = volume.list_saves([chosen] if chosen else [])
        for name in unreadable:
            self._preparation.move_aside([name])
        for name, save in saves.items():
            piece = save.piece if save.piece and save.is_recorded else Piece(inode_digest=save.tree.inode_digest)
            committed = archives.get(piece.checkpoint or "", piece.committed)
            piece = piece.replace(inherited=[*save.tree.files.values()], committed=committed)
            if piece != save.piece:
                volume.write_piece(name, piece)
        lost = {found.name for found in self._inventory.source.unfinished} - {chosen.name if chosen else ""}
        for path in (path for path in self._result.moved_aside if path.name in lost):
            self._result.warnings.append(f"{path.name} is passed over: no tier has it; this node's files are in {path}")
        return self._result

    def _where_starts_are(self) -> str:
        return f"{self._node.catalog.store.url}/{GANG}"

    def _is_damaged(self, checkpoint: Checkpoint) -> bool:
        return not self._inventory.sound_copies(checkpoint.id)

    def _put_in_place(self, checkpoint: Checkpoint) -> Origin | None:
        node = self._node
        only_own = node.source.spec.fetch == "Own" and checkpoint.nodes == node.count
        fetch = Fetch(self._workspace, node.volume, self._transfer, node.rank, only_own)
        if NeededFetch.applies(node, checkpoint):
            fetch = NeededFetch(node, self._transfer, checkpoint)
        origins = origins_in(self._scanner.tiers, self._inventory.tiers, checkpoint.id)
        origin = fetch.put_in_place(origins, self._result.warnings)
        self._result.moved_aside += fetch.moved_aside
        return origin
