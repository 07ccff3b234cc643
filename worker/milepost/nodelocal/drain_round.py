"""One node's steps in a round, which takes one save from all the nodes into the first tier.

The caller asks, every node answers with its listing, and the caller judges them together. Then each node delivers its
portion, and the last one commits. No step waits, and each can be repeated by a sidecar that has been restarted.
"""

from collections.abc import Callable
from pathlib import Path

from milepost.archive.shares import Task
from milepost.archive.transfer import Stopwatch, Transfer
from milepost.archive.write.block_source import FileSource
from milepost.archive.write.file_writer import write_part
from milepost.errors import MilepostError, SourceChanged
from milepost.format.file_tree import Tree, changed
from milepost.format.manifest import Checkpoint, Part
from milepost.inventory.node_volume import ListedTree, NodeSave, PartialTree, Piece
from milepost.layouts import Discovery
from milepost.nodelocal.completeness import Incomplete, Uncompared, answer_for, judge
from milepost.nodelocal.coordination_log import Answer, CommitPlan, Portion, Round, RoundEnd
from milepost.nodelocal.gang_start import JobNode
from milepost.nodelocal.neighbours import Neighbours
from milepost.planner.inventory import archived
from milepost.planner.placement import place
from milepost.repository.transaction import Transaction
from milepost.units import bytes_per_second, format_bytes

REMOVED = "its files were removed before they were drained"


class DrainRound:
    def __init__(
        self, node: JobNode, transfer: Transfer, say: Callable[[str], None], generation: int, round_: Round
    ) -> None:
        self._node, self._transfer, self._say = node, transfer, say
        self._generation, self.number, self._rank = generation, round_.number, node.membership.rank
        self.call, self.errors = round_.call, 0
        self.paused: tuple[float, MilepostError] | None = None
        """After an error: when to try again, by `time.monotonic`, and the error."""
        self._has_delivered = False
        self.answered_for: str | None = None
        """The witness of the files that it listed."""

    def answer(self, found: Discovery, save: NodeSave | None, has_stopped: bool, problem: str | None) -> None:
        if save and not problem:
            answer = answer_for(self._rank, save, found.layout, self.call.compare, self._transfer.threads)
        else:
            answer = Answer(rank=self._rank, problem=problem)
        self._node.log.answer(self._generation, self.number, answer.replace(has_stopped=has_stopped))
        self.answered_for = answer.inode_digest

    def judge(self, found: Discovery, saves: dict[str, NodeSave], neighbours: Neighbours) -> list[str]:
        """The caller's part, which it tries until every node has answered or is known to be gone. Returns warnings."""
        node, call, save, layout = self._node, self.call, saves.get(self.call.name), found.layout
        members = node.membership.members()  # First, since a node answers before it goes.
        answered = node.log.answered(self._generation, self.number)
        if any(s.generation == self._generation and s.rank not in answered for s in members.live):
            return []
        for member in members.gone:
            if member.generation == self._generation and member.rank not in answered:
                problem = REMOVED if call.name in node.membership.note_of(member, "gone").saves else None
                node.log.answer(
                    self._generation, self.number, Answer(rank=member.rank, has_stopped=True, problem=problem)
                )
                answered.add(member.rank)
        inventory = node.scanner.scan()
        try:
            if len(answered) != node.count:
                raise Incomplete(f"{len(answered)} of the job's {node.count} nodes are there")
            answers = node.log.answers(self._generation, self.number, answered)
            answers.sort(key=lambda answer: answer.rank != self._rank)
            if not (save and layout and (answers[0].problem or save.tree.inode_digest == answers[0].inode_digest)):
                raise changed(Path(call.name))
            plan, warnings = judge(
                call, layout, save, answers, lambda tree: neighbours.lack(inventory, call, layout, tree, answers)
            )
        except (Incomplete, SourceChanged) as error:
            self.end(failure=str(error))
            return []
        except Uncompared as shared:
            node.log.post(self._generation, self.number, RoundEnd(compare=shared.paths))
            return []
        if archive := inventory.checkpoints().get(plan.checkpoint.id):  # Its files were only touched.
            self.end(checkpoint=archive)
            return []
        newest = max(other.tree.changed_at for other in saves.values() if not other.is_recorded or other is save)
        facts = {"pointers": found.pointers.to_latest, "seen_until": newest, "source_id": inventory.ownership.source_id}
        checkpoint = plan.checkpoint.replace(**facts)
        known, times = archived(inventory.tiers).values(), {checkpoint.id: save.own().file_times}
        [checkpoint] = place([checkpoint], known, inventory.rollbacks(), times, [c for c in known if c.name in saves])
        node.membership.close(self._generation)
        node.log.post(self._generation, self.number, plan.replace(checkpoint=checkpoint))
        return warnings

    def deliver(self, plan: CommitPlan, save: NodeSave | None) -> None:
        number = next((n for n, portion in enumerate(plan.portions) if portion.rank == self._rank), None)
        if self._has_delivered or number is None:
            return
        task = self._task(plan)
        try:
            if number not in task.delivered():
                if not (save and save.tree.inode_digest == plan.portions[number].inode_digest):
                    raise changed(Path(plan.checkpoint.name))
                task.deliver(
                    number, self._transfer.backend, lambda transaction: self._write(transaction, plan, number, save)
                )
        except SourceChanged as error:
            self.end(str(error))
            return
        if save and save.tree.inode_digest == plan.portions[number].inode_digest:
            inherited, round_ = save.piece.inherited if save.piece else [], (self._generation, self.number)
            piece = Piece(
                inode_digest=save.tree.inode_digest, checkpoint=plan.checkpoint.id, inherited=inherited, round=round_
            )
            self._node.pieces.replace(plan.checkpoint.name, piece)
        self._commit(task, plan)
        self._has_delivered = True

    def supervise(self, plan: CommitPlan) -> None:
        """Ends a round that would never end by itself."""
        members, task = self._node.membership.members(), self._task(plan)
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

    def _task(self, plan: CommitPlan) -> Task:
        # Spelt out, since the key must be the same in a release whose Portion has more fields.
        portions = ", ".join(
            f"Portion(rank={p.rank!r}, witness={p.inode_digest!r}, files={p.files})" for p in plan.portions
        )
        return Task(self._node.catalog, plan.checkpoint, len(plan.portions), "drain", f"[{portions}]")

    def _write(self, transaction: Transaction, plan: CommitPlan, number: int, save: NodeSave) -> list[Part]:
        spec, backend, watch = self._node.scanner.spec, self._transfer.backend, Stopwatch()
        tree = _portion_of(save.own(), plan.portions[number], plan, with_bare=not number)
        source = FileSource(tree, bytes_per_second(self._node.source.spec.max_bandwidth))
        algorithm = "zstd" if spec.compression.algorithm == "ans" else spec.compression.algorithm
        part = write_part(transaction, source, backend, backend.coding(algorithm), lambda _: None)
        save.tree.check_unchanged()
        self._say(f"drained {format_bytes(tree.size)} of {plan.checkpoint.name} in {watch.lap():.1f} s")
        return [part.replace(node=self._rank)]


def _portion_of(own: PartialTree, portion: Portion, plan: CommitPlan, with_bare: bool) -> Tree:
    entries = [*(own.files[path] for path in portion.files), *(plan.bare if with_bare else ())]
    return ListedTree.of(own.root, entries, own.parsed)
