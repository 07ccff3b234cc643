"""Judges the saves that look whole by themselves against the saves before them, in the source and in the archives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from milepost.format.manifest import Checkpoint, Outline
from milepost.inventory.inspection import InspectedSave
from milepost.layouts.base import Layout
from milepost.layouts.outline import (
    MissingFiles,
    ReferenceSave,
    have_same_files,
    missing_files,
    only_tensor_files,
    with_new_files_occasional,
)

_MOST_LOOKED_BACK = 10


@dataclass(frozen=True)
class ComparedSave:
    inspected: InspectedSave
    step: int
    has_settled: bool
    archive: Checkpoint | None = None
    """Set if it is archived as a resumable checkpoint, and so is only there for the others to be compared with."""


class Completeness(NamedTuple):
    outline: Outline
    cut_short: str | None = None
    lacks: str | None = None
    """Why it cannot be resumed from, although its weights are whole and worth an archive."""
    is_like_the_last: bool = False
    """Whether it has every file of the checkpoint before it."""
    is_first: bool = False


def compare(
    saves: Sequence[ComparedSave], history: Sequence[Checkpoint], layout: Layout, is_overwritten: bool
) -> dict[str, Completeness]:
    """For each save that is not archived, by name. Both `saves` and `history` are in the order of their steps."""
    earlier: dict[int, Callable[[], ReferenceSave]] = {}
    # An archive of the rest of a checkpoint has the outline of all of it, and so comes last.
    for known in sorted(
        (c for c in history if c.outline and (c.resumable or c.rest_of)), key=lambda c: bool(c.rest_of)
    ):
        earlier[known.step or 0] = _archived(known)
    results, unjudged = {}, {save.step for save in saves if save.archive and not save.archive.outline}
    for index, save in enumerate(saves):
        inspected, archive = save.inspected, save.archive
        if archive:
            if not archive.outline or save.step not in earlier:
                earlier[save.step] = _in_source(inspected)
            continue
        steps = [step for step in earlier if step < save.step or is_overwritten]
        before = earlier[max(steps)]() if steps else None
        if before and is_overwritten:
            before = before._replace(name="the version before")
        if before and not (inspected.outline.has_optimizer or before.outline.has_optimizer):
            # The first release called every save resumable, so the last full one may lie behind some of its archives.
            behind = takewhile(lambda step: step in unjudged, sorted(steps, reverse=True)[:_MOST_LOOKED_BACK])
            before = next((one for step in behind if (one := earlier[step]()).outline.has_optimizer), before)
        if is_overwritten:
            repeats = [c.outline for c in history[-1:] if c.lacks and c.outline and not _is_of(c, inspected)]
        else:
            # That a file is missing from a later save means nothing while that save may still be under way.
            repeats = [other.inspected.outline for other in saves[index + 1 : index + 2] if other.has_settled]
        later = saves[index + 1 : index + 3]
        completeness = _against_its_archive(save, history, is_overwritten) or _judge(
            save, before, repeats, later, layout, is_overwritten
        )
        results[inspected.name] = completeness
        if not (completeness.cut_short or completeness.lacks):
            earlier[save.step] = _fixed(ReferenceSave(inspected.name, completeness.outline))
    return results


def _judge(
    save: ComparedSave,
    before: ReferenceSave | None,
    repeats: Sequence[Outline],
    later: Sequence[ComparedSave],
    layout: Layout,
    is_overwritten: bool,
) -> Completeness:
    ours, trusts_marker = with_new_files_occasional(save.inspected.outline, before), layout.has_final_marker
    missing: MissingFiles | None = None
    if before is None:
        # The one before it may have been pruned. Two are asked, since one may have had an export added to it.
        others = [
            ReferenceSave(other.inspected.name, only_tensor_files(other.inspected.outline))
            for other in later
            if other.step > save.step
        ]
        found = [missing_files(ours, other, trusts_marker) for other in others]
        missing = found[0] if found and all(found) else None
    elif not any(have_same_files(ours, other) for other in repeats):
        missing = missing_files(ours, before, trusts_marker)
    if missing and is_overwritten and not missing.is_empty:
        # Only its archive can show later that the next version is written in the same way.
        return Completeness(ours, lacks=f"only some of its files have been saved again; of those, {missing.reason}")
    if missing:
        return Completeness(ours, lacks=missing.reason) if missing.is_only_state else Completeness(ours, missing.reason)
    if before and before.outline.has_optimizer and not ours.has_optimizer:
        return Completeness(ours, lacks=f"it has no optimizer state, which {before.name} has")
    return Completeness(
        ours, is_like_the_last=before is not None and missing_files(ours, before) is None, is_first=before is None
    )


def _against_its_archive(
    save: ComparedSave, history: Sequence[Checkpoint], is_overwritten: bool
) -> Completeness | None:
    """For a step that is archived: whether it has lost files since, or has had only some of its entries saved again."""
    tree, outline = save.inspected.tree, save.inspected.outline
    for archive in (
        c for c in reversed(history) if c.resumable and (c.name, c.step) == (save.inspected.name, save.step)
    ):
        if len(tree.files) < archive.file_count and max(tree.file_times, default=0) <= archive.changed_at:
            return Completeness(outline, lacks="it has lost files since it was archived")
        missing = archive.outline and missing_files(
            outline, ReferenceSave("its archive", archive.outline), trusts_marker=True
        )
        if missing and missing.is_empty:
            return Completeness(outline, missing.reason)
        if archive.outline and archive.outline.has_optimizer and not (outline.has_optimizer or is_overwritten):
            return Completeness(outline, lacks="it has lost its optimizer state since it was archived")
        tensors = [path for path in archive.entries if path in tree.files and tree.parsed[path].extents]
        stale = [path for path in tensors if tree.files[path].mtime_ns / 1e9 <= archive.changed_at]
        if 0 < len(stale) < len(tensors) and tree.sample != archive.sample and not is_overwritten:
            return Completeness(outline, f"some of its files have been saved again, but not {stale[0]}")
        break
    return None


def lagging_pointer(
    latest: Mapping[str, str], steps: Mapping[str, int], name: str, layout_checks: Callable[[str], bool]
) -> str | None:
    """The pointer that still names the checkpoint before this one, which is the newest. Trainers move it last."""
    before = max((step for step in steps.values() if step < steps[name]), default=None)
    lagging = (path for path, target in latest.items() if steps[target] == before and not layout_checks(path))
    return next(lagging, None) if steps[name] == max(steps.values()) and name not in latest.values() else None


def _is_of(archive: Checkpoint, inspected: InspectedSave) -> bool:
    return inspected.tree.fingerprint in archive.fingerprints


def _archived(archive: Checkpoint) -> Callable[[], ReferenceSave]:
    return _fixed(ReferenceSave(archive.name, archive.outline or Outline()))


def _in_source(inspected: InspectedSave) -> Callable[[], ReferenceSave]:
    """Not read until it is needed, since a source may hold hundreds."""
    return lambda: ReferenceSave(inspected.name, inspected.outline)


def _fixed(neighbour: ReferenceSave) -> Callable[[], ReferenceSave]:
    return lambda: neighbour
