"""Groups a source's numbered entries into series, and picks those that make up the run's checkpoints.

The main series gives the checkpoints their names. Its companions are the series that are written with it at each step.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from milepost.format.checkpoint import Checkpoint
from milepost.layouts import roles
from milepost.layouts.base import Layout
from milepost.layouts.contents import holds_optimizer
from milepost.layouts.listing import SourceEntry
from milepost.layouts.names import StepNumber, date_in, has_rank, number_in, pattern_of, series
from milepost.layouts.numbered import PLAIN_FILE
from milepost.layouts.outline import ONE_SAVE_SECONDS
from milepost.layouts.registry import DCP, FRAMEWORKS, NUMBERED
from milepost.stores.files import names_in
from milepost.units import is_printable

_NETWORK = re.compile(r"(?<![a-z])(model|net|network|weights|params|policy|agent|actor|generator)(?![a-z])", re.I)
_SMALLEST_WITHOUT_SUFFIX = 1024


@dataclass(eq=False)
class Series:
    """The entries whose names differ only in their numbers, such as `optim_#_rank#.pt`."""

    key: str
    layout: Layout | None
    """The layout that recognises the entries, if any does."""
    entries: dict[str, SourceEntry] = field(default_factory=dict)
    numbers: dict[str, StepNumber] = field(default_factory=dict)
    """The number in each entry's name, by path. For names with a date and no step, it is the date's digits."""
    is_dated: bool = False

    @cached_property
    def by_number(self) -> dict[int, list[SourceEntry]]:
        found = defaultdict(list)
        for path, number in sorted(self.numbers.items(), key=lambda item: (item[1].value, item[0])):
            found[number.value].append(self.entries[path])
        return dict(found)

    @cached_property
    def newest(self) -> list[SourceEntry]:
        """One entry for each of the last three numbers."""
        return [entries[0] for entries in self.by_number.values()][-3:]

    @cached_property
    def example(self) -> SourceEntry:
        return self.newest[-1]

    @cached_property
    def has_tensors(self) -> bool:
        return any(roles.may_hold_tensors(entry.name) or entry.usage.has_model for entry in self.newest)

    @cached_property
    def has_optimizer(self) -> bool:
        return self.layout in FRAMEWORKS or any(map(holds_optimizer, self.newest))

    @cached_property
    def _pattern(self) -> str:
        return series(self.example.path)

    def has(self, checkpoint: Checkpoint | None) -> bool:
        """Whether an archived checkpoint has an entry of this series."""
        return checkpoint is not None and self._pattern in map(series, checkpoint.paths)


def find_series(entries: Sequence[SourceEntry], named: Layout | None, last: Checkpoint | None) -> list[Series]:
    """Groups entries into series. The layout of `last`, the newest archive, identifies a save that has only begun."""
    found: dict[tuple[Layout | None, str], Series] = {}

    def add(layout: Layout | None, key: str, entry: SourceEntry, number: StepNumber, is_dated: bool = False) -> None:
        one = found.setdefault((layout, key), Series(key, layout, is_dated=is_dated))
        one.entries[entry.path], one.numbers[entry.path] = entry, number

    left = [entry for entry in entries if entry.kind in ("file", "directory") and is_printable(entry.path)]
    for layout in () if named is NUMBERED else dict.fromkeys(filter(None, (named, *FRAMEWORKS, DCP))):
        for key, entry, step in _recognised(layout, left, last, guessing=layout is not named):
            add(layout, key, entry, StepNumber(step, True))
        taken = {path for one in found.values() for path in one.entries}
        left = [entry for entry in left if entry.path not in taken]
    # A script may have Accelerate save straight into a directory, and it numbers its files by object.
    saved_into = {entry.parent for entry in left if entry.name == "random_states_0.pkl"}
    for entry in (entry for entry in left if not (roles.is_temporary(entry.name) or roles.is_kept_copy(entry.name))):
        number, date = number_in(entry.name), date_in(entry.name)
        if date and not (number and number.has_step_word):
            add(None, series(entry.path), entry, StepNumber(date, bool(roles.CHECKPOINT.search(entry.name))), True)
        elif number and (number.has_step_word or entry.parent not in saved_into):
            add(None, series(entry.path), entry, number)
    return list(found.values())


def _recognised(
    layout: Layout, entries: list[SourceEntry], last: Checkpoint | None, guessing: bool
) -> list[tuple[str, SourceEntry, int]]:
    """Returns the key, entry and step of each save of a layout. One sure match decides for its whole series."""

    def key_of(path: str) -> str:
        parent, slash, name = path.rpartition("/")
        return series(parent + slash) + (layout.series_pattern or series(name))

    # A save that has only begun has none of its framework's typical files yet.
    sure = {key_of(entry.path) for entry in entries if layout.step(entry.location, guessing) is not None}
    if last and last.layout == layout.name:
        sure.add(key_of(last.paths[0]))
    steps = ((entry, layout.step(entry.location, False)) for entry in entries if sure and key_of(entry.path) in sure)
    return [(key_of(entry.path), entry, step) for entry, step in steps if step is not None]


class SeriesSelector:
    """Decides which series are the run's checkpoints. `pointed_at` has the words in the source's pointers."""

    def __init__(
        self, found: list[Series], named: Layout | None, last: Checkpoint | None, pointed_at: Collection[str]
    ) -> None:
        self._found, self._named, self._last, self._pointed_at = found, named, last, pointed_at

    def checkpoints(self) -> list[Series]:
        """Returns the main series and then its companions. Empty if the source has no numbered checkpoints."""
        usable = [one for one in self._found if one.layout or not self._is_other_output(one.example)]
        candidates = [one for one in usable if self._may_be_main(one)]
        if not any(is_in_place(one) or one.has(self._last) for one in candidates):
            # The policy's path is above the checkpoints. That is accepted as long as only one run lies below it.
            candidates = [one for one in candidates if not _is_an_input(one)]
            if len({one.example.parent for one in candidates}) > 1:
                return []
        else:
            candidates = [one for one in candidates if is_in_place(one) or one.has(self._last)]
        if len(usable) == 1:  # The usual case, which needs no look inside the checkpoints.
            return candidates
        groups: list[list[Series]] = []
        for main in sorted(sorted(candidates, key=lambda one: one.key), key=self._preference_as_main, reverse=True):
            if main in usable:
                groups.append([main, *(one for one in usable if one is not main and self._is_companion(one, main))])
                usable = [one for one in usable if one not in groups[-1]]
        return self._active_group(groups) if len(groups) > 1 else next(iter(groups), [])

    def counts_steps(self, one: Series) -> bool:
        """Whether there is evidence that a series' numbers count training progress, and not runs, sizes or shards."""
        example, number = one.example, one.numbers[one.example.path]
        if one.layout:
            return True
        if len(one.by_number) == 1 and roles.is_an_input(example.name) and not one.has(self._last):
            return False
        if example.kind == "directory":
            if (roles.is_result(example.path) or one.is_dated) and not one.has_tensors:
                return False
        elif not (one.has_tensors or one.has(self._last) or any(map(_is_binary_without_suffix, one.newest))):
            return False
        if number.has_step_word or one.has(self._last) or (self._named is NUMBERED and not one.is_dated):
            return True
        if any(entry.name in self._pointed_at for entry in one.newest):
            return True
        if example.kind == "directory" and one.is_dated:
            return False
        values, is_bare = list(one.by_number), example.name.isdecimal()
        are_tens = values[-1] > 0 and all(value % 10 == 0 for value in values)
        is_round = number.is_padded or are_tens
        if example.kind == "directory":
            return one.has_tensors and (is_round if is_bare else is_round and one.has_optimizer)
        if _NETWORK.search(example.name) or PLAIN_FILE.fullmatch(roles.stem_of(example.name)):
            return True
        if not any(entry.usage.has_model for entry in one.newest):
            return False
        if number.is_padded and (are_tens or roles.MODEL.search(example.name)):
            return True
        intervals = {later - earlier for earlier, later in pairwise(values)}
        is_regular = len(values) > 2 and len(intervals) == 1 and min(intervals) > 1
        other_models = (other for other in self._found if other is not one and other.example.usage.has_model)
        has_partner = any(self._is_companion(other, one) for other in other_models)
        return is_regular or has_partner or ((is_round or len(values) > 2) and one.has_optimizer)

    def _is_other_output(self, entry: SourceEntry) -> bool:
        layouts = (one.layout for one in self._found if one.layout and one.example.parent == entry.parent)
        return any(layout.is_other_output(entry.location) for layout in layouts)

    def _may_be_main(self, one: Series) -> bool:
        return self.counts_steps(one) if self._named in (None, NUMBERED) else one.layout is self._named

    def _preference_as_main(self, one: Series) -> tuple[bool, ...]:
        example, last = one.example, self._last
        return (
            one.layout is not None,
            last is not None and series(last.paths[0]) == series(example.path),
            one.has_tensors,
            not roles.is_result(example.path),
            not _is_only_state(example),
            example.kind == "directory",
            bool(roles.CHECKPOINT.search(example.path)),
            bool(_NETWORK.search(example.path)),
            not example.parent,
        )

    def _is_companion(self, one: Series, main: Series) -> bool:
        if _have_diverged(one, main):
            return False
        if one.has(self._last) and main.has(self._last):
            return True
        if one.is_dated != main.is_dated or _is_of_another_run(one, main) or not _is_a_part(one, main):
            return False
        common = [number for number in main.by_number if number in one.by_number][-3:]
        if common and roles.is_optimizer_state(one.example.path):  # Optimizer state may be written much later.
            return True
        if _was_made_afterwards(one, main):
            return False
        gaps = (one.by_number[n][0].usage.written_at - main.by_number[n][0].usage.written_at for n in common)
        return any(abs(gap) <= ONE_SAVE_SECONDS for gap in gaps)

    def _active_group(self, groups: list[list[Series]]) -> list[Series]:
        """Prefers a group that is not two saves behind, then one with optimizer state, then the archived one."""

        def has_optimizer(group: list[Series]) -> bool:
            return any(one.has_optimizer for one in group)

        def times(group: list[Series]) -> list[float]:
            return sorted(entry.usage.written_at for entry in group[0].newest)

        def has_fallen_behind(group: list[Series]) -> bool:
            rivals = (other for other in groups if has_optimizer(other) >= has_optimizer(group))
            return any(len(times(other)) > 1 and times(other)[-2] > times(group)[-1] for other in rivals)

        def rank(group: list[Series]) -> tuple[float, ...]:
            is_archived, is_result = group[0].has(self._last), roles.is_result(group[0].example.path)
            return not has_fallen_behind(group), has_optimizer(group), is_archived, not is_result, times(group)[-1]

        return max(groups, key=rank)


