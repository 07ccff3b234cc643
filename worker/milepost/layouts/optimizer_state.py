"""Finds the optimizer state in a checkpoint, by the names that the frameworks give their files and tensors.

A tensor is dropped only if it lies in an optimizer's file or key, and its name is that of known optimizer state. An
optimizer can hold weights too, such as a running average, so one unknown tensor there keeps the checkpoint whole.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from milepost.layouts.huggingface import WEIGHTS_FILE
from milepost.tensorfiles.base import Extent

_OPTIMIZER = re.compile(r"(.*[-_])?optim(izer)?s?([-_].*)?|opt(_states?(_dict)?)?", re.IGNORECASE)
_MODEL = re.compile(r"(.*[-_])?(model|module)s?\d*([-_].*)?|state_dict", re.IGNORECASE)
_AVERAGE = re.compile(r"(.*[-_])?(ema|swa)([-_].*)?", re.IGNORECASE)
_DEEPEST_OPTIMIZER = 3
# The moments of torch.optim, Adafactor, bitsandbytes and DeepSpeed.
_MOMENT = re.compile(
    r"(max_)?exp_avg(_sq(_row|_col)?)?|exp_inf|momentum_buffer|square_avg|grad_avg|acc_delta|(row|col)_var"
    r"|(state|absmax|qmap)[12]"
)
_GENERIC_MOMENTS = ("sum", "variance")
_ZERO_3_MASTERS = "fp32_flat_groups"
# The fp32 master weights of DeepSpeed below stage 3, and of Megatron. Both also write the model's own weights.
_MASTERS = re.compile(r"single_partition_of_fp32_groups|fp32_groups(_flat)?|fp32_from_fp16_params|fp32_param")
_MEGATRON_MASTERS = re.compile(r"(chained_\d+\.)?optimizer\.(state\.param\..*|distributed\..*\.param)")
_MEGATRON_LEGACY = "distrib_optim.pt"
_BUCKET_PADDING = 128
_FLAT_KINDS = ("master", "exp_avg", "exp_avg_sq")
"""The prefixes of optimizer state in a flat state dict, which has `master.X` and `exp_avg.X` beside `model.X`."""
_COUNTING_DTYPES = ("int64", "int32", "bool")
_SCALAR_BYTES, _LARGEST_MESH_BYTES = 8, 1 << 20


class Inseparable(Exception):
    """The optimizer state cannot safely be separated from the weights. The message says why."""


class _SavedTensor(NamedTuple):
    path: str
    extent: Extent

    @property
    def name(self) -> str:
        return self.extent.name or ""

    @property
    def elements(self) -> int:
        bits = re.search(r"\d+", self.extent.dtype)
        return self.extent.length // max(1, int(bits[0][:3]) // 8 if bits else 1)

    def has(self, component: re.Pattern[str]) -> bool:
        return any(map(component.fullmatch, self.name.split(".")))


def is_optimizer_file(path: str) -> bool:
    """Whether a file or a directory above it is named for the optimizer alone, unlike Megatron's model_optim_rng.pt."""
    stems = [name.partition(".")[0] for name in path.split("/")]
    return any(_OPTIMIZER.fullmatch(stem) and not _MODEL.fullmatch(stem) for stem in stems)


def may_be_optimizer_state(path: str, name: str) -> bool:
    return name.partition(".")[0] in _FLAT_KINDS or optimizer_holding(path, name) is not None


def optimizer_holding(path: str, name: str) -> str | None:
    """Returns the dotted key of the optimizer that holds a tensor: "" for the whole file, or None if none does."""
    if is_optimizer_file(path):
        return ""
    components = name.split(".", _DEEPEST_OPTIMIZER)[:_DEEPEST_OPTIMIZER]
    for depth, component in enumerate(components, 1):
        if _MODEL.fullmatch(component):
            break
        if _OPTIMIZER.fullmatch(component):
            return ".".join(components[:depth])
    return None


