"""Accounts for every entry of a source: as part of a checkpoint, a pointer, a run file, ignored, or left out."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from milepost.errors import NotFound, os_errors
from milepost.format.checkpoint import Checkpoint
from milepost.layouts import roles
from milepost.layouts.base import Layout
from milepost.layouts.custom import Custom
from milepost.layouts.listing import Listing, SourceEntry
from milepost.layouts.names import StepNumber, date_in, may_have_epoch, number_in
from milepost.layouts.outline import ONE_SAVE_SECONDS
from milepost.layouts.overwritten import overwritten_save
from milepost.layouts.pointers import Pointers, SaveEntries, find_pointers, is_pointer_name, text_of, words_in
from milepost.layouts.registry import FRAMEWORKS, LAYOUTS, NUMBERED
from milepost.layouts.run_files import LeftOutEntry, RunFileEntry, find_run_files, left_out
from milepost.layouts.series import Series, SeriesSelector, find_series, is_in_place
from milepost.policy.source import Source
from milepost.stores.files import names_in

_ALIASES = {"torchtitan": "dcp"}
_ANOTHER_RUN = "the checkpoints of another run; name it in spec.source.path, or all runs in spec.source.runs"
_Position = tuple[int, int]
"""A save's place in its run: the epoch (0 unless steps restart with each epoch), and the number in its name."""


@dataclass(frozen=True)
class Discovery:
    """What one source directory holds."""

    layout: Layout | None = None
    saves: dict[str, SaveEntries] = field(default_factory=dict)
    """The checkpoints by name, whether finished or not."""
    pointers: Pointers = field(default_factory=Pointers)
    others: list[str] = field(default_factory=list)
    """The top-level names that belong to no checkpoint."""
    run_entries: list[RunFileEntry] = field(default_factory=list)
    left_out: list[LeftOutEntry] = field(default_factory=list)
    is_overwritten: bool = False
    """Whether every save has the same name. The step in `saves` is then only a placeholder: the last archive's."""
    subdirectory: str | None = None
    """Set if the checkpoints lie in an unexpected subdirectory, and are used only because the source has no others."""

    @property
    def steps(self) -> dict[str, int]:
        return {name: save.step for name, save in self.saves.items()}


def missing_source(directory: Path) -> NotFound:
    fix = "check spec.source.path, or if the run is over and it was removed on purpose, create it again empty"
    return NotFound(f"the source {directory} does not exist; {fix}")


def discover(directory: Path, spec: Source, history: Sequence[Checkpoint] = ()) -> Discovery:
    """Lists a source and classifies its entries. `history` has the archives that lead to the latest, oldest first."""
    last = history[-1] if history else None
    named = Custom(spec.custom) if spec.custom else LAYOUTS.get(_ALIASES.get(spec.layout, spec.layout))

    def is_a_save(entry: SourceEntry) -> bool:
        return any(layout.step(entry.location, not named) is not None for layout in ([named] if named else FRAMEWORKS))

    with os_errors(f"list the source {directory}"):
        try:
            names = sorted(os.listdir(directory))
        except FileNotFoundError:
            raise missing_source(directory) from None
        entries = Listing(directory, spec.ignore, is_a_save).entries()
        texts = (text_of(entry) or "" for entry in entries if is_pointer_name(entry.name))
        found = find_series(entries, named, last)
        choice = SeriesSelector(found, named, last, {word for text in texts for _, word in words_in(text)})
        chosen = choice.checkpoints()
        chosen = [] if chosen and _is_still_overwritten(last, entries, chosen[0]) else chosen
        layout = (chosen[0].layout or NUMBERED) if chosen else None
        saves = _saves(chosen, entries, history) if chosen else {}
        others = [one for one in found if one not in chosen and choice.counts_steps(one)]
        counting_steps = {path for one in others for path in one.entries}
        may_overwrite = not chosen and named in (None, NUMBERED) and (last is None or last.is_overwritten)
        if may_overwrite and (paths := overwritten_save([e for e in entries if e.path not in counting_steps], last)):
            name, step = paths[0].rpartition("/")[2], (last and last.step) or 0
            layout, saves = NUMBERED, {name: SaveEntries(step, tuple(paths))}
        taken = {path for save in saves.values() for path in (*save.paths, *save.leftovers)}
        rest, elsewhere = _without_other_runs([entry for entry in entries if entry.path not in taken], others)
        pointers = find_pointers(rest, saves, names)
        rest = [entry for entry in rest if not _is_written_on_resume(entry, layout, pointers)]
        run_entries, refused = find_run_files(rest, counting_steps, pointers)
    is_overwritten, is_guessed = bool(saves and not chosen), chosen and not is_in_place(chosen[0])
    subdirectory = chosen[0].example.parent if is_guessed else None
    other_names, reported = [name for name in names if name not in taken], elsewhere + refused
    return Discovery(layout, saves, pointers, other_names, run_entries, reported, is_overwritten, subdirectory)


def _is_written_on_resume(entry: SourceEntry, layout: Layout | None, pointers: Pointers) -> bool:
    """Whether this pointer or marker needs no archive. A tracker that names a model, such as `final`, does need one."""
    if entry.path in (*pointers.to_latest, *pointers.dangling, *pointers.blank):
        return True
    if layout and entry.path in layout.trackers:
        return (text_of(entry) or "").strip() not in names_in(entry.location.parent)
    return bool(layout and layout.is_a_marker(entry.name))