def is_in_place(one: Series) -> bool:
    """Whether a series lies in the source itself, or in directories that are named for checkpoints or for ranks."""
    return all(roles.is_for_checkpoints(name) or has_rank(name) for name in one.example.path.split("/")[:-1])


def _is_an_input(one: Series) -> bool:
    return any(roles.INPUT.search(name) or roles.is_kept_copy(name) for name in one.example.path.split("/")[:-1])


def _have_diverged(one: Series, main: Series) -> bool:
    """Whether both series are full training states, and one has gone on for two saves without the other."""
    behind, ahead = sorted((list(one.by_number), list(main.by_number)), key=max)
    if sum(number > behind[-1] for number in ahead) < 2:
        return False
    return all(each.has_optimizer and not roles.is_state(each.example.path) for each in (one, main))


def _was_made_afterwards(one: Series, main: Series) -> bool:
    """Whether each entry of `one` was written after a later save of `main`, as exports of old checkpoints are."""

    def is_late(number: int) -> bool:
        later = (entries[0].usage.written_at for other, entries in main.by_number.items() if other > number)
        return any(at < one.by_number[number][0].usage.written_at for at in later)

    return one.has_tensors and not roles.is_state(one.example.path) and all(map(is_late, one.by_number))


def _is_of_another_run(one: Series, main: Series) -> bool:
    """Whether `one` is another run's: `seed2-step-5` beside `seed1-step-5`, or `old/step-5` beside `step-5`."""
    ours, theirs = one.example, main.example
    if pattern_of(ours.path) == pattern_of(theirs.path):
        return series(ours.path) != series(theirs.path)
    if ours.parent == theirs.parent:
        return one.layout in FRAMEWORKS and one.layout is not main.layout
    if pattern_of(ours.name) != pattern_of(theirs.name) or is_in_place(one) or roles.is_state(ours.parent):
        return False
    inside, other = ({pattern_of(name) for name in names_in(entry.location)} for entry in (ours, theirs))
    return len(inside & other) * 2 >= len(inside | other) and not all(map(has_rank, inside or [""]))


