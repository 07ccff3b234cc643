"""Finds incomplete saves by comparing each with the saves before it, in the source and in the archives.

For example, `step-200/` has `model.pt` but no `optimizer.pt`, and `step-100/` had both. If the next save lacks the same
file, the trainer has changed how it saves, and both count as complete.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from milepost.format.checkpoint import Checkpoint, Outline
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
    """A save that looks complete by its own files, as an input to `compare`."""

    inspected: InspectedSave
    step: int
    has_settled: bool
    archive: Checkpoint | None = None
    """Its resumable archive, if it has one. Such a save is not judged, and only serves for comparison."""


class Completeness(NamedTuple):
    """The result of comparing one save with the others."""

    outline: Outline
    cut_short: str | None = None
    """Why the save is incomplete, and must not be archived."""
    lacks: str | None = None
    """Why training cannot resume from it, although its weights are complete and worth archiving."""
    is_like_the_last: bool = False
    """Whether it has every file of the checkpoint before it."""
    is_first: bool = False


def compare(
    saves: Sequence[ComparedSave], history: Sequence[Checkpoint], layout: Layout, is_overwritten: bool
) -> dict[str, Completeness]:
    """Judges each save that has no archive, and returns the results by name. Both inputs are ordered by step."""
    # An InspectedSave reads its outline only when asked, which matters since a source may hold hundreds of saves.
    earlier: dict[int, ReferenceSave | InspectedSave] = {}
    # An archive of a checkpoint's remaining entries has the outline of the whole, so it must win here.
    for known in sorted(history, key=lambda c: bool(c.rest_of)):
        if known.outline and (known.resumable or known.rest_of):
            earlier[known.step or 0] = ReferenceSave(known.name, known.outline)
    results, unjudged = {}, {save.step for save in saves if save.archive and not save.archive.outline}
    for index, save in enumerate(saves):
        inspected, archive = save.inspected, save.archive
        if archive:
            if not archive.outline or save.step not in earlier:
                earlier[save.step] = inspected
            continue
        steps = [step for step in earlier if step < save.step or is_overwritten]
        last = earlier[max(steps)] if steps else None
        before = ReferenceSave("the version before" if is_overwritten else last.name, last.outline) if last else None
        if before and not (inspected.outline.has_optimizer or before.outline.has_optimizer):
            # Archives of the first release have no outline, and may be of weights alone. Look back past them for the
            # last save with optimizer state.
            behind = takewhile(lambda step: step in unjudged, sorted(steps, reverse=True)[:_MOST_LOOKED_BACK])
            older = (ReferenceSave(earlier[step].name, earlier[step].outline) for step in behind)
            before = next((one for one in older if one.outline.has_optimizer), before)
        if is_overwritten:
            last_version = (c for c in history[-1:] if inspected.tree.fingerprint not in c.fingerprints)
            repeats = [c.outline for c in last_version if c.lacks and c.outline]
        else:
            # The next save shows that files are left out on purpose only once it has settled.
            repeats = [other.inspected.outline for other in saves[index + 1 : index + 2] if other.has_settled]
        later = saves[index + 1 : index + 3]
        completeness = _against_its_archive(save, history, is_overwritten) or _judge(
            save, before, repeats, later, layout, is_overwritten
        )
        results[inspected.name] = completeness
        if not (completeness.cut_short or completeness.lacks):
            earlier[save.step] = ReferenceSave(inspected.name, completeness.outline)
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
        # No earlier save is left, so compare with the next two. Both must have what this one lacks, since a single save
        # may have had an export added.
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
        # Archive it as not resumable. The next version overwrites it, and only the archive can then show that the
        # trainer always saves this way.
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
    """Detects a save that has lost files since it was archived, or was only partly saved again."""
    tree, outline = save.inspected.tree, save.inspected.outline
    archives = (c for c in reversed(history) if c.resumable and (c.name, c.step) == (save.inspected.name, save.step))
    if (archive := next(archives, None)) is None:
        return None
    if len(tree.files) < archive.file_count and max(tree.file_times, default=0) <= archive.changed_at:
        return Completeness(outline, lacks="it has lost files since it was archived")
    if archive.outline:
        missing = missing_files(outline, ReferenceSave("its archive", archive.outline), trusts_marker=True)
        if missing and missing.is_empty:
            return Completeness(outline, missing.reason)
        if archive.outline.has_optimizer and not (outline.has_optimizer or is_overwritten):
            return Completeness(outline, lacks="it has lost its optimizer state since it was archived")
    tensors = [path for path in archive.entries if path in tree.files and tree.parsed[path].extents]
    stale = [path for path in tensors if tree.files[path].mtime_ns / 1e9 <= archive.changed_at]
    if 0 < len(stale) < len(tensors) and tree.sample != archive.sample and not is_overwritten:
        return Completeness(outline, f"some of its files have been saved again, but not {stale[0]}")
    return None


def lagging_pointer(
    latest: Mapping[str, str], steps: Mapping[str, int], name: str, layout_checks: Callable[[str], bool]
) -> str | None:
    """A pointer that still names the save before `name`. Trainers move it last, so `name` may be unfinished."""
    before = max((step for step in steps.values() if step < steps[name]), default=None)
    lagging = (path for path, target in latest.items() if steps[target] == before and not layout_checks(path))
    return next(lagging, None) if steps[name] == max(steps.values()) and name not in latest.values() else None
