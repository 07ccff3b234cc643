"""Archives a checkpoint's files, or one share of them, as a part."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from milepost.archive.chunking import BlockGroup, size_of
from milepost.archive.dedup.block_groups import BlockPlanner
from milepost.archive.dedup.search import find_links
from milepost.archive.deltas.writer import DeltaWriter, with_or_without
from milepost.archive.shares import WHOLE, Share
from milepost.archive.statistics.collector import StatisticsCollector, table_of
from milepost.archive.statistics.summary import summary_of
from milepost.archive.write.block_source import BlockSource
from milepost.archive.write.file_encoder import FileEncoder
from milepost.archive.write.pack_writer import PackWriter, finish_part
from milepost.codec.base import Backend, Coding
from milepost.format.checkpoint import Checkpoint
from milepost.format.index import Index
from milepost.format.manifest import Part
from milepost.lanes import Advance
from milepost.repository.lending import Lender, choose_lenders
from milepost.repository.transaction import Transaction


class DeltasFor(NamedTuple):
    """Asks for a part with deltas, of this checkpoint. In a node-local run, it is compared with its node's alone."""

    checkpoint: Checkpoint
    node: str | None = None


def write_part(
    transaction: Transaction,
    source: BlockSource,
    backend: Backend,
    coding: Coding,
    advance: Advance,
    share: Share = WHOLE,
    *,
    deltas: DeltasFor | None = None,
) -> Part:
    """Writes the packs and the index of one share of the files, as a new part."""
    tree, total_bytes = source.tree, source.tree.size // share.of
    extents = [tree.parsed[entry.path].extents if entry.size else [] for entry in tree.entries]
    planner = BlockPlanner(tree, find_links(source) if coding.reduces else (), predicts=coding.reduces)

    def groups() -> Iterator[BlockGroup]:
        return share.take(planner.groups(), size_of, tree.size)

    def write(lenders: list[Lender]) -> Part:
        writer, collector = PackWriter(transaction, is_shared=bool(deltas)), StatisticsCollector(extents)
        encoder = FileEncoder(
            writer, source.cursor, backend.for_deltas() if deltas else backend, coding, advance, collector
        )
        if deltas:
            delta_writer = DeltaWriter(encoder, tree.entries, extents, planner.plain_blocks, total_bytes, lenders)
            delta_writer.write(groups())
            index = delta_writer.index()
        else:
            encoder.write_all(groups(), total_bytes)
            encoder.write_false_duplicates()
            index = Index(coding, tree.entries, extents, writer.take_rows())
        tensors = [*collector.tensors([entry.path for entry in tree.entries])]
        index = replace(index, statistics=table_of(tensors)).trimmed(share.number == 0)
        part = finish_part(transaction, writer.key, index).replace(statistics=summary_of(tensors, tree.root.name))
        return delta_writer.described(transaction, part, index) if deltas else part

    return with_or_without(_lenders(transaction, deltas, coding) if deltas else [], transaction, backend, write)


def _lenders(transaction: Transaction, deltas: DeltasFor, coding: Coding) -> list[Lender]:
    checkpoint, node = deltas
    slot = checkpoint.run_file.slot if checkpoint.run_file else None
    # A compact or weights-only archive replaces the whole one, so it must not keep that one's packs for little.
    replaced = {checkpoint.whole_id} - {checkpoint.id}
    return [
        lender._replace(
            parts=[part for part in lender.parts if node and part.node == node] or lender.parts,
            staying={*lender.staying} - replaced,
        )
        for lender in choose_lenders(transaction, checkpoint.name, checkpoint.saved_at, coding.algorithm, slot)
    ]
