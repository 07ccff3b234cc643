"""Scans the run files in the source: describes each as a version, and finds the checkpoint that it was saved with."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from milepost.errors import MilepostError, SourceChanged
from milepost.format.checkpoint import Checkpoint, Fork, RunFile, checkpoint_id
from milepost.format.file_tree import Tree, scan_paths
from milepost.inventory.inspection import MAX_CLOCK_SLACK, InspectedSave, describe
from milepost.layouts import NUMBERED, Discovery, roles
from milepost.layouts.base import SaveInfo
from milepost.layouts.contents import saved_at, step_inside
from milepost.layouts.flaws import broken_file, overwritten_shards
from milepost.layouts.names import pattern_of
from milepost.layouts.outline import ONE_SAVE_SECONDS, ReferenceSave, missing_files, outline_of
from milepost.layouts.run_files import LeftOutEntry, RunFileEntry
from milepost.planner.inventory import Raw
from milepost.planner.run_files import SHARED, by_slot, file_of


class SaveTimes(NamedTuple):
    """When a checkpoint was written, so that run files can be matched to it by time."""

    name: str
    step: int
    began: float
    ended: float
    forks: list[Fork]
    sample: str | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        times = checkpoint.began_at or checkpoint.saved_at, checkpoint.ended_at or checkpoint.changed_at
        return cls(checkpoint.name, checkpoint.step or 0, *times, checkpoint.forks, checkpoint.sample)

    @classmethod
    def in_source(cls, inspected: InspectedSave, step: int, forks: list[Fork], is_whole: bool) -> Self:
        times = inspected.tree.file_times or {inspected.changed_at}
        is_one_file = is_whole and "" in inspected.tree.files
        return cls(inspected.name, step, min(times), max(times), forks, inspected.tree.sample if is_one_file else None)


@dataclass
class RunFiles:
    """The run files that one scan found."""

    raws: list[Raw] = field(default_factory=list)
    cut_short: dict[str, LeftOutEntry] = field(default_factory=dict)
    """The run files that are half-written or cannot be read, by slot."""
    deleted: list[str] = field(default_factory=list)
    """For each archived run file that has since left the source, the id of its last version."""

    def is_writing_part_of(self, step: int) -> bool:
        """Whether a shared file with this step's optimizer state is still being written."""
        unsettled = (raw.checkpoint.run_file for raw in self.raws if not raw.settled)
        return any(file and (file.role, file.goes_with) == ("part", step) and file.has_tensors for file in unsettled)


class RunFileScanner:
    """Describes run files, and caches the descriptions for as long as the files do not change."""

    def __init__(self, directory: Path, settle: float) -> None:
        self._directory, self._settle = directory, settle
        self._described: dict[str, Checkpoint] = {}

    def scan(
        self,
        found: Discovery,
        saved: Sequence[SaveTimes],
        versions: Collection[Checkpoint],
        checkpoints: Collection[Checkpoint],
        now: float,
    ) -> RunFiles:
        """Scans the run files. `versions` are the archived run files, and `checkpoints` the other archives."""
        result, slots, described = RunFiles(), by_slot(versions), {}
        stored = {(c.name, mark) for c in checkpoints if c.step is not None for mark in c.fingerprints}
        # Without a save, an archived run file or a file of tensors, this may be no run's directory at all.
        is_a_run = saved or versions or any(entry.has_tensors for entry in found.run_entries)
        for entry in sorted(found.run_entries if is_a_run else (), key=lambda entry: entry.step or 0):
            earlier = slots.get(entry.slot, [])
            try:
                tree = scan_paths(self._directory, entry.paths)
                if (entry.name, tree.fingerprint) in stored:
                    continue
                archives = (c for c in earlier if c.name == entry.name and tree.fingerprint in c.fingerprints)
                version = next(archives, None)
                if version is None:
                    key = f"{entry.slot}/{tree.inode_digest}"
                    described[key] = self._described.get(key) or _describe(entry, tree)
                    version = _in_context(described[key], entry, tree, earlier, saved)
            except SourceChanged:
                continue
            except MilepostError as error:
                result.cut_short[entry.paths[0]] = LeftOutEntry(entry.paths[0], 0, str(error), entry.has_tensors)
                continue
            if version.flaw:
                result.cut_short[entry.slot if entry.step is None else entry.paths[0]] = LeftOutEntry(
                    entry.paths[0], tree.size, version.flaw, False, tree.changed_at, may_be_in_progress=True
                )
            else:
                result.raws.append(Raw(version, tree, not self._settle or now - tree.changed_at >= self._settle))
        self._described = described
        present = {entry.slot for entry in found.run_entries}
        result.deleted = [earlier[-1].id for slot, earlier in slots.items() if slot not in present]
        return result


def on_their_timelines(run_files: Sequence[Raw], new: Sequence[Raw], archived: Collection[Checkpoint]) -> list[Raw]:
    """Moves each new run file to the timeline of the new save that it goes with, if it was written since that began.

    A scan describes run files before it places saves, so it does not yet know that one of them starts a timeline.
    """
    known, forks_at = {version.id for version in archived}, {raw.checkpoint.step: raw.checkpoint.forks for raw in new}

    def moved(raw: Raw) -> Raw:
        version, forks = raw.checkpoint, forks_at.get(file_of(raw.checkpoint).goes_with, [])
        is_later = version.id not in known and len(forks) > len(version.forks) and version.saved_at >= forks[-1].at
        return replace(raw, checkpoint=version.replace(forks=forks)) if is_later else raw

    return [*map(moved, run_files)]