def _is_still_overwritten(last: Checkpoint | None, entries: Sequence[SourceEntry], numbered: Series) -> bool:
    """Whether the trainer still overwrites the archived name, so that the numbered files beside it are only backups."""
    overwritten = (entry for entry in entries if last and last.is_overwritten and entry.path == last.paths[0])
    times = [entry.usage.written_at for entry in overwritten]
    return bool(times and not numbered.layout) and times[0] >= numbered.example.usage.written_at - ONE_SAVE_SECONDS


def _saves(
    chosen: list[Series], entries: Sequence[SourceEntry], history: Sequence[Checkpoint]
) -> dict[str, SaveEntries]:
    """Groups the entries of the chosen series into one save for each step."""
    main, layout = chosen[0], chosen[0].layout or NUMBERED
    position_of, steps = _positions(chosen, history)
    groups: dict[tuple[_Position, str], list[SourceEntry]] = defaultdict(list)
    for path, entry in main.entries.items():
        groups[position_of[path], entry.name if layout.saves_a_step_twice else ""].append(entry)
    # If a step is saved twice, its companions join the numbered save and not the framework's `last`.
    at = {key[0]: key for key in sorted(groups, key=lambda key: not layout.why_must_stay(key[1]))}
    for one in chosen[1:]:
        for path, entry in one.entries.items():
            groups[at.setdefault(position_of[path], (position_of[path], ""))].append(entry)
    listed, saves = {entry.path for entry in entries}, {}
    temporary = [entry for entry in entries if roles.is_temporary(entry.name) and not layout.is_a_marker(entry.name)]
    for (position, _), group in sorted(groups.items()):
        paths = [entry.path for entry in group]
        paths += [extra for entry in group for extra in layout.companion_paths(entry.path) if extra in listed]
        leftovers = [entry for entry in temporary if _is_part_of(entry, position[1], group)]
        flaw = f"{leftovers[0].path} shows that the save has not finished" if leftovers else None
        if not (has_first := group[0].path in main.entries):
            flaw = f"it lacks {main.key.replace('#', '*')}"
        leftover_paths = tuple(entry.path for entry in leftovers)
        saves[group[0].name] = SaveEntries(steps[position], tuple(paths), flaw, leftover_paths, has_first)
    return saves


def _positions(
    chosen: list[Series], history: Sequence[Checkpoint]
) -> tuple[dict[str, _Position], dict[_Position, int]]:
    """Returns the position of each entry, and the step of each position.

    The step is normally the number in the name. If that is a date, or restarts with each epoch, the saves get rising
    steps that continue from those of the archives.
    """
    main = chosen[0]
    # Reading the names of a long history is slow, and only dates and epochs need them.
    names = [*(entry.name for entry in main.entries.values()), *(checkpoint.name for checkpoint in history)]
    if not (main.is_dated or any(map(may_have_epoch, names))):
        history = ()
    archived = [(_number(c.name, main.is_dated), c.step or 0) for c in history if main.has(c) and not c.is_overwritten]
    numbers = [*main.numbers.values(), *(number for number, _ in archived if number)]
    in_order = sorted({(number.epoch, number.value) for number in numbers})
    restarts = not main.layout and any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(in_order))
    restarts = restarts or any(number and number.epoch and number.value != step for number, step in archived)
    positions = {path: (n.epoch * restarts, n.value) for one in chosen for path, n in one.numbers.items()}
    if not (restarts or main.is_dated) or main.layout:
        return positions, {position: position[1] for position in positions.values()}
    known = {(number.epoch * restarts, number.value): step for number, step in archived if number}
    steps, step = {}, 0 if main.is_dated else -1
    for position in sorted({*positions.values(), *known}):
        steps[position] = step = known.get(position, max(step + 1, 0 if main.is_dated else position[1]))
    for later, earlier in pairwise(reversed(steps)):
        steps[earlier] = known.get(earlier, min(steps[earlier], steps[later] - 1))
    return positions, steps


def _number(name: str, is_dated: bool) -> StepNumber | None:
    return (StepNumber(date, True) if (date := date_in(name)) else None) if is_dated else number_in(name)


def _is_part_of(temporary: SourceEntry, number: int, save: Sequence[SourceEntry]) -> bool:
    """Whether a temporary entry is a file that this save has yet to rename, or a marker such as `step-5.incomplete`."""
    own = number_in(roles.without_temporary_suffix(temporary.name))
    if own is None or own.value != number:
        return False
    is_marker = temporary.kind == "file" and roles.says_unfinished(temporary.name)
    is_another_attempt = any(entry.name in temporary.name for entry in save) and not is_marker
    is_stale = temporary.usage.written_at < min(entry.usage.written_at for entry in save) - ONE_SAVE_SECONDS
    return not (is_another_attempt or is_stale)


def _without_other_runs(
    entries: list[SourceEntry], others: Collection[Series]
) -> tuple[list[SourceEntry], list[LeftOutEntry]]:
    """Splits off the directories that hold another run's checkpoints, which are reported as left out."""
    nested = (one for one in others if one.has_tensors and not (is_in_place(one) or roles.is_result(one.example.path)))
    tops = dict.fromkeys(one.example.path.partition("/")[0] for one in nested)
    inside = {top: [entry for entry in entries if entry.path.startswith(f"{top}/")] for top in tops}
    rest = [entry for entry in entries if entry.path.partition("/")[0] not in tops]
    return rest, [left_out(found, _ANOTHER_RUN, top, holds_models=True) for top, found in inside.items() if found]
