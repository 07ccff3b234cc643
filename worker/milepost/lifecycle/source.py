"""Looks at the trainer's directory, and changes nothing in it."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from milepost.archive.manifest import Checkpoint, Rollback, checkpoint_id
from milepost.archive.tree import Tree, scan
from milepost.errors import Invalid, MilepostError, SourceChanged
from milepost.layouts import Discovery, discover
from milepost.layouts.base import Facts, Layout
from milepost.layouts.flaws import Overtaken
from milepost.layouts.neighbours import cut_short
from milepost.lifecycle.workspace import INSIDE
from milepost.planner import history
from milepost.planner.inventory import Raw, SourceState, Unfinished
from milepost.policy.source import NEEDS_A_PARENT, Source
from milepost.units import seconds

MAX_CLOCK_SLACK = 2.0


def describe(name: str, step: int | None, layout: Layout, tree: Tree, facts: Facts) -> Checkpoint:
    return Checkpoint(
        id=checkpoint_id(name, tree.fingerprint),
        name=name,
        step=step,
        saved_at=facts.saved_at,
        original_bytes=tree.size,
        fingerprints=tree.fingerprints,
        witness=tree.witness,
        sample=facts.sample or tree.sample,
        file_count=len(tree.files),
        changed_at=tree.changed_at,
        layout=None if step is None else layout.name,
        metrics=facts.metrics,
        best=facts.best,
        also_best=list(facts.also_best),
        flaw=facts.flaw,
    )


def is_sealed(tree: Tree, facts: Facts) -> bool:
    """Whether a marker, or the format of its one file, shows that the save has ended."""
    return facts.was_finished or ("" in tree.files and bool(tree.parsed[""].extents))


class SourceScanner:
    """Remembers what it has parsed, so that a scan of an unchanged directory opens no checkpoint."""

    def __init__(self, directory: Path, spec: Source) -> None:
        self._directory, self._spec = directory, spec
        self._settle = seconds(spec.settle)
        self._clock_slack = min(self._settle, MAX_CLOCK_SLACK)
        self._seen: dict[str, tuple[tuple[str, str], Raw | Unfinished]] = {}

    def scan(self, archived: Collection[Checkpoint], rollbacks: Collection[Rollback], now: float) -> SourceState:
        try:
            last = history.furthest(archived)
            found = discover(self._directory, self._spec.layout, self._spec.custom, last)
            self._check_room(found)
        except MilepostError as error:
            return SourceState(error=error)
        known = {(c.name, fingerprint): c for c in archived if not c.flaw for fingerprint in c.fingerprints}
        self._seen = {name: seen for name, seen in self._seen.items() if name in found.steps}
        # One that seems to lead nowhere may have been aimed at a new save since the directory was listed.
        pointers = {n: kind for n, kind in (last.pointers if last else {}).items() if n in found.pointers.dangling}
        pointers |= found.pointers.to_latest
        old, new, unfinished = [], [], []
        for name, step in sorted(found.steps.items(), key=lambda item: item[1]):
            assert found.layout
            try:
                tree = scan(self._directory / name)
                if checkpoint := known.get((name, tree.fingerprint)):
                    old.append(Raw(checkpoint, tree))
                    continue
                outcome = self._inspect(name, step, found.layout, tree)
                if doubt := found.layout.unconfirmed(tree, step, self._clock_slack):
                    outcome = Unfinished(name, step, doubt, isinstance(outcome, Raw) and isinstance(doubt, Overtaken))
            except SourceChanged:
                unfinished.append(Unfinished(name, step, "it is being written or removed", settled=not self._settle))
                continue
            except MilepostError as error:
                unfinished.append(Unfinished(name, step, str(error), error=error))
                continue
            settled = self._has_settled(tree, now)
            if isinstance(outcome, Unfinished):
                unfinished.append(replace(outcome, settled=settled))
            else:
                checkpoint = outcome.checkpoint.model_copy(update={"pointers": pointers})
                new.append(Raw(checkpoint, tree, settled, outcome.sealed))
        if lacking := self._cut_short(found, old, new, now):
            new = [raw for raw in new if raw.checkpoint.name not in lacking]
            unfinished = sorted([*unfinished, *lacking.values()], key=lambda entry: entry.step)
        placed = history.place(
            [raw.checkpoint for raw in new], archived, {r.checkpoint.id: r.tree.file_times for r in new}, rollbacks
        )
        raws = old + [replace(raw, checkpoint=checkpoint) for raw, checkpoint in zip(new, placed, strict=True)]
        layout = found.layout.name if found.layout else None
        needed = {name: why for name in found.steps if found.layout and (why := found.layout.relies_on(name))}
        return SourceState(raws, unfinished, found.pointers, found.others, found.overlooked, layout, needed=needed)

    def _cut_short(self, found: Discovery, old: list[Raw], new: list[Raw], now: float) -> dict[str, Unfinished]:
        if not (found.layout and new):
            return {}
        trees = sorted((raw.tree for raw in (*old, *new)), key=lambda tree: found.steps[tree.root.name])
        archived, settled = {raw.checkpoint.name for raw in old}, {raw.checkpoint.name: raw.settled for raw in new}
        reasons = cut_short(found.layout, trees, archived, lambda tree: self._has_settled(tree, now))
        return {
            name: Unfinished(name, found.steps[name], reason, was_finished=settled[name], settled=settled[name])
            for name, reason in reasons.items()
        }

    def _check_room(self, found: Discovery) -> None:
        """Not by asking the workspace where it is: on a read-only mount, no parent can be written."""
        if found.layout and any(map(found.layout.minds_strays, found.steps)):
            is_root = self._spec.claim_name and self._spec.path == "."
            if is_root or os.path.ismount(self._directory) or INSIDE in found.others:
                also = f", and move {INSIDE} away" if INSIDE in found.others else ""
                raise Invalid(f"{self._directory} ({found.layout.name}): {NEEDS_A_PARENT}{also}")

    def _has_settled(self, tree: Tree, now: float) -> bool:
        return not self._settle or now - tree.changed_at >= self._settle

    def _inspect(self, name: str, step: int, layout: Layout, tree: Tree) -> Raw | Unfinished:
        state = tree.witness, layout.name
        if name not in self._seen or self._seen[name][0] != state:
            facts = layout.inspect(tree, self._clock_slack)
            if facts.flaw:
                self._seen[name] = state, Unfinished(name, step, facts.flaw, facts.was_finished)
            else:
                checkpoint = describe(name, step, layout, tree, facts)
                self._seen[name] = state, Raw(checkpoint, tree, sealed=is_sealed(tree, facts))
        return self._seen[name][1]
