"""The suite `ratios`: how small each contender makes each kind of state. Nothing is timed, so all run side by side."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import Bench, check_same, clear, write_policy
from benchmarks.measure import gpu_name, run_module
from benchmarks.tensors import size_of, tensors_in

STATES = {
    "mixed": "Mixed precision",
    "zero2": "Trainer with ZeRO-2",
    "zero3": "Trainer with ZeRO-3",
    "experts": "Mixture of experts",
    "fp8": "fp8",
}
_THREADS = 4


class Shape(NamedTuple):
    """The size of the model to train."""

    layers: int
    width: int
    steps: int


@dataclass
class Ratios:
    """The compression ratios of one state, by contender."""

    bytes: int = 0
    ratios: dict[str, float] = field(default_factory=dict)
    inspected: dict[str, Any] = field(default_factory=dict)


def train(kind: str, directory: Path, shape: Shape, threads: int) -> Path:
    """Trains and saves a state of this kind, unless it is already there."""
    is_zero = kind.startswith("zero")
    state = directory / kind / (f"checkpoint-{shape.steps}" if is_zero else f"step-{shape.steps}")
    if not state.exists():
        module, option = ("zero_state", f"--stage={kind[-1]}") if is_zero else ("state", f"--kind={kind}")
        command = [sys.executable, "-m", f"benchmarks.{module}", str(state), *map(str, shape), option]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    return state


def _milepost(device: str, state: Path, scratch: Path) -> int:
    store, options = scratch / "store", [f"--device={device}", f"--threads={_THREADS}", "--json"]
    archived = run_module("milepost", "archive", state, store, *options).result
    run_module("milepost", "restore", store, scratch / "out", *options)
    check_same(state, scratch / "out" / state.name)
    return archived["storedBytes"]


def _weights_only(state: Path, scratch: Path) -> int:
    """The bytes that `keepWeights` leaves. The latest checkpoint always stays whole, so a tiny one is added."""
    store, later, options = scratch / "store", scratch / "later", [f"--threads={_THREADS}", "--json"]
    later.write_bytes(b"!")
    run_module("milepost", "archive", state, store, "--name=step-1", *options)
    run_module("milepost", "archive", later, store, "--name=step-2", "--device=cpu", "--json")
    tier = {"name": "fast", "path": str(store), "keep": {"last": 1}, "keepWeights": {"last": 2}}
    run_module("milepost", "sync", f"--file={write_policy(scratch, {'tiers': [tier]})}", *options)
    weights = run_module("milepost", "restore", store, scratch / "out", "--step=1", *options).result
    if not weights["weightsOf"]:
        raise ValueError("keepWeights kept all of it")
    original, restored = (
        {(tensor.file.relative_to(root), tensor.name): tensor for tensor in tensors_in(root) if tensor.length}
        for root in (state, Path(weights["path"]))
    )
    wanted = {key for key in original if key[1].startswith("model.")}
    if not wanted <= restored.keys() or any(restored[key].read() != original[key].read() for key in restored):
        raise ValueError("the weights that came back are not the original ones")
    return weights["storedBytes"]


def _peer(name: str, state: Path, scratch: Path) -> int:
    run_module("benchmarks.peers", name, state, scratch / "store", _THREADS)
    return size_of(scratch / "store")


class Contender(NamedTuple):
    """One way to compress a state."""

    needs_gpu: bool
    store: Callable[[Path, Path], int]
    """Stores the state in `store` below the directory, and gives the size."""


CONTENDERS = {
    "Milepost, GPU": Contender(True, partial(_milepost, "cuda")),
    "Milepost, CPU": Contender(False, partial(_milepost, "cpu")),
    "ZipNN": Contender(False, partial(_peer, "zipnn")),
    "NVIDIA's recipe, float ANS": Contender(True, partial(_peer, "nvidia-ans")),
    "NVIDIA's recipe, Zstd": Contender(True, partial(_peer, "nvidia-zstd")),
    "Weights only": Contender(False, _weights_only),
}


class RatiosSuite:
    """Compresses each kind of state with each contender."""

    def __init__(self, bench: Bench, directory: Path, shape: Shape) -> None:
        self._bench, self._directory, self._shape = bench, directory, shape
        self.states = {kind: Ratios() for kind in STATES}
        self._lock = threading.Lock()

    def run(self, on_figure: Callable[[], None]) -> None:
        threads = self._bench.threads
        trainers, measurers = ThreadPoolExecutor(max(1, threads // 2)), ThreadPoolExecutor(max(1, threads * 3 // 4))

        def train_and_measure(kind: str) -> None:
            with self._bench.despite_failure(f"training {STATES[kind]}"):
                state = train(kind, self._directory, self._shape, max(1, threads // len(STATES)))
                self.states[kind].bytes = size_of(state)
                for name, contender in CONTENDERS.items():
                    if gpu_name() or not contender.needs_gpu:
                        measurers.submit(self._measure, kind, state, name, on_figure)

        try:
            list(trainers.map(train_and_measure, STATES))
            measurers.shutdown()
        finally:
            for pool in (trainers, measurers):
                pool.shutdown(wait=False, cancel_futures=True)

    def _measure(self, kind: str, state: Path, name: str, on_figure: Callable[[], None]) -> None:
        scratch, figures = Path(tempfile.mkdtemp(dir=self._bench.directory)), self.states[kind]
        with self._bench.despite_failure(f"{STATES[kind]}, {name}"):
            ratio = figures.bytes / CONTENDERS[name].store(state, scratch)
            print(f"{STATES[kind]}, {name}: {ratio:.3f}", flush=True)
            with self._lock:
                figures.ratios[name] = ratio
                on_figure()
            if name.startswith("Milepost"):
                inspected = run_module("milepost", "inspect", scratch / "store", "--json").result
                with self._lock:
                    figures.inspected[name] = inspected
                    on_figure()
        clear(scratch)
