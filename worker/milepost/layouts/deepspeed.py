"""The layout of DeepSpeed, and checks for the frameworks that save through DeepSpeed."""

import os
import re
from pathlib import Path

from milepost.format.checkpoint import is_file_name
from milepost.format.file_tree import Tree
from milepost.layouts import trackers
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import files_in, saved_at, saved_values, whole_number
from milepost.layouts.flaws import broken_file
from milepost.layouts.names import directory_step, find_step
from milepost.stores.files import names_in

LATEST = "latest"
MODEL_STATES = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
ZERO_STATES = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_PAYLOAD = re.compile(r".*(model|optim)_states\.pt")
_UNCOUNTED = re.compile(r"layer_|offloaded_tensors/")  # files of unknown number: pipeline stages, NVMe offload


class DeepSpeed(Layout):
    """Directories such as `global_step500/` (the tag), with files from each rank, then `latest` beside them."""

    name = "deepspeed"
    trackers = (LATEST,)
    required_pointers = {LATEST: "name"}

    def step(self, path: Path, guessing: bool) -> int | None:
        match = directory_step(path.name, guessing)
        if not (match and path.is_dir()) or self.is_other_output(path):
            return None
        has_states = any(map(_PAYLOAD.fullmatch, names_in(path)))
        return int(match[1]) if has_states or (not guessing and directory_step(path.name, guessing=True)) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        flaw = broken_file(tree) or missing_shard(tree, "")
        first = min(filter(MODEL_STATES.fullmatch, tree.files), default=None)
        return SaveInfo(saved_at(tree, first), flaw, was_finished=True)

    def why_unconfirmed(self, tree: Tree, step: int, clock_slack: float) -> str | None:
        tracked = _tracked(tree)
        # With `save_latest=False` there is no tracker, but the ZeRO shards can be counted, and are written last.
        ends_with_shards = any(map(ZERO_STATES.fullmatch, tree.files)) and not any(map(_UNCOUNTED.match, tree.files))
        payload = sorted(filter(_PAYLOAD.fullmatch, tree.files))
        if ends_with_shards and not self.inspect(tree, clock_slack).flaw:
            if tracked is None or tracked < step:
                return None
            if tracked == step:  # Some releases write `latest` once rank 0 is done, and the others end later.
                payload = [min(filter(MODEL_STATES.fullmatch, payload))]
        elif tracked is None and _latest_tag(tree.root.parent):
            tracked = step  # A tag such as `final` has no step, so only the times can tell which came first.
        return trackers.not_reached(tree, step, LATEST, tracked, payload, clock_slack)

    def is_other_output(self, path: Path) -> bool:
        return path.name.endswith("_universal")


def _latest_tag(directory: Path) -> str | None:
    """Returns the directory that `latest` names, if it exists."""
    tag = trackers.read(directory / LATEST)
    return tag if tag and is_file_name(tag) and os.path.isdir(directory / tag) else None


def _tracked(tree: Tree) -> int | None:
    match = find_step(trackers.read(tree.root.with_name(LATEST)) or "", guessing=False)
    return int(match[1]) if match else None


def missing_shard(tree: Tree, tag: str) -> str | None:
    """Says which ranks' files the directory `tag` lacks. Some releases write `latest` before all ranks are done."""
    names, where = files_in(tree, tag), f"{tag}/" if tag else ""
    models = {name: match for name in names if (match := MODEL_STATES.fullmatch(name))}
    if not models:
        return f"{where}mp_rank_00_model_states.pt is missing"
    state = saved_values(tree.root / tag / min(models), "dp_world_size", "mp_world_size", "ds_config")
    shards = [match for name in names if (match := ZERO_STATES.fullmatch(name))]
    everything = [*models.values(), *shards]
    replicas = whole_number(state.get("dp_world_size")) or 1 + max(int(match[1] or 0) for match in everything)
    slices = max(whole_number(state.get("mp_world_size")) or 1, *(int(match[2]) + 1 for match in everything))
    expected = slices * (replicas if any(match[1] for match in models.values()) else 1)
    if len(models) < expected:
        return f"{where}*_model_states.pt: {len(models)} of {expected} are there"
    if (shards or _uses_zero(state)) and len(shards) < slices * replicas:
        return f"{where}*_optim_states.pt: {len(shards)} of {slices * replicas} are there"
    return None


def _uses_zero(state: dict[str, object]) -> bool:
    match state:
        case {"ds_config": {"zero_optimization": {"stage": int(stage)}}}:
            return stage > 0
    return False


def missing_shard_below(tree: Tree, tags: re.Pattern[str]) -> str | None:
    """Applies `missing_shard` to each directory that matches `tags`, for a checkpoint that has DeepSpeed's inside."""
    directories = (entry.path for entry in tree.entries if entry.kind == "directory" and tags.fullmatch(entry.path))
    return next(filter(None, (missing_shard(tree, directory) for directory in directories)), None)


def names_a_tag(tree: Tree) -> bool:
    """Whether the checkpoint contains both a `latest` file and the directory that it names."""
    tag = trackers.read(tree.root / LATEST) if LATEST in tree.files else None
    return bool(tag and files_in(tree, tag))
