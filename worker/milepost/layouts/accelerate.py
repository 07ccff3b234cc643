"""The layout of Accelerate's `save_state`."""

import re
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import files_in, saved_at
from milepost.layouts.deepspeed import ZERO_STATES, missing_shard_below
from milepost.layouts.flaws import broken_file, is_weights, overwritten, overwritten_shards
from milepost.layouts.names import directory_step, find_step
from milepost.layouts.numbered import SUFFIX
from milepost.stores.files import names_in

_AUTOMATIC = re.compile(r"checkpoint_\d+")
_RANDOM = re.compile(r"random_states_(\d+)\.pkl")
_FIRST_RANDOM = "random_states_0.pkl"
_PAYLOAD = re.compile(r"(model|pytorch_model|pytorch_model_fsdp|optimizer|scheduler)(_\d+)?\.(safetensors|bin)")
_CUSTOM = re.compile(r"custom_checkpoint_\d+\.pkl")
_DEEPSPEED_TAG = re.compile(r"pytorch_model(_\d+)?")
_DCP_SHARD = re.compile(r".+/__(\d+)_\d+\.distcp")
_FSDP_SHARD = re.compile(r".*(?:pytorch_model_fsdp|optimizer)(?:_\d+)?_rank(\d+)\.bin")


class Accelerate(Layout):
    """Directories such as `checkpoint_3/`. There is no marker, but the files are written in a fixed order."""

    name = "accelerate"
    has_final_marker = False

    def step(self, path: Path, guessing: bool) -> int | None:
        match = directory_step(path.name, guessing)
        if not (match and path.is_dir()):
            return None
        if any(map(_RANDOM.fullmatch, names_in(path))) or _is_first_save(path):
            return int(match[1])
        return int(match[1]) if not guessing and find_step(path.name, guessing=True) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        # Each rank writes its random states after the model and the optimizer.
        ranks = max(1, _counted_ranks(tree), _highest(_RANDOM, tree) + 1, _highest(_FSDP_SHARD, tree) + 1)
        expected = (f"random_states_{rank}.pkl" for rank in range(ranks))
        if missing := next((path for path in expected if path not in tree.files), None):
            return SaveInfo(saved_at(tree), f"{missing} has not been written")
        last = [path for path in tree.files if _RANDOM.fullmatch(path) or _CUSTOM.fullmatch(path)]
        if cut := next((path for path in last if tree.parsed[path].flaw or not tree.files[path].size), None):
            return SaveInfo(saved_at(tree), f"{cut}: it is cut short")
        flaw = broken_file(tree) or missing_shard_below(tree, _DEEPSPEED_TAG) or overwritten_shards(tree, clock_slack)
        flaw = flaw or overwritten(tree, _FIRST_RANDOM, filter(_PAYLOAD.fullmatch, tree.files), clock_slack)
        if not any("/" in path or is_weights(tree, path) for path in tree.files):
            flaw = "it has no weights"
        # Objects that the script registered are written after the random states, so the save may still be under way.
        return SaveInfo(saved_at(tree, _FIRST_RANDOM), flaw, was_finished=bool(flaw))

    def forbids_extra_directories(self, name: str) -> bool:
        """With automatic naming, Accelerate sorts entries by the number in their names, and fails if one has none."""
        return bool(_AUTOMATIC.fullmatch(name))


def _highest(pattern: re.Pattern[str], tree: Tree) -> int:
    return max((int(match[1]) for path in tree.files if (match := pattern.fullmatch(path))), default=-1)


def _counted_ranks(tree: Tree) -> int:
    """Counts the ranks by the shards of DCP or ZeRO, which other checks show to be complete. 0 if there are none."""
    zero_shards = [*filter(ZERO_STATES.fullmatch, files_in(tree, "pytorch_model"))]
    return max(len(zero_shards), _highest(_DCP_SHARD, tree) + 1)


def _is_first_save(path: Path) -> bool:
    """Whether this is a lone `checkpoints/checkpoint_0`, which only its path identifies until its last file exists."""
    if path.parts[-2:] != ("checkpoints", "checkpoint_0") or names_in(path.parent) != {path.name}:
        return False
    return all(name.endswith((".bin", ".safetensors", ".pkl")) for name in names_in(path) if SUFFIX.search(name))
