"""Finds the optimizer state in a checkpoint, by the names that the frameworks give their files and tensors.

A tensor is dropped only if it lies in an optimizer's file or key, and its name is that of known optimizer state. An
optimizer can hold weights too, such as a running average, so one unknown tensor there keeps the checkpoint whole.
The same names say what may be rounded. An unknown tensor then merely stays exact.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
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
# The scales and code books that come with the 8-bit moments of bitsandbytes and torchao.
_QUANTISATION = re.compile(r"(absmax|qmap)[12]?|scale(_inv)?")
# Centred RMSprop takes the root of square_avg - grad_avg ** 2, which rounding could make negative.
_CENTRED, _OF_CENTRED_RMSPROP = re.compile("grad_avg"), re.compile("grad_avg|square_avg")
_HALF_DTYPES = frozenset(["bfloat16", "float16"])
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
    """The optimizer state cannot safely be told from the weights, to drop or to round it. The message says why."""


class TensorKind(Enum):
    """What a tensor is to the optimizer. `OUTSIDE` is anything that no optimizer holds, such as a weight."""

    OUTSIDE = auto()
    AVERAGE = auto()
    MOMENT = auto()
    MASTER = auto()
    UNKNOWN = auto()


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


def kind_of(path: str, name: str) -> TensorKind:
    """What a tensor is, as far as its name shows."""
    tensor = _SavedTensor(path, Extent(0, 0, "", name))
    if optimizer_holding(path, name) is None:
        return TensorKind.OUTSIDE
    if _is_an_average(tensor):
        return TensorKind.AVERAGE
    if tensor.has(_MOMENT) or name.rpartition(".")[2] in _GENERIC_MOMENTS:
        return TensorKind.MOMENT
    return TensorKind.MASTER if _is_a_master(tensor) else TensorKind.UNKNOWN


def _by_kind(files: Mapping[str, Sequence[Extent]]) -> dict[TensorKind, list[_SavedTensor]]:
    tensors = [_SavedTensor(path, extent) for path, extents in files.items() for extent in extents if extent.length]
    if not tensors:
        raise Inseparable("the tensors in its files cannot be found")
    by_kind: dict[TensorKind, list[_SavedTensor]] = {kind: [] for kind in TensorKind}
    for tensor in tensors:
        by_kind[kind_of(tensor.path, tensor.name)].append(tensor)
    return by_kind


def roundable(files: Mapping[str, Sequence[Extent]]) -> list[tuple[str, Extent, frozenset[str]]]:
    """The moments and masters that may be rounded: each one's file and extent, and for a master its weights' dtypes."""
    by_kind = _by_kind(files)
    moments, masters, others = by_kind[TensorKind.MOMENT], by_kind[TensorKind.MASTER], by_kind[TensorKind.OUTSIDE]
    if any(tensor.has(_CENTRED) for tensor in moments):
        moments = [tensor for tensor in moments if not tensor.has(_OF_CENTRED_RMSPROP)]
    found = [(tensor, frozenset[str]()) for tensor in moments if not tensor.has(_QUANTISATION)]
    weights = [tensor for tensor in others if _may_be_a_weight(tensor) and not _is_counter(tensor)]
    # A weight of any other type may be its own master, or be made from it in an unknown way.
    dtypes = frozenset(weight.extent.dtype for weight in weights)
    if dtypes <= _HALF_DTYPES and _are_covered_by_weights(masters, weights):
        found += [(master, dtypes) for master in masters]
    dtype_of = {weight.name: weight.extent.dtype for weight in weights}
    for tensor in _flat_state_of_weights(others):
        kind, _, name = tensor.name.partition(".")
        if kind != "master":
            found.append((tensor, frozenset()))
        elif (dtype := dtype_of.get(f"model.{name}", "")) in _HALF_DTYPES:
            found.append((tensor, frozenset([dtype])))
    return [
        (path, extent, of_weights)
        for (path, extent), of_weights in found
        if extent.dtype == "float32" or (extent.dtype in _HALF_DTYPES and not of_weights)
        if extent.length > _SCALAR_BYTES and not extent.length % (4 if extent.dtype == "float32" else 2)
    ]


def optimizer_state(files: Mapping[str, Sequence[Extent]]) -> dict[str, set[int]]:
    """Returns the offsets of the extents to drop, by file. Raises Inseparable."""
    by_kind = _by_kind(files)
    moments, masters, others = by_kind[TensorKind.MOMENT], by_kind[TensorKind.MASTER], by_kind[TensorKind.OUTSIDE]
    counters = by_kind[TensorKind.UNKNOWN]
    if unknown := next((tensor for tensor in counters if not _is_counter(tensor)), None):
        what = unknown.name or "a tensor without a name"
        raise Inseparable(f"{what:.200}{f' in {unknown.path}' * bool(unknown.path)} is no known optimizer state")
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
