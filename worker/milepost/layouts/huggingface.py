"""The layout of Hugging Face's Trainer."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from milepost.format.checkpoint import is_file_name
from milepost.format.file_tree import Tree, reading
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import finite, not_finite, parse_json, read_json, saved_at
from milepost.layouts.deepspeed import LATEST, missing_shard_below, names_a_tag
from milepost.layouts.flaws import NameBasedFlaw, broken_file, is_weights, overwritten, overwritten_shards
from milepost.stores.files import names_in
from milepost.tensorfiles import bounded_json

_NAME = re.compile(r"checkpoint-(\d{1,15})")
_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_HEAD_BYTES = 64 << 10
_TYPICAL_FILES = {_STATE, _ARGUMENTS, "config.json", "adapter_config.json", "model.safetensors"}
WEIGHTS_FILE = re.compile(r"(adapter_model|model|pytorch_model)[^/]*\.(safetensors|bin)")
_OPTIMIZER = re.compile(r"[^/]*optimizer.*|global_step\d+/.*")
_DEEPSPEED_TAG = re.compile(r"global_step\d+")
_IN_PROGRESS = re.compile(r"checkpoint-is-incomplete\.txt|\.tmp\w{6}")


class HuggingFace(Layout):
    """Directories such as `checkpoint-500/`, written in place, with `trainer_state.json` last."""

    name = "huggingface"

    def step(self, path: Path, guessing: bool) -> int | None:
        match = _NAME.fullmatch(path.name)
        if match and path.is_dir() and (not guessing or _TYPICAL_FILES & names_in(path)):
            return int(match[1])
        return None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        state = _read_state(tree)
        if state is None:
            # Trainer writes its arguments right after the weights. Without them, a script may have saved a model.
            reason, is_trainers = f"{_STATE} has not been written", _ARGUMENTS in tree.files or _STATE in tree.files
            return SaveInfo(saved_at(tree), reason if is_trainers else NameBasedFlaw(reason))
        flaw = _missing_file(tree) or broken_file(tree) or missing_shard_below(tree, _DEEPSPEED_TAG)
        flaw = flaw or overwritten_shards(tree, clock_slack)
        flaw = flaw or overwritten(tree, _STATE, filter(_is_payload, tree.files), clock_slack)
        best = PurePosixPath(str(state.get("best_model_checkpoint") or "")).name
        logged, known_best = _metrics(state), best if is_file_name(best) else None
        return SaveInfo(
            saved_at(tree, _STATE), flaw, True, finite(logged), known_best, non_finite_metrics=not_finite(logged)
        )


def _read_state(tree: Tree) -> dict[str, Any] | None:
    """Reads trainer_state.json. If it is too large, reads the keys before `log_history`, which include the best."""
    size = tree.files[_STATE].size if _STATE in tree.files else 0
    if (state := read_json(tree, _STATE)) is not None or size <= bounded_json.MAX_VALUES:
        return state
    with reading(tree.root), tree.open(_STATE) as descriptor:
        head, tail = os.pread(descriptor, _HEAD_BYTES, 0), os.pread(descriptor, 3, size - 3)
    return parse_json(head.partition(b',\n  "log_history":')[0] + b"}") if tail == b"\n}\n" else None


def _is_payload(path: str) -> bool:
    return bool(WEIGHTS_FILE.fullmatch(path) or _OPTIMIZER.fullmatch(path))


def _missing_file(tree: Tree) -> str | None:
    if leftover := next(filter(_IN_PROGRESS.fullmatch, tree.files), None):
        return f"{leftover} shows that a save has not finished"
    # DeepSpeed, FSDP and adapters keep the weights in directories of their own.
    has_directories = any("/" in path and not path.startswith("optimizer") for path in tree.files)
    if not (has_directories or any(is_weights(tree, path) for path in tree.files)):
        return "it has no weights"
    # DeepSpeed finds its own directory through this file, and can hold the scheduler too.
    uses_deepspeed = LATEST in tree.files or any(_DEEPSPEED_TAG.fullmatch(entry.path) for entry in tree.entries)
    if uses_deepspeed and not names_a_tag(tree):
        return f"{LATEST} does not lead to DeepSpeed's directory"
    # Trainer would silently resume with a new optimizer. `save_only_model` leaves out scheduler.pt as well.
    if "scheduler.pt" in tree.files and not any(map(_OPTIMIZER.fullmatch, tree.files)):
        return "optimizer.pt is missing"
    for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        shards = (read_json(tree, index) or {}).get("weight_map")
        if isinstance(shards, dict) and (missing := sorted(set(map(str, shards.values())) - tree.files.keys())):
            return f"{missing[0]} is missing"
    return None


def _metrics(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the metrics that were logged at the save's own step. Earlier ones describe other weights."""
    history = state.get("log_history")
    logs = [log for log in history if isinstance(log, dict)] if isinstance(history, list) else []
    values = {name: value for log in logs if log.get("step") == state.get("global_step") for name, value in log.items()}
    values.pop("step", None)
    return values
