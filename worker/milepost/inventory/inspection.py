"""Examines one save in the source by its own files: what it is, and whether it looks complete."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from milepost.archive.components import component_of
from milepost.format.checkpoint import OPTIMIZER_SAMPLE, Checkpoint, Outline, checkpoint_id
from milepost.format.file_tree import EARLIEST_TIME, Tree, reading, scan
from milepost.layouts import roles
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import OPTIMIZER_STATE, step_inside
from milepost.layouts.flaws import broken_file, is_weights
from milepost.layouts.names import pattern_of
from milepost.layouts.outline import outline_of, suspect_files, tensors_written_since
from milepost.layouts.pointers import SaveEntries
from milepost.planner.history import is_same_files
from milepost.tensorfiles.base import Parsed

MAX_CLOCK_SLACK = 2.0
_MOST_KINDS_SAMPLED = 16


def describe(name: str, step: int | None, layout: Layout, tree: Tree, facts: SaveInfo) -> Checkpoint:
    """Builds the manifest's description of a checkpoint from its files and from what its layout found."""
    times = [min(max(time, EARLIEST_TIME), tree.changed_at) for time in tree.file_times]
    return Checkpoint(
        id=checkpoint_id(name, tree.fingerprint),
        name=name,
        step=step,
        saved_at=facts.saved_at,
        original_bytes=tree.size,
        fingerprints=tree.fingerprints,
        inode_digest=tree.inode_digest,
        sample=facts.sample or tree.sample,
        file_count=len(tree.files),
        changed_at=tree.changed_at,
        layout=None if step is None else layout.name,
        metrics=facts.metrics,
        non_finite_metrics=list(facts.non_finite_metrics),
        best=facts.best,
        also_best=list(facts.also_best),
        flaw=facts.flaw,
        entries=list(tree.members),
        began_at=min(times, default=None),
        ended_at=max(times, default=None),
    )


def as_rounded(save: Checkpoint, tree: Tree, of_its_step: Iterable[Checkpoint]) -> Checkpoint:
    """Marks a save that was restored from one of these compact archives, and touched, copied or added to since.

    It would otherwise pass for exact, and for a step that training has gone back to and saved with other values.
    """

    def has(path: str, offset: int, expected: str) -> bool:
        if path not in tree.files:
            return False
        with reading(tree.root), tree.open(path) as descriptor:
            return os.pread(descriptor, len(expected) // 2, offset).hex() == expected

    for compact in of_its_step:
        if compact.compact_of != save.id and all(has(*sample) for sample in compact.rounded):
            known = {name: getattr(compact, name) for name in ("sample", "file_samples", "precision", "rounded")}
            # It is a variant with files of its own, so it is no form of the archived checkpoint.
            return save.replace(compact_of=checkpoint_id("exact", save.id), **known)
    return save


def file_samples(tree: Tree) -> list[str]:
    """Digests that recognise a save again after files are added to it: one for each kind of binary file.

    Files are of one kind if their names differ only in numbers. Where a file's tensors are known, only they are
    sampled, and optimizer state separately. Optimizer state comes first, and then the largest kinds.
    """
    tensors, plain = defaultdict(list), defaultdict(list)
    for path in (path for path, entry in tree.files.items() if entry.size and not roles.is_text(path)):
        extents, kind = tree.parsed[path].extents, pattern_of(path)
        for extent in extents:
            tensors[component_of(path, extent.name or "") in OPTIMIZER_STATE, kind].append((path, extent))
        if not extents:
            plain[kind].append(path)
    kinds = [(o, sum(e.length for _, e in ts), partial(tree.sample_of_tensors, ts)) for (o, _), ts in tensors.items()]
    kinds += [(False, sum(tree.files[p].size for p in ps), partial(tree.sample_of, ps)) for ps in plain.values()]
    first = sorted(kinds, key=lambda kind: kind[:2], reverse=True)[:_MOST_KINDS_SAMPLED]
    return [OPTIMIZER_SAMPLE * is_optimizers + sample()[:8] for is_optimizers, _, sample in first]


def is_sealed(tree: Tree, facts: SaveInfo) -> bool:
    """Whether a marker, or the format of its one file, shows that the save has ended."""
    return facts.was_finished or ("" in tree.files and bool(tree.parsed[""].extents))


@dataclass
class InspectedSave:
    """A save's files at one moment, with a cache of what has been read from them."""

    name: str
    directory: Path
    save: SaveEntries
    tree: Tree
    overwrites: Checkpoint | None = None
    """The archived checkpoint that had this name before, if the trainer always saves under one name."""

    def __post_init__(self) -> None:
        self.changed_at = self.tree.changed_at
        self._facts: dict[tuple[str, frozenset[str]], SaveInfo] = {}

    @cached_property
    def first(self) -> Tree:
        """The files of the save's first entry, which is the only entry that a layout examines."""
        return scan(self.directory / self.save.paths[0]) if self.tree.members else self.tree

    @cached_property
    def outline(self) -> Outline:
        before = self.overwrites if self.is_a_new_save else None
        # If no file is newer than the version before, the clock has stepped back, and times tell nothing.
        is_newer = before and tensors_written_since(self.tree, before.changed_at)
        return outline_of(self.tree, self.save.paths[0], before.changed_at if before and is_newer else None)

    @cached_property
    def file_samples(self) -> list[str]:
        return file_samples(self.tree)

    @cached_property
    def recorded_step(self) -> int | None:
        return step_inside(self.tree)

    @cached_property
    def is_a_new_save(self) -> bool:
        """Whether it is a new save, and not the checkpoint that it `overwrites` after a touch, copy or edit."""
        if (before := self.overwrites) is None or self.recorded_step not in (None, before.step):
            return True
        if before.file_samples:
            return not is_same_files(before.file_samples, self.file_samples)
        return self.tree.sample != before.sample and tensors_written_since(self.tree, before.changed_at)

    @cached_property
    def suspect_files(self) -> dict[str, str]:
        return suspect_files(self.tree, self.save.paths[0])

    def facts(self, layout: Layout, usual: Collection[str], clock_slack: float) -> SaveInfo:
        """What the layout finds. Suspect files that match `usual` are in every save of the run, and are no flaw."""
        key = layout.name, frozenset(self.suspect_files.keys() & usual)
        if key not in self._facts:
            self._facts[key] = self._inspect(layout, [self.suspect_files[pattern] for pattern in key[1]], clock_slack)
        return replace(self._facts[key], flaw=self.save.flaw) if self.save.flaw else self._facts[key]

    def _inspect(self, layout: Layout, usual: Sequence[str], clock_slack: float) -> SaveInfo:
        tree = self.tree
        if any(entry.size and is_weights(tree, path) for path, entry in tree.files.items()):
            tree.parsed.update({path: Parsed() for path in usual if not tree.files[path].size})
        facts = layout.inspect(tree if layout.inspects_all_entries else self.first, clock_slack)
        signs = (path for path in self.suspect_files.values() if path not in usual)
        # A framework knows its own temporary files, and a finished save may have others.
        is_a_sign = roles.says_unfinished if layout.has_final_marker else roles.is_temporary
        if sign := next(filter(is_a_sign, signs), None):
            return replace(facts, flaw=facts.flaw or f"{sign} shows that a save has not finished")
        if not facts.flaw and tree.members and (flaw := broken_file(tree)):
            return replace(facts, flaw=flaw, was_finished=False)
        has_weights = any(not (roles.is_text(path) or roles.is_optimizer_state(path)) for path in tree.files)
        return facts if facts.flaw or facts.was_finished or has_weights else replace(facts, flaw="it has no weights")
