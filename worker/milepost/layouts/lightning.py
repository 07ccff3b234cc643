"""The layout of PyTorch Lightning. NeMo's layout and milepost.torch share its readers of Lightning's state."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from milepost.format.checkpoint import Checkpoint, is_file_name
from milepost.format.file_tree import Tree, reading
from milepost.layouts.base import Layout, ResumeChanges, ResumeContext, SaveInfo
from milepost.layouts.contents import finite, not_finite, saved_at, saved_values, whole_number
from milepost.layouts.deepspeed import LATEST, MODEL_STATES, missing_shard, names_a_tag
from milepost.layouts.flaws import broken_file, overwritten, overwritten_shards
from milepost.layouts.names import find_step
from milepost.stores.files import names_in
from milepost.tensorfiles import parse_files
from milepost.units import is_printable

SUFFIX = ".ckpt"
EMA = "-EMA"
_LAST = re.compile(r"(last(-v\d+)?|on_exception)\.ckpt")  # what `ckpt_path="last"` chooses from
_DEFAULT_NAME = re.compile(r"epoch=\d+-step=\d+(-v\d+)?\.ckpt")
_META, _TAG = "meta.pt", "checkpoint"
_VERSION = "pytorch-lightning_version"
_KEYS = (_VERSION, "global_step", "lr_schedulers", "callbacks")
_METRIC = re.compile(r"([A-Za-z_]\w*)=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|-?(?:nan|inf)(?![a-z]))")
_COUNTERS = ("epoch", "step", "global_step", "consumed_samples")
_SAMPLED_TENSORS = 1024


class Lightning(Layout):
    """Files or directories of shards named `*.ckpt`. The names are user templates, so the step is read from inside.

    A `last.ckpt` that is not a link is a checkpoint like any other, and often the only one of its step.
    """

    name = "lightning"
    series_pattern = f"*{SUFFIX}"
    saves_a_step_twice = True

    def step(self, path: Path, guessing: bool) -> int | None:
        if path.suffix != SUFFIX or path.name.startswith(".") or path.stem.endswith(EMA):
            return None
        state, match, is_last = read_state(path), find_step(path.stem, guessing=True), _LAST.fullmatch(path.name)
        if _VERSION not in state:
            # The state cannot be read until the save is complete, so go by the name.
            has_a_name = _DEFAULT_NAME.fullmatch(path.name) if guessing else match or is_last
            is_foreign = guessing and (state or _is_whole_file(path))
            return (int(match[1]) if match else 0) if has_a_name and not is_foreign else None
        # This excludes weights-only saves, which cannot be resumed from, and copies that someone made by hand.
        is_a_save = "lr_schedulers" in state and (match or is_last or path.name in _own_names(state))
        return whole_number(state.get("global_step")) if is_a_save else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        flaw, marker = broken_file(tree), None
        if "" not in tree.files:
            marker = next((name for name in (_META, LATEST) if name in tree.files), None)
            if marker is None or tree.parsed[marker].flaw or (marker == LATEST and not names_a_tag(tree)):
                return SaveInfo(saved_at(tree), f"{_META}, or DeepSpeed's {LATEST}, has not been written")
            payload = [path for path in tree.files if path.endswith((".distcp", "_states.pt"))]
            flaw = flaw or (missing_shard(tree, _TAG) if marker == LATEST else None if payload else "it has no shards")
            flaw = flaw or overwritten_shards(tree, clock_slack) or overwritten(tree, marker, payload, clock_slack)
        state = read_state(tree.root)
        if flaw or _VERSION not in state:
            return SaveInfo(saved_at(tree, marker), flaw or "it has no state of Lightning's", bool(marker))
        return describe(tree, state, marker)

    def is_other_output(self, path: Path) -> bool:
        return path.suffix == SUFFIX

    def companion_paths(self, path: str) -> list[str]:
        return [ema_path(path)]

    def why_must_stay(self, name: str) -> str | None:
        return "Lightning resumes from it" if _LAST.fullmatch(name) else None

    def prepare_resume(self, context: ResumeContext) -> ResumeChanges:
        """Makes the newest `last*.ckpt` the chosen save. `ckpt_path="last"` takes that, or else starts from zero."""
        lasts, chosen = sorted(filter(_LAST.fullmatch, names_in(context.directory))), context.chosen
        pointers = {name: kind for name, kind in context.pointers.items() if not _LAST.fullmatch(name)}
        if chosen is None:
            return ResumeChanges(aside=lasts)
        path = context.directory / chosen.name
        remembered = [_name(callback.get("last_model_path")) for callback in _callbacks(read_state(path))]
        last = next(filter(_LAST.fullmatch, remembered), f"last{SUFFIX}")
        same_saves = [name for name in lasts if is_same_save(context.complete.get(name), chosen)]
        links = [name for name in lasts if (context.directory / name).is_symlink()]
        older = [name for name in lasts if name in context.complete and _mtime(context.directory / name) < _mtime(path)]
        # Copy if the run uses real files: with `save_last=True`, Lightning would write through a link to its target.
        has_files = any(map(_LAST.fullmatch, context.known)) or (any(remembered) and last not in context.pointers)
        by_link = not same_saves and (last in links or not has_files)
        harmless = {*same_saves, *(links if by_link else ()), *(name for name in older if same_saves or name != last)}
        aside = [name for name in lasts if name not in harmless]
        if by_link:
            return ResumeChanges(aside, pointers=pointers | dict.fromkeys([*links, last], "link"))
        copies = {} if same_saves else {last: chosen.name}
        # In a fork, Lightning takes last.ckpt for another run's and writes last-v1.ckpt. A script that names last.ckpt
        # would then go back to the fork's first step at every start.
        if chosen.parent and (plain := f"last{SUFFIX}") not in same_saves:
            aside += [plain] * (plain in harmless)
            copies[plain] = chosen.name
        return ResumeChanges(aside, copies, pointers)


def ema_path(path: str) -> str:
    """Returns where NeMo's EMA callback, which is widely copied, saves the averaged weights of this checkpoint."""
    return path.removesuffix(SUFFIX) + EMA + SUFFIX * path.endswith(SUFFIX)