def optimizer_state(files: Mapping[str, Sequence[Extent]]) -> dict[str, set[int]]:
    """Returns the offsets of the extents to drop, by file. Raises Inseparable."""
    tensors = [_SavedTensor(path, extent) for path, extents in files.items() for extent in extents if extent.length]
    if not tensors:
        raise Inseparable("the tensors in its files cannot be found")
    moments, masters, counters, others = (list[_SavedTensor]() for _ in range(4))
    for tensor in tensors:
        if optimizer_holding(tensor.path, tensor.name) is None:
            others.append(tensor)
        elif _is_an_average(tensor):
            continue
        elif tensor.has(_MOMENT) or tensor.name.rpartition(".")[2] in _GENERIC_MOMENTS:
            moments.append(tensor)
        elif _is_a_master(tensor):
            masters.append(tensor)
        elif _is_counter(tensor):
            counters.append(tensor)
        else:
            what = tensor.name or "a tensor without a name"
            raise Inseparable(f"{what:.200}{f' in {tensor.path}' * bool(tensor.path)} is no known optimizer state")
    weights = [tensor for tensor in others if _may_be_a_weight(tensor)]
    if not weights and not masters:
        raise Inseparable("no weights were found in it")
    redundant_masters = masters if _are_covered_by_weights(masters, weights) else []
    unwanted = [*moments, *redundant_masters, *_flat_state_of_weights(others)]
    if not unwanted:
        raise Inseparable("no optimizer state was found in it")
    offsets: dict[str, set[int]] = {}
    for tensor in (*unwanted, *counters):
        offsets.setdefault(tensor.path, set()).add(tensor.extent.offset)
    return offsets


def _is_an_average(tensor: _SavedTensor) -> bool:
    return tensor.has(_AVERAGE) or any(_AVERAGE.fullmatch(name.partition(".")[0]) for name in tensor.path.split("/"))


def _is_counter(tensor: _SavedTensor) -> bool:
    """Whether it is as small as a step, a loss scale or a DTensor's device mesh. Larger integers may be weights."""
    return tensor.extent.length <= (_LARGEST_MESH_BYTES if tensor.extent.dtype in _COUNTING_DTYPES else _SCALAR_BYTES)


def _may_be_a_weight(tensor: _SavedTensor) -> bool:
    return "float" in tensor.extent.dtype and not (_is_an_average(tensor) or tensor.has(_MOMENT))


def _is_a_master(tensor: _SavedTensor) -> bool:
    if tensor.path.endswith(_MEGATRON_LEGACY) and tensor.name.endswith(".param"):
        return True
    return tensor.has(_MASTERS) or _ZERO_3_MASTERS in tensor.name or bool(_MEGATRON_MASTERS.fullmatch(tensor.name))


def _are_covered_by_weights(masters: list[_SavedTensor], weights: list[_SavedTensor]) -> bool:
    """Whether the weights have as many elements as the masters, which are flat, sharded and padded on each rank."""
    padding = _BUCKET_PADDING * len(masters)
    if any(_ZERO_3_MASTERS in master.name for master in masters):
        # ZeRO-3's model files hold only buffers and frozen parameters, so only gathered weights count.
        weights, padding = [weight for weight in weights if WEIGHTS_FILE.fullmatch(weight.path)], 0
    padding += (len({master.path for master in masters}) - 1) * len(weights)
    return bool(weights) and sum(w.elements for w in weights) + padding >= sum(m.elements for m in masters)


def _flat_state_of_weights(tensors: list[_SavedTensor]) -> Iterator[_SavedTensor]:
    """Yields exp_avg.X and exp_avg_sq.X where there is a model.X, and master.X too if model.X is its narrower copy."""
    elements, sizes = dict[str, int](), dict[str, int]()
    for tensor in tensors:  # DCP splits a tensor into many chunks.
        elements[tensor.name] = elements.get(tensor.name, 0) + tensor.elements
        sizes[tensor.name] = sizes.get(tensor.name, 0) + tensor.extent.length
    for tensor in tensors:
        kind, _, name = tensor.name.partition(".")
        count, weight = elements[tensor.name], f"model.{name}"
        is_paired = kind in _FLAT_KINDS and elements.get(weight) == elements.get(f"exp_avg.{name}") == count
        if is_paired and (kind != "master" or sizes[weight] < sizes[tensor.name]):
            yield tensor
