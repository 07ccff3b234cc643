"""The layout of verl, a trainer for reinforcement learning."""

import re
from collections import Counter
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts import trackers
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import files_in, saved_at
from milepost.layouts.flaws import NameBasedFlaw, broken_file, overwritten_shards
from milepost.layouts.roles import is_state
from milepost.layouts.trackers import ITERATION
from milepost.stores.files import names_in

_NAME = re.compile(r"global_step_(\d{1,15})")
_ROLES = ("actor", "critic")
_SHARD = re.compile(r"(model|optim|extra_state)_world_size_(\d+)_rank_\d+\.pt")
_DATA = re.compile(r"data(_\d+)?\.pt")
_MEGATRON_PARTS, _CONTENTS = {"model", "optimizer", "extra"}, "ckpt_contents.json"


class Verl(Layout):
    """Directories such as `global_step_500/`, with a directory for each role, then `data.pt`, then the tracker."""

    name = "verl"
    trackers = (ITERATION,)
    required_pointers = {ITERATION: "step"}

    def step(self, path: Path, guessing: bool) -> int | None:
        match = _NAME.fullmatch(path.name)
        if not (match and path.is_dir()):
            return None
        has_typical_files = any(name in _ROLES or _SHARD.fullmatch(name) for name in names_in(path))
        return int(match[1]) if not guessing or has_typical_files or path.with_name(ITERATION).exists() else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        directories = {entry.path for entry in tree.entries if entry.kind == "directory"}
        marker = min(filter(_DATA.fullmatch, tree.files), default=None)
        # verl prunes a save by deleting the roles, and leaves data.pt. Its SFT trainer saves without roles.
        roles = [role for role in _ROLES if role in directories] or [""]
        if "critic" in roles[:1] or all(map(_DATA.fullmatch, tree.files)):
            return SaveInfo(saved_at(tree), "it has no actor; verl's rotation leaves such directories")
        if marker is None:
            reason = "data.pt has not been written"
            has_a_substitute = any(map(is_state, files_in(tree, ""))) and roles != [""]  # as in forks of verl
            return SaveInfo(saved_at(tree), NameBasedFlaw(reason) if has_a_substitute else reason)
        flaw = next(filter(None, (_missing_part(tree, role, directories) for role in roles)), None)
        flaw = flaw or broken_file(tree) or overwritten_shards(tree, clock_slack)
        return SaveInfo(saved_at(tree, marker), flaw, was_finished=True)

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        tracked = trackers.tracked_iteration(tree.root.parent, step)
        payload = [path for path in tree.files if _SHARD.fullmatch(path.rpartition("/")[2])]
        if reason := trackers.not_reached(tree, step, ITERATION, tracked, payload, clock_slack):
            return reason
        # verl keeps a separate number of saves for each role, so an old save may have lost only one role.
        latest = tree.root.with_name(f"global_step_{tracked}")
        lost = min(_parts(latest) - _parts(tree.root), default=None)
        return lost and f"it lacks {lost}, which {latest.name} has"


def _parts(path: Path) -> set[str]:
    roles = names_in(path).intersection(_ROLES)
    shards = ((role, _SHARD.fullmatch(name)) for role in roles for name in names_in(path / role))
    return roles | {f"{role}/{match[1]}_*.pt" for role, match in shards if match}


def _missing_part(tree: Tree, role: str, directories: set[str]) -> str | None:
    """Checks that one role is complete. With asynchronous saves, a role writes the tracker before the other is done."""
    names, where = files_in(tree, role), f"{role}/" if role else ""
    counts = Counter((match[1], int(match[2])) for name in names if (match := _SHARD.fullmatch(name)))
    for (kind, ranks), count in counts.items():
        if count < ranks:
            return f"{where}{kind}_world_size_{ranks}_*.pt: {count} of {ranks} are there"
    if any(where + part in directories for part in _MEGATRON_PARTS):
        return None if _CONTENTS in names else f"{where}{_CONTENTS} has not been written"
    has_weights = any(kind == "model" for kind, _ in counts) or f"{where}dist_ckpt/.metadata" in tree.files
    return None if has_weights else NameBasedFlaw(f"{role or 'it'} has no weights")
