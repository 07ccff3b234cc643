"""Judges the saves that look whole by themselves against the saves before them, in the source and in the archives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from milepost.archive.manifest import Checkpoint, Outline
from milepost.layouts.base import Layout
from milepost.layouts.outline import Lack, Neighbour, after, is_repeated, lack, of_tensors
from milepost.lifecycle.inspection import Inspected


@dataclass(frozen=True)
class Compared:
    inspected: Inspected
    step: int
    has_settled: bool
    archive: Checkpoint | None = None
    """Set if it is archived as a resumable checkpoint, and so is only there for the others to be compared with."""


class Verdict(NamedTuple):
    outline: Outline
    cut_short: str | None = None
    lacks: str | None = None
    """Why it cannot be resumed from, although its weights are whole and worth an archive."""
    is_like_the_last: bool = False
    """Whether it has every file of the checkpoint before it."""


def compare(
    saves: Sequence[Compared], history: Sequence[Checkpoint], layout: Layout, is_overwritten: bool
) -> dict[str, Verdict]:
    """For each save that is not archived, by name. Both `saves` and `history` are in the order of their steps."""
    earlier: dict[int, Callable[[], Neighbour]] = {}
    # An archive of the rest of a checkpoint has the outline of all of it, and so comes last.
    for known in sorted(
        (c for c in history if c.outline and (c.resumable or c.rest_of)), key=lambda c: bool(c.rest_of)
    ):
        earlier[known.step or 0] = _archived(known)
    verdicts = {}
    for index, save in enumerate(saves):
        inspected, archive = save.inspected, save.archive
        if archive:
            if not archive.outline or save.step not in earlier:
                earlier[save.step] = _in_source(inspected)
            continue
        steps = [step for step in earlier if step < save.step or is_overwritten]
        before = earlier[max(steps)]() if steps else None
        if is_overwritten:
            repeats = [c.outline for c in history[-1:] if c.lacks and c.outline and not _is_of(c, inspected)]
        else:
            # That a file is missing from a later save means nothing while that save may still be under way.
            repeats = [other.inspected.outline for other in saves[index + 1 : index + 2] if other.has_settled]
        later = saves[index + 1 : index + 3]
        verdict = _shrunk(save, history) or _judge(save, before, repeats, later, layout, is_overwritten)
        verdicts[inspected.name] = verdict
        if not (verdict.cut_short or verdict.lacks):
            earlier[save.step] = _fixed(Neighbour(inspected.name, verdict.outline))
    return verdicts


def _judge(
    save: Compared,
    before: Neighbour | None,
    repeats: Sequence[Outline],
    later: Sequence[Compared],
    layout: Layout,
    is_overwritten: bool,
) -> Verdict:
    ours, trusts_marker = after(save.inspected.outline, before), layout.has_final_marker
    missing: Lack | None = None
    if before is None:
        # The one before it may have been pruned. Two are asked, since one may have had an export added to it.
        others = [
            Neighbour(other.inspected.name, of_tensors(other.inspected.outline))
            for other in later
            if other.step > save.step
        ]
        found = [lack(ours, other, trusts_marker) for other in others]
        missing = found[0] if found and all(found) else None
    elif not any(is_repeated(ours, other) for other in repeats):
        missing = lack(ours, before, trusts_marker)
    if missing and is_overwritten and not missing.is_empty:
        # Only its archive can show later that the next version is written in the same way.
        return Verdict(ours, lacks=f"it is partly the save before: {missing.reason}")
    if missing:
        return Verdict(ours, lacks=missing.reason) if missing.is_only_state else Verdict(ours, missing.reason)
    if before and before.outline.has_optimizer and not ours.has_optimizer:
        return Verdict(ours, lacks=f"it has no optimizer state, which {before.name} has")
    return Verdict(ours, is_like_the_last=before is not None and lack(ours, before) is None)


def _shrunk(save: Compared, history: Sequence[Checkpoint]) -> Verdict | None:
    """If it is what is left of an archived checkpoint, after a rotation or a person has removed some of its files."""
    tree, name = save.inspected.tree, save.inspected.name
    for archive in (c for c in history if c.resumable and (c.name, c.step) == (name, save.step)):
        if len(tree.files) < archive.file_count and max(tree.file_times, default=0) <= archive.changed_at:
            return Verdict(save.inspected.outline, lacks="it has lost files since it was archived")
    return None


def lagging_pointer(
    latest: Mapping[str, str], steps: Mapping[str, int], name: str, layout_checks: Callable[[str], bool]
) -> str | None:
    """The pointer that still names the checkpoint before this one, which is the newest. Trainers move it last."""
    before = max((step for step in steps.values() if step < steps[name]), default=None)
    lagging = (path for path, target in latest.items() if steps[target] == before and not layout_checks(path))
    return next(lagging, None) if steps[name] == max(steps.values()) else None


def _is_of(archive: Checkpoint, inspected: Inspected) -> bool:
    return inspected.tree.fingerprint in archive.fingerprints


def _archived(archive: Checkpoint) -> Callable[[], Neighbour]:
    return _fixed(Neighbour(archive.name, archive.outline or Outline()))


def _in_source(inspected: Inspected) -> Callable[[], Neighbour]:
    """Not read until it is needed, since a source may hold hundreds."""
    return lambda: Neighbour(inspected.name, inspected.outline)


def _fixed(neighbour: Neighbour) -> Callable[[], Neighbour]:
    return lambda: neighbour
