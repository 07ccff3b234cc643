"""Checks what the caller passes, before any work begins."""

import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import SupportsFloat, SupportsIndex

from torch import Tensor
from torch.optim import Optimizer

from milepost.codec import MAX_DEFAULT_THREADS, usable_cpus
from milepost.errors import Invalid
from milepost.format.checkpoint import is_good_name
from milepost.layouts.base import SaveInfo
from milepost.layouts.contents import finite, not_finite
from milepost.stores import STORE_FORMS, parse_location

StoreName = str | os.PathLike[str]
Metrics = Mapping[str, SupportsFloat] | None
Optimizers = Optimizer | Sequence[Optimizer] | None


def checked_store(store: StoreName) -> str:
    """Validates a store. A directory is made absolute, since the working directory may change before a save ends."""
    if not isinstance(store, str | os.PathLike):
        raise Invalid(f"a store is {STORE_FORMS}, not {type(store).__name__}")
    text = os.fsdecode(store)
    location = parse_location(text)
    return str(location) if isinstance(location, os.PathLike) else text


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and is_good_name(name)):
        raise Invalid(f"{name!r:.60} cannot be the name of a file; name the checkpoint like step-1000")
    return name


def checked_step(step: SupportsIndex | None) -> int | None:
    with suppress(TypeError):
        if step is None or (not isinstance(step, bool) and 0 <= operator.index(step) < 2**63):
            return None if step is None else operator.index(step)
    raise Invalid(f"step must be a whole number from 0 up, not {step!r:.60}")


def checked_metrics(metrics: Metrics) -> SaveInfo | None:
    """Validates metrics. NaN and the infinities are recorded as such, and are never the best."""
    if metrics is None:
        return None
    if not isinstance(metrics, Mapping):
        raise Invalid(f"metrics must be a dict such as {{'eval_loss': 0.5}}, not {type(metrics).__name__}")
    values: dict[str, float] = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if isinstance(name, str) and name and not isinstance(value, str | bytes):
                values[name] = float(value.detach() if isinstance(value, Tensor) else value)
    scores = SaveInfo(0, metrics=finite(values), non_finite_metrics=not_finite(values))
    for name in metrics.keys() - scores.metrics.keys() - {*scores.non_finite_metrics}:
        why = "a metric is one number with a short, printable name, and a checkpoint holds a limited number of them"
        raise Invalid(f"the metric {name!r:.60} cannot be recorded: {why}")
    return scores


@dataclass(frozen=True)
class Options:
    """The validated keyword arguments of a save or a load."""

    threads: int | None = None
    gpu_memory: int | None = None
    optimizer: Optimizers = None
    deltas: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.deltas, bool):
            raise Invalid(f"deltas must be True or False, not {self.deltas!r:.60}")
        if self.threads is not None and not (type(self.threads) is int and 1 <= self.threads <= 1024):
            raise Invalid(f"threads must be a whole number from 1 to 1024, not {self.threads!r:.60}")
        if self.gpu_memory is not None and not (type(self.gpu_memory) is int and self.gpu_memory >= 0):
            raise Invalid(f"gpu_memory must be a whole number of bytes, such as 8 << 30, not {self.gpu_memory!r:.60}")
        for optimizer in self._given():
            if not isinstance(optimizer, Optimizer):
                raise Invalid(f"optimizer must be a torch optimizer or a list of them, not {type(optimizer).__name__}")
            if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
                raise Invalid(f"{type(optimizer).__name__} takes no step hooks; pass the optimizer that it wraps")

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The optimizers whose steps can be made to wait. A step that is replayed from a CUDA graph runs no hook."""
        return [o for o in self._given() if not any(group.get("capturable") for group in o.param_groups)]

    def _given(self) -> Sequence[Optimizer]:
        if self.optimizer is None:
            return []
        return self.optimizer if isinstance(self.optimizer, Sequence) else [self.optimizer]

    def thread_count(self, beside_training: bool = False) -> int:
        """The threads to use: by default this rank's share of the node's cores, or half of that during training."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        share = usable_cpus() // (max(int(ranks), 1) if ranks.isdecimal() else 1)
        return self.threads or max(1, min(share, MAX_DEFAULT_THREADS) // (1 + beside_training))
