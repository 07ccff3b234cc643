"""The layout of Megatron-LM and Megatron-Bridge."""

import filecmp
import math
import re
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts import trackers
from milepost.layouts.base import Layout, ResumeChanges, ResumeContext, SaveInfo
from milepost.layouts.contents import saved_at, saved_values, whole_number
from milepost.layouts.flaws import NameBasedFlaw, broken_file, overwritten_shards
from milepost.layouts.trackers import ITERATION
from milepost.stores.files import names_in
from milepost.tensorfiles.dcp import METADATA, SHARD_SUFFIX

_NAME = re.compile(r"iter_(\d{7,15})")
_RANK = re.compile(r"mp_rank_\d+(_\d+)*")
_MODEL, _OPTIMIZER = "model_optim_rng.pt", "distrib_optim.pt"
_STATE, _LATEST_STATE = "train_state.pt", "latest_train_state.pt"
_TYPICAL_FILES = re.compile(rf"{_RANK.pattern}|common\.pt|metadata\.json")


class Megatron(Layout):
    """Directories such as `iter_0000500/`, written in place, then the trackers beside them."""

    name = "megatron"
    trackers = (ITERATION, _LATEST_STATE)
    required_pointers = {ITERATION: "step"}

    def step(self, path: Path, guessing: bool) -> int | None:
        match = _NAME.fullmatch(path.name)
        if not (match and path.is_dir()):
            return None
        is_sure = not guessing or path.with_name(ITERATION).exists()
        return int(match[1]) if is_sure or any(map(_TYPICAL_FILES.fullmatch, names_in(path))) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        ranks = [entry.path for entry in tree.entries if _RANK.fullmatch(entry.path)]
        flaw = broken_file(tree) or overwritten_shards(tree, clock_slack)
        if METADATA not in tree.files:
            flaw = flaw or (_missing_rank(tree, ranks) if ranks else NameBasedFlaw(f"{METADATA} has not been written"))
        return SaveInfo(saved_at(tree, METADATA), flaw, was_finished=True)

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        directory = tree.root.parent
        payload = [path for path in tree.files if path.endswith((SHARD_SUFFIX, _MODEL, _OPTIMIZER))]
        tracked = trackers.tracked_iteration(directory, step)
        if not (reason := trackers.not_reached(tree, step, ITERATION, tracked, payload, clock_slack)):
            return None
        # Megatron-Bridge writes latest_train_state.pt first, and some of its releases write no other tracker.
        tracked = whole_number(saved_values(directory / _LATEST_STATE, "step").get("step"))
        return trackers.not_reached(tree, step, _LATEST_STATE, tracked, payload, clock_slack) and reason

    def prepare_resume(self, context: ResumeContext) -> ResumeChanges:
        """Makes latest_train_state.pt match the chosen checkpoint, or moves it aside: both projects read it first."""
        pointers = context.pointers | self.required_pointers
        state = context.directory / context.chosen.name / _STATE if context.chosen else None
        if state is None or state.is_symlink() or not state.is_file():
            return ResumeChanges(aside=[_LATEST_STATE], pointers=pointers)
        latest = context.directory / _LATEST_STATE
        filecmp.clear_cache()
        is_right = latest.is_file() and filecmp.cmp(state, latest, shallow=False)
        copies = {} if is_right else {_LATEST_STATE: str(state.relative_to(context.directory))}
        return ResumeChanges(copies=copies, pointers=pointers)


def _missing_rank(tree: Tree, ranks: list[str]) -> str | None:
    """Checks a legacy save for every rank. It has no marker, and the tracker may have moved past a crashed save."""
    for file in (_MODEL, _OPTIMIZER):
        missing = [f"{rank}/{file}" for rank in ranks if f"{rank}/{file}" not in tree.files]
        if missing and (file == _MODEL or len(missing) < len(ranks)):
            return f"{missing[0]} is missing"
    arguments = saved_values(tree.root / ranks[0] / _MODEL, "args").get("args")
    sizes = arguments if isinstance(arguments, dict) else {}
    count = math.prod(whole_number(sizes.get(f"{kind}_model_parallel_size")) or 1 for kind in ("tensor", "pipeline"))
    return f"it has {len(ranks)} of {count} ranks" if len(ranks) < count else None