def missing_part(step: int, saved: Sequence[SaveTimes], versions: Collection[Checkpoint]) -> str | None:
    """Why a save cannot be resumed from, if its optimizer state is in a shared file that is still the last save's."""
    before = max((one.step for one in saved if one.step < step), default=None)
    parts = [(c, file) for c in versions if (file := c.run_file) and file.role == "part" and file.has_tensors]
    written = {file.slot for _, file in parts if file.goes_with is not None and file.goes_with >= step}
    for version, file in parts:
        if before is not None and file.slot not in written and file.goes_with == before:
            return f"{version.name} has not been saved with it"
    return None


def _describe(entry: RunFileEntry, tree: Tree) -> Checkpoint:
    """Describes a run file from its own bytes. This is the costly part, which the scanner caches."""
    flaw = (broken_file(tree) or overwritten_shards(tree, MAX_CLOCK_SLACK)) if entry.has_tensors else None
    step = step_inside(tree) if entry.step is None and entry.has_tensors and not flaw else entry.step
    file = RunFile(slot=entry.slot, role=entry.role, step=step, has_tensors=entry.has_tensors)
    return describe(entry.name, None, NUMBERED, tree, SaveInfo(saved_at(tree), flaw)).replace(
        id=checkpoint_id(f"run file {entry.slot} {entry.name}", tree.fingerprint),
        outline=outline_of(tree, entry.paths[0]),
        run_file=file,
    )


def _in_context(
    version: Checkpoint, entry: RunFileEntry, tree: Tree, earlier: Sequence[Checkpoint], saved: Sequence[SaveTimes]
) -> Checkpoint:
    """Completes a run file's description with its role and its step, which depend on other saves and versions."""
    assert version.run_file and version.outline
    last, role, flaw = earlier[-1] if earlier else None, entry.role, version.flaw
    if last and last.run_file and last.outline:
        role = last.run_file.role if last.run_file.role in ("pointer", "last", "part") else role
        is_state = entry.role in SHARED and "" in tree.files
        missing = missing_files(version.outline, ReferenceSave("its last version", last.outline), not is_state)
        flaw = flaw or (missing.reason if missing and (is_state or missing.is_empty) else None)
        flaw = flaw or (_half_saved_again(tree, last) if role in SHARED else None)
    nearest = _nearest(version, entry, tree, earlier, saved)
    if original := next((one for one in saved if role == "last" and one.sample == version.sample), None):
        role, nearest = "copy", original
    goes_with = nearest.step if nearest else None
    is_with_save = _distance(tree, nearest) <= ONE_SAVE_SECONDS
    if is_with_save and last and _is_saved_each_time(entry, last, goes_with):
        role = {"model": "last", "file": "part"}.get(role, role)
    alike = (one for one in saved if one.step == entry.step or pattern_of(one.name) == pattern_of(entry.name))
    if entry.step is not None and any(alike):
        goes_with = entry.step  # It is numbered like the checkpoints, so it is an export of that step.
    # A file that was put back by hand keeps its old time, but is still the newest version.
    at = max(version.saved_at, last.saved_at + 0.001) if last and entry.step is None else version.saved_at
    file = version.run_file.replace(
        role=role, goes_with=goes_with, is_with_save=is_with_save, targets=list(entry.targets)
    )
    forks = nearest.forks if nearest else []
    return version.replace(run_file=file, flaw=flaw, saved_at=at, forks=forks)


def _half_saved_again(tree: Tree, last: Checkpoint) -> str | None:
    """The flaw of a run file whose weights were saved again but not its optimizer state, or the reverse."""
    models = [path for path in tree.files if roles.is_model_file(path)]
    optimizer = [path for path in models if roles.is_optimizer_state(path)]
    weights = [path for path in models if not roles.is_state(path)]
    stale = [
        paths[0]
        for paths in (optimizer, weights)
        if paths and all(tree.files[path].mtime_ns / 1e9 <= last.changed_at for path in paths)
    ]
    is_torn = optimizer and weights and len(stale) == 1 and tree.sample != last.sample
    return f"some of its files have been saved again, but not {stale[0]}" if is_torn else None


def _is_saved_each_time(entry: RunFileEntry, last: Checkpoint, goes_with: int | None) -> bool:
    """Whether a run file is rewritten with every save, and is not named as a result such as `best`."""
    if roles.BEST_OR_FINAL.search(entry.name) or roles.is_result(entry.slot) or entry.targets or entry.step is not None:
        return False
    return file_of(last).is_with_save and file_of(last).goes_with != goes_with


def _distance(tree: Tree, save: SaveTimes | None) -> float:
    """The seconds between the writing of a run file and of a save."""
    at = max(tree.file_times, default=tree.changed_at)
    return round(max(save.began - at, at - save.ended, 0), 3) if save else float("inf")


def _nearest(
    version: Checkpoint, entry: RunFileEntry, tree: Tree, earlier: Sequence[Checkpoint], saved: Sequence[SaveTimes]
) -> SaveTimes | None:
    """The save that a run file belongs with: the one that it names, or else the nearest in time."""
    if named := [one for one in saved if one.name in entry.targets]:
        return max(named, key=lambda one: one.step)
    taken = {c.run_file.goes_with for c in earlier if c.run_file}
    own_step = version.run_file.step if version.run_file else None

    def distance(one: SaveTimes) -> tuple[float, bool, bool, int]:
        return _distance(tree, one), one.step != own_step, one.step in taken, one.step

    return min(saved, key=distance, default=None)
