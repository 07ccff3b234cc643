"""Gives every node of a start one checkpoint, although they share no volume and so no lock."""

import time
from collections.abc import Callable
from contextlib import suppress

from milepost.archive.transfer import Stopwatch, Transfer
from milepost.errors import Conflict, Corrupt, Invalid, Unavailable, os_errors
from milepost.format.keys import GANG
from milepost.format.manifest import Checkpoint
from milepost.format.records import Record
from milepost.inventory.node_volume import NodeVolume, Piece
from milepost.inventory.scanner import InventoryScanner
from milepost.nodelocal.coordination_log import CoordinationLog, StartDecision
from milepost.nodelocal.fetch import Fetch
from milepost.nodelocal.membership import Members, Membership, Registration
from milepost.restore.origins import Origin, origins_in
from milepost.restore.staging import clear_staging
from milepost.resume.checkpoint_choice import Resume, scan_for_resume
from milepost.resume.membership import Member
from milepost.resume.result import ResumeResult
from milepost.stores.files import make_directories
from milepost.workspace import raw_deletion
from milepost.workspace.journal import ChosenCheckpoint

_POLL_SECONDS = 1


class Ticket(Record):
    """What a pod's resume hands to its sidecar."""

    generation: int
    checkpoint: ChosenCheckpoint | None


class JobNode:
    """One pod of a job that saves to local volumes."""

    def __init__(self, scanner: InventoryScanner, member: Member, pod: str, count: int) -> None:
        self.scanner, self.source, self.pod, self.count = scanner, scanner.require_source(), pod, count
        self.tier, self.catalog = next(iter(scanner.tiers.catalogs.items()))
        self.log, self.pieces = CoordinationLog(self.catalog.store), NodeVolume(self.source.workspace, self.source.spec)
        self.membership = Membership(self.catalog.store, member.rank or "only", member.pod_id, pod)


class NodeStart:
    def __init__(self, node: JobNode, transfer: Transfer, say: Callable[[str], None]) -> None:
        self._node, self._transfer, self._say = node, transfer, say
        self._log, self._membership, self._workspace = node.log, node.membership, node.source.workspace
        self._mentioned: set[Registration] = set()
        self._watch = Stopwatch()

    def resume(self) -> tuple[ResumeResult, Ticket]:
        with os_errors(f"prepare {self._workspace.directory}"), self._membership.kept():
            make_directories(self._workspace.directory)
            self._open_the_first_tier()
            try:
                while not (outcome := self._try()):
                    self._membership.deregister()
                    time.sleep(_POLL_SECONDS)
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
        # In this order, and a seat is taken before a decision is made: so whoever sees the one sees the other.
        last, members = self._log.decision(), self._membership.members()
        newest = last.generation if last else 0
        if self._must_wait(members, newest):
            return None
        follows = any(member.generation == newest for member in members.live) and newest not in members.closed
        self._membership.register(generation := newest + (not follows))
        with self._workspace.locked():
            warnings = raw_deletion.recover(self._workspace)
            resume = _NodeResume(self._node, self._transfer)
            proposal = None if follows else resume.propose(generation)
            decision = self._log.decide(proposal) if proposal else last
            assert decision
            self._check_count(decision, members)
            if not resume.knows(decision):  # It was committed after this pod looked.
                resume = _NodeResume(self._node, self._transfer)
            try:
                result = resume.follow(decision)
            except _Damaged as damage:
                self._say(f"{damage}; the job must start again from an earlier checkpoint")
                self._membership.close(generation)
                return None
            with suppress(OSError, Unavailable):  # Litter must not keep a job from starting.
                clear_staging(self._workspace)
        result.joined, result.warnings = decision is not proposal, [*decision.warnings, *warnings, *result.warnings]
        if self._log.decision() != decision or self._must_wait(self._membership.members(), generation):
            return None
        if not result.joined:
            self._membership.forget_before(generation)
            self._log.record_start(generation, result.as_start(self._watch.lap(), self._node.pod))
        return result, Ticket(generation=generation, checkpoint=decision.checkpoint)

    def _must_wait(self, members: Members, generation: int) -> bool:
        """For pods that have trained: their sidecars may yet commit a later checkpoint."""
        for member, flags in members.live.items():
            is_ahead = member.generation < generation or member.generation in members.closed or flags != {"here"}
            if member.pod_id != self._membership.pod_id and (is_ahead or member.rank == self._membership.rank):
                if member not in self._mentioned:
                    self._mentioned.add(member)
                    self._say(f"waiting for {self._membership.name_of(member)} to stop")
                return True
        return False

    def _check_count(self, decision: StartDecision, members: Members) -> None:
        ranks = {
            self._membership.rank,
            *(member.rank for member in members.live if member.generation == decision.generation),
        }
        if decision.nodes != self._node.count or len(ranks) > decision.nodes:
            found = f"others count {decision.nodes}" if decision.nodes != self._node.count else f"{len(ranks)} are up"
            raise Invalid(f"this pod is one of {self._node.count}, but {found}; correct milepost.dev/nodes")