def _is_a_part(one: Series, main: Series) -> bool:
    """Whether the name or contents of `one` show it to be training state, and not a result, export, copy or data set.

    Milepost waits for a part and deletes it with its checkpoint, so a number and a time in common are not enough.
    """
    ours, theirs = one.example, main.example
    if roles.is_result(ours.path) > roles.is_result(theirs.path):
        return False
    is_named_alike = pattern_of(roles.stem_of(ours.name)) == pattern_of(roles.stem_of(theirs.name))
    if is_named_alike or roles.is_state(ours.path) or roles.ALSO_TRAINED.search(ours.path) or has_rank(ours.path):
        return True
    if not one.has_tensors:
        return roles.describes_a_save(ours.name)
    if one.has_optimizer:
        return ours.usage.size != theirs.usage.size or not ours.name.startswith(roles.stem_of(theirs.name))
    # Beside a whole training state, other weights are an export.
    is_an_export = main.has_optimizer and not _is_only_state(theirs)
    return any(entry.usage.has_model for entry in one.newest) and not is_an_export


def _is_only_state(entry: SourceEntry) -> bool:
    return entry.kind == "file" and roles.is_state(entry.name)


def _is_binary_without_suffix(entry: SourceEntry) -> bool:
    """Whether an entry has no suffix and is large enough to be a save, such as Flax's `checkpoint_100`."""
    return roles.stem_of(entry.name) == entry.name and entry.usage.size >= _SMALLEST_WITHOUT_SUFFIX
