"""The layout of NVIDIA's NeMo."""

import os
import re
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts import lightning
from milepost.layouts.base import Layout, ResumeChanges, ResumeContext, SaveInfo
from milepost.layouts.contents import saved_at, whole_number
from milepost.layouts.flaws import broken_file, overwritten_shards
from milepost.layouts.lightning import EMA, SUFFIX
from milepost.layouts.names import find_step
from milepost.stores.files import names_in
from milepost.tensorfiles.dcp import METADATA

_LAST, _UNFINISHED = "-last", "-unfinished"
_DEFAULT_NAME = re.compile(r".+--\w+=.*")
_STEP = re.compile(r"step=(\d{1,15})(?!\d)")
_RANK_DIRECTORY = re.compile(r"(mp_rank|tp_rank|fsdp_shard)_\d+.*")


class NeMo(Layout):
    """Lightning's files or directories of shards, with a marker `<name>-unfinished` while one is saved or deleted."""

    name = "nemo"
    series_pattern = "*=*"
    saves_a_step_twice = True

    def step(self, path: Path, guessing: bool) -> int | None:
        stem = path.name.removesuffix(SUFFIX)
        match = find_step(stem.rpartition("--")[2], guessing=True)  # The experiment may have any name.
        if not match or "=" not in stem or path.is_dir() != (stem == path.name) or stem.endswith(("-end", EMA)):
            return None
        is_sure = _DEFAULT_NAME.fullmatch(stem) or stem.endswith(_LAST) or _marker(path).exists()
        if guessing and (not is_sure or os.path.lexists(path.with_name(f"last{SUFFIX}"))):
            return None
        if path.is_dir() and (named := _STEP.search(stem)):
            return int(named[1])
        saved = whole_number(lightning.read_state(path).get("global_step"))
        return int(match[1]) if saved is None else saved

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        state, flaw = lightning.read_state(tree.root), broken_file(tree) or overwritten_shards(tree, clock_slack)
        if "" in tree.files:
            flaw = flaw or (None if state else "it has no state of Lightning's")
        elif not any(path.rpartition("/")[2] in (METADATA, "metadata.json") for path in tree.files):
            flaw = f"{METADATA} has not been written"
        if flaw:
            return SaveInfo(saved_at(tree), flaw, was_finished="" not in tree.files)
        # The metric in the name of a `-last` is that of the last validation, or 0 before the first.
        return lightning.describe(tree, state, in_name=not _is_last(tree.root.name))

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        return f"{marker.name} is beside it" if (marker := _marker(tree.root)).exists() else None

    def is_other_output(self, path: Path) -> bool:
        return path.name.endswith((SUFFIX, ".nemo", "-end", EMA))

    def is_a_marker(self, name: str) -> bool:
        return name.endswith(_UNFINISHED)

    def companion_paths(self, path: str) -> list[str]:
        return [lightning.ema_path(path)]

    def forbids_extra_directories(self, name: str) -> bool:
        """NeMo overlooks its `.ckpt` files if it finds any directory, and it searches for `-last` at every depth."""
        return True

    def why_must_stay(self, name: str) -> str | None:
        return "NeMo resumes from it" if _is_last(name) else None

    def prepare_resume(self, context: ResumeContext) -> ResumeChanges:
        """Leaves exactly one `-last`, as NeMo requires, and no marker, since NeMo deletes marked saves at start-up."""
        names, chosen = sorted(names_in(context.directory)), context.chosen
        marker_directory = _marker(context.directory / "any").parent
        markers = sorted(filter(self.is_a_marker, names_in(marker_directory)))
        links = [name for name in names if _is_last(name) and (context.directory / name).is_symlink()]
        saves = [name for name in names if name in context.known and not (chosen and name == chosen.name)]
        lasts = filter(_is_last, saves)
        same_saves = [name for name in lasts if chosen and lightning.is_same_save(context.complete.get(name), chosen)]
        last = None if chosen is None else chosen.name if _is_last(chosen.name) else next(iter(same_saves), None)
        marked = [name for name in saves if _marker(context.directory / name).name in markers]
        # Move the markers last, so that a kill in between leaves no unfinished save without its marker.
        aside = [name for name in saves if name != last and (_is_last(name) or name in marked)]
        aside += [os.path.relpath(marker_directory / name, context.directory) for name in markers]
        pointers = {name: kind for name, kind in context.pointers.items() if not _is_last(name)}
        if chosen is None or last:
            return ResumeChanges([*links, *aside], pointers=pointers)
        stem = chosen.name.removesuffix(SUFFIX)
        last = stem + _LAST + chosen.name.removeprefix(stem)
        # With `save_last="link"`, each save has a link of its own name.
        if (links or pointers != context.pointers) and not chosen.entries:
            other_links = [name for name in links if name != last]
            return ResumeChanges([*other_links, *aside], pointers=pointers | {last: "link"})
        return ResumeChanges([*links, *aside], {last: chosen.name}, pointers)


def _is_last(name: str) -> bool:
    return name.removesuffix(SUFFIX).endswith(_LAST)


def _marker(path: Path) -> Path:
    """Returns the path of a save's `-unfinished` marker. All ranks share it, so it lies above their directories."""
    directory = path.parent.parent if _RANK_DIRECTORY.fullmatch(path.parent.name) else path.parent
    return directory / (path.name.removesuffix(SUFFIX) + _UNFINISHED)