class _Damaged(Exception):
    pass


class _NodeResume(Resume):
    """Choosing and restoring are separate here, since one node chooses for all."""

    def __init__(self, node: JobNode, transfer: Transfer) -> None:
        super().__init__(node.scanner, transfer, scan_for_resume(node.scanner))
        self._node = node

    def propose(self, generation: int) -> StartDecision:
        chosen: Checkpoint | None
        rollback, damage = None, []
        if asked := self.pending_rollback():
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
            return self._close_the_past(None)
        if not self.knows(decision):
            raise Conflict(f"the other nodes resume from {decision.checkpoint.name}, which this one cannot find")
        chosen = self._inventory.checkpoints()[decision.checkpoint.id]
        try:
            self._restore_chosen(chosen)
        except Corrupt as error:
            if _NodeResume(self._node, self._transfer)._is_damaged(chosen):
                raise _Damaged(error) from error
            raise
        if decision.rollback:
            self._result.rollback, self.forks = decision.rollback.forks[-1].rollback, decision.rollback.forks
            self._preparation.forks = self.forks
            # No volume of the job outlasts it, so the record must reach a tier.
            self._node.catalog.add(decision.rollback)
            self._result.warnings += map(str, self._scanner.tiers.replicate([decision.rollback], self._inventory.tiers))
        self._preparation.move_later_saves_aside(chosen)
        self._finish(chosen)
        return self._close_the_past(chosen)

    def _close_the_past(self, chosen: Checkpoint | None) -> ResumeResult:
        """What is here now is never drained again, since other nodes may have lost their pieces of it."""
        pieces, archives = self._node.pieces, self._inventory.checkpoints()
        _, saves, unreadable = pieces.look([chosen] if chosen else [])
        for name in unreadable:
            self._preparation.move_aside([name])
        for name, save in saves.items():
            piece = save.piece if save.piece and save.is_recorded else Piece(inode_digest=save.tree.inode_digest)
            committed = archives.get(piece.checkpoint or "", piece.committed)
            piece = piece.replace(inherited=[*save.tree.files.values()], committed=committed)
            if piece != save.piece:
                pieces.record(name, piece)
        lost = {found.name for found in self._inventory.source.unfinished} - {chosen.name if chosen else ""}
        for path in (path for path in self._result.moved_aside if path.name in lost):
            self._result.warnings.append(f"{path.name} is passed over: no tier has it; this node's files are in {path}")
        return self._result

    def _where_starts_are(self) -> str:
        return f"{self._node.catalog.store.url}/{GANG}"

    def _is_damaged(self, checkpoint: Checkpoint) -> bool:
        return all(
            found.copy.damaged for found in origins_in(self._scanner.tiers, self._inventory.tiers, checkpoint.id)
        )

    def _put_in_place(self, checkpoint: Checkpoint) -> Origin | None:
        node = self._node
        only_own = node.source.spec.fetch == "Own" and checkpoint.nodes == node.count
        fetch = Fetch(self._workspace, node.pieces, self._transfer, node.membership.rank, only_own)
        origins = origins_in(self._scanner.tiers, self._inventory.tiers, checkpoint.id)
        origin = fetch.put_in_place(origins, self._result.warnings)
        self._result.moved_aside += fetch.moved_aside
        return origin
