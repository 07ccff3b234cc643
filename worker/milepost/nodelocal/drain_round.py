"""One node's steps in a round, which takes one save from all the nodes into the first tier.

The caller opens the round, every node answers with its listing, and the caller posts a commit plan. Each node then
delivers its portion, and the last commits. No step waits, and a restarted sidecar can repeat any of them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from milepost.archive.shares import Task
from milepost.archive.transfer import Stopwatch, Transfer
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.file_writer import DeltasFor, write_part
from milepost.errors import MilepostError, SourceChanged
from milepost.format.checkpoint import Checkpoint
from milepost.format.file_tree import changed
from milepost.format.manifest import Part
from milepost.inventory.node_volume import ListedTree, NodeSave, Piece
from milepost.layouts import Discovery
from milepost.nodelocal.completeness import DigestsNeeded, Incomplete, answer_for, plan_commit
from milepost.nodelocal.coordination_log import Answer, CommitPlan, Round, RoundEnd
from milepost.nodelocal.neighbours import Neighbours
from milepost.nodelocal.node import JobNode
from milepost.planner.inventory import archived
from milepost.planner.placement import place
from milepost.repository.catalog import Catalog
from milepost.repository.transaction import Transaction
from milepost.units import bytes_per_second, format_bytes

REMOVED = "its files were removed before they were drained"


class DrainRound:
    """This node's part in one open round."""

    def __init__(
        self, node: JobNode, transfer: Transfer, say: Callable[[str], None], generation: int, round_: Round
    ) -> None:
        self._node, self._transfer, self._say = node, transfer, say
        self._generation, self.number, self.rank = generation, round_.number, node.rank
        self.call, self.errors = round_.call, 0
        self.paused: tuple[float, MilepostError] | None = None
        """After an error: when to try again, by `time.monotonic`, and the error."""
        self._has_delivered = False
        self.answered_for: str | None = None
        """The inode digest of the files that this node listed in its answer."""

    def answer(self, found: Discovery, save: NodeSave | None, has_stopped: bool, problem: str | None) -> None:
        if save and not problem:
            answer = answer_for(self.rank, save, found.layout, self.call.compare, self._transfer.threads)
        else:
            answer = Answer(rank=self.rank, problem=problem)
        self._node.log.answer(self._generation, self.number, answer.replace(has_stopped=has_stopped))
        self.answered_for = answer.inode_digest

    def plan_commit(
        self, found: Discovery, saves: dict[str, NodeSave], neighbours: Neighbours, is_recovery: bool
    ) -> list[str]:
        """The caller's step. Once all live nodes have answered, posts a plan or ends the round. Returns warnings."""
        node, call, save, layout = self._node, self.call, saves.get(self.call.name), found.layout
        if (answered := self._ranks_that_answered()) is None:
            return []
        inventory = node.scanner.scan()
        try:
            if len(answered) != node.count:
                raise Incomplete(f"{len(answered)} of the job's {node.count} nodes are there")
            answers = node.log.answers(self._generation, self.number, answered)
            answers.sort(key=lambda answer: answer.rank != self.rank)
            if not (save and layout and (answers[0].problem or save.tree.inode_digest == answers[0].inode_digest)):
                raise changed(Path(call.name))
            missing = partial(neighbours.why_incomplete, inventory, call, layout, answers)
            plan, warnings = plan_commit(call, layout, save, answers, missing, is_recovery)
        except (Incomplete, SourceChanged) as error:
            self.end(failure=str(error))
            return []
        except DigestsNeeded as shared:
            node.log.post(self._generation, self.number, RoundEnd(compare=shared.paths))
            return []
        if archive := inventory.checkpoints().get(plan.checkpoint.id):  # The save is already archived.
            self.end(checkpoint=archive)
            return []
        newest = max(other.tree.changed_at for other in saves.values() if not other.is_recorded or other is save)
        pointers, source_id = found.pointers.to_latest, inventory.ownership.source_id
        checkpoint = plan.checkpoint.replace(pointers=pointers, seen_until=newest, source_id=source_id)
        known, times = archived(inventory.tiers).values(), {checkpoint.id: save.own().file_times}
        [checkpoint] = place([checkpoint], known, inventory.rollbacks(), times, [c for c in known if c.name in saves])
        node.membership.close(self._generation)
        node.log.post(self._generation, self.number, plan.replace(checkpoint=checkpoint))
        return warnings

    def _ranks_that_answered(self) -> set[str] | None:
        """None while a live node has yet to answer. It answers for the nodes that have left."""
        membership, log = self._node.membership, self._node.log
        members = membership.members()  # Before the answers are listed, since a node answers before it leaves.
        answered = log.answered(self._generation, self.number)
        if any(member.generation == self._generation and member.rank not in answered for member in members.live):
            return None
        for member in members.gone:
            if member.generation == self._generation and member.rank not in answered:
                problem = REMOVED if self.call.name in membership.record_of(member, "gone").saves else None
                log.answer(self._generation, self.number, Answer(rank=member.rank, has_stopped=True, problem=problem))
                answered.add(member.rank)
        return answered

    def deliver(self, plan: CommitPlan, save: NodeSave | None) -> None:
        """Writes this node's portion, if it has one, and commits if that was the last."""
        number = next((n for n, portion in enumerate(plan.portions) if portion.rank == self.rank), None)
        if self._has_delivered or number is None:
            return
        task, checkpoint = drain_task(self._node.catalog, plan), plan.checkpoint
        digest = plan.portions[number].inode_digest
        unchanged = save if save and save.tree.inode_digest == digest else None
        try:
            if number not in task.delivered():
                if unchanged is None:
                    raise changed(Path(checkpoint.name))
                task.deliver(number, self._transfer.backend, partial(self.write_portion, plan, number, unchanged))
        except SourceChanged as error:
            self.end(str(error))
            return
        if unchanged:
            round_ = self._generation, self.number
            piece = Piece(inode_digest=digest, checkpoint=checkpoint.id, inherited=unchanged.inherited, round=round_)
            self._node.volume.record(checkpoint.name, piece)
        self._commit(task, plan)
        self._has_delivered = True

    def end_if_stuck(self, plan: CommitPlan) -> None:
        """Ends the round if a node was lost before it had delivered, committed, or posted the end."""
        members, task = self._node.membership.members(), drain_task(self._node.catalog, plan)
        delivered = task.delivered()
        here = {member.rank for member in members.live if member.generation == self._generation}
        if self._node.catalog.manifest(plan.checkpoint.id):
            self.end(checkpoint=plan.checkpoint)
        elif any(n not in delivered and p.rank not in here for n, p in enumerate(plan.portions)):
            self.end("a node was lost before it had delivered its part")
        else:
            self._commit(task, plan)

    def end(self, failure: str | None = None, checkpoint: Checkpoint | None = None) -> None:
        self._node.log.post(self._generation, self.number, RoundEnd(failure=failure, checkpoint=checkpoint))

    def _commit(self, task: Task, plan: CommitPlan) -> None:
        if manifest := task.commit():
            sizes = f"{format_bytes(manifest.checkpoint.original_bytes)} -> {format_bytes(manifest.stored_bytes)}"
            self._say(f"committed {plan.checkpoint.name} to {self._node.tier}: {sizes}")
            self.end(checkpoint=plan.checkpoint)

    def write_portion(self, plan: CommitPlan, number: int, save: NodeSave, transaction: Transaction) -> list[Part]:
        spec, backend, watch = self._node.scanner.spec, self._transfer.backend, Stopwatch()
        own, bare = save.own(), [] if number else plan.bare
        tree = ListedTree.of(own.root, [*(own.files[path] for path in plan.portions[number].files), *bare], own.parsed)
        source = FileSource(tree, bytes_per_second(self._node.source.spec.max_bandwidth))
        algorithm = "zstd" if spec.compression.algorithm == "ans" else spec.compression.algorithm
        deltas = DeltasFor(plan.checkpoint, self.rank) if spec.compression.deltas else None
        part = write_part(transaction, source, backend, backend.coding(algorithm), lambda _: None, deltas=deltas)
        save.tree.check_unchanged()
        self._say(f"drained {format_bytes(tree.size)} of {plan.checkpoint.name} in {watch.lap():.1f} s")
        return [part.replace(node=self.rank)]


def drain_task(catalog: Catalog, plan: CommitPlan) -> Task:
    """The shared task whose shares are the plan's portions."""
    # The task's key is a digest of this text, which must stay as release 0.1.0 has it, whatever fields Portion gains.
    portions = (f"Portion(rank={p.rank!r}, witness={p.inode_digest!r}, files={p.files})" for p in plan.portions)
    return Task(catalog, plan.checkpoint, len(plan.portions), "drain", f"[{', '.join(portions)}]")