def _is_whole_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and bool(parse_files(path, {"": path.stat().st_size})[""].extents)
    return False


def read_state(path: Path) -> dict[str, Any]:
    """Returns the step, version and callback states that a checkpoint records. Empty if they cannot be read yet."""
    if not path.is_dir():
        return saved_values(path, *_KEYS)
    shard = min(filter(MODEL_STATES.fullmatch, names_in(path / _TAG)), default=None)
    files = [f"{_TAG}/{shard}"] if shard else [_META, "common.pt", "weights/common.pt"]
    own = (path / file for file in files if "/" not in file or not os.path.islink((path / file).parent))
    return next(filter(None, (saved_values(file, *_KEYS) for file in own)), {})


def describe(tree: Tree, state: dict[str, Any], marker: str | None = None, in_name: bool = True) -> SaveInfo:
    """Describes a complete checkpoint. `in_name` says whether to trust the metrics in its name."""
    return replace(scored(tree.root.name, state, in_name), saved_at=saved_at(tree, marker), sample=_sample(tree))


def scored(name: str, state: dict[str, Any], in_name: bool = True) -> SaveInfo:
    """Returns the metrics and the best checkpoints. The callbacks' scores override the rounded ones in the name."""
    metrics = {key: float(value) for key, value in _METRIC.findall(name) if in_name and key not in _COUNTERS}
    bests = []
    for callback in _callbacks(state):
        if isinstance(monitor := callback.get("monitor"), str):
            metrics.update((monitor, score) for path, score in _scores(callback).items() if _name(path) == name)
            bests.append(_name(callback.get("best_model_path")))
    bests = [best for best in bests if is_file_name(best) and is_printable(best)]
    return SaveInfo(
        0,
        None,
        True,
        finite(metrics),
        next(iter(bests), None),
        also_best=(*bests[1:],),
        non_finite_metrics=not_finite(metrics),
    )


def is_same_save(other: Checkpoint | None, checkpoint: Checkpoint) -> bool:
    return other is not None and (other.step, other.sample) == (checkpoint.step, checkpoint.sample)


def _sample(tree: Tree) -> str | None:
    """Samples only the tensors, since a save and its `last.ckpt` differ in the state of the callbacks."""
    spots = [
        (path, extent.offset + extent.length // 2, min(256, extent.length - extent.length // 2))
        for path, parsed in sorted(tree.parsed.items())
        for extent in parsed.extents
        if not (extent.name or "").startswith(("callbacks.", "loops."))
    ]
    digest = hashlib.sha256()
    with reading(tree.root):
        for path, offset, count in spots[:: -(1 + len(spots) // _SAMPLED_TENSORS)]:
            with tree.open(path) as descriptor:
                digest.update(os.pread(descriptor, count, offset))
    return digest.hexdigest()[:16] if spots else None


def _callbacks(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the state of each ModelCheckpoint callback."""
    callbacks = state.get("callbacks")
    values = callbacks.values() if isinstance(callbacks, dict) else ()
    return [callback for callback in values if isinstance(callback, dict) and "best_model_path" in callback]


def _scores(callback: dict[str, Any]) -> dict[str, Any]:
    scores = callback.get("best_k_models")
    return scores if isinstance(scores, dict) else {}


def _own_names(state: dict[str, Any]) -> set[str]:
    return {
        _name(path)
        for callback in _callbacks(state)
        for path in (callback["best_model_path"], callback.get("last_model_path"), *_scores(callback))
    }


def _name(path: object) -> str:
    """Returns the last part of a recorded path. The rest refers to the trainer's mounts, which may differ from ours."""
    return PurePosixPath(path).name if isinstance(path, str) else ""


def _mtime(path: Path) -> int:
    return path.stat().st_mtime_ns
