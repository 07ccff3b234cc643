"""Trains a model, saves 20 checkpoints of each of several kinds, and archives each series with and without deltas.

The peers store each checkpoint against the one before, so their chains have no bound. ZipNN must be installed, and
`zstd` be on the PATH.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks.report import markdown
from benchmarks.small_model import DEVICE, Run, Size
from benchmarks.tensors import size_of, tensors_in
from milepost.archive.transfer import Transfer
from milepost.cli.options import open_catalog
from milepost.operations.archive_path import archive_path

FULL, QUICK = Size(8, 1024, 16, 256, 1200, 0), Size(2, 256, 4, 64, 20, 0)
_PRETRAINING_RATE = 3e-4


class SeriesKind(NamedTuple):
    """How training goes on between two checkpoints, and what they hold."""

    rate: float
    steps: int
    trains_all: bool = True
    has_optimizer: bool = False


KINDS = {
    "All but the last layer frozen, 10 steps apart at 3e-4": SeriesKind(3e-4, 10, trains_all=False),
    "100 steps apart at 3e-4": SeriesKind(3e-4, 100, has_optimizer=True),
    "100 steps apart at 1e-5": SeriesKind(1e-5, 100),
    "10 steps apart at 1e-6": SeriesKind(1e-6, 10),
}
Sizes = dict[str, list[Future[int]]]
"""For each contender, the stored bytes of each checkpoint."""


def train(run: Run, steps: int, rate: float, seed: int, frozen: int = 0, warm_up: int = 1) -> None:
    """The first `frozen` parameters are put back after each step."""
    held = [*run.masters[:frozen], *(weights.data for weights in run.weights[:frozen])]
    before = [tensor.clone() for tensor in held]
    for number, batch in enumerate(run.batches(seed, steps), 1):
        run.rate.fill_(rate * min(1, number / warm_up))
        run.batch.copy_(batch)
        run.step()
        if frozen:
            torch._foreach_copy_(held, before)


def zipnn_size(checkpoint: Path, earlier: Path | None) -> int:
    from zipnn import ZipNN

    coder = ZipNN(bytearray_dtype="bfloat16", threads=2, delta_compressed_type="byte" if earlier else 0)
    bases = [tensor.read() for tensor in tensors_in(earlier)] if earlier else itertools.repeat(None)
    pairs = zip(tensors_in(checkpoint), bases, strict=False)
    return sum(len(coder.compress(tensor.read(), delta_second_data=base)) for tensor, base in pairs)


def zstd_size(checkpoint: Path, earlier: Path | None) -> int:
    patch = [f"--patch-from={earlier}/model.safetensors"] if earlier else []
    return len(subprocess.check_output(["zstd", "-qq", "--stdout", *patch, checkpoint / "model.safetensors"]))


class SeriesBench:
    """Measures in threads while training goes on. Milepost has one thread, since it must take a series in order."""

    def __init__(self, device: str) -> None:
        self._transfer = Transfer("cuda" if device == "cuda" else "cpu", 4)
        self._in_order, self._peers = ThreadPoolExecutor(1), ThreadPoolExecutor(6)
        self.series: dict[str, tuple[int, Sizes]] = {}

    def add(self, name: str, checkpoint: Path, earlier: Path | None, has_peers: bool) -> None:
        _, sizes = self.series.setdefault(name, (size_of(checkpoint), {}))
        for label, deltas in (("Milepost with deltas", True), ("Without", False)):
            sizes.setdefault(label, []).append(self._in_order.submit(self._archive, checkpoint, deltas))
        for label, peer in (
            (("ZipNN's delta mode", zipnn_size), ("`zstd --patch-from`", zstd_size)) if has_peers else ()
        ):
            sizes.setdefault(label, []).append(self._peers.submit(peer, checkpoint, earlier))
        if not has_peers:
            self._in_order.submit(shutil.rmtree, checkpoint)

    def _archive(self, checkpoint: Path, deltas: bool) -> int:
        store = checkpoint.parent.with_name(f"{checkpoint.parent.name}-{deltas}")
        catalog = open_catalog(str(store))
        manifest = archive_path(checkpoint, catalog, self._transfer, "auto", deltas=deltas).manifest
        self._transfer.verify(catalog, manifest)
        if not deltas:
            shutil.rmtree(store)
        return manifest.stored_bytes


def save(tensors: dict[str, torch.Tensor], checkpoint: Path) -> Path:
    checkpoint.mkdir(parents=True)
    save_file(tensors, checkpoint / "model.safetensors")
    return checkpoint


def measure(bench: SeriesBench, root: Path, size: Size, count: int, fewer_steps: int) -> None:
    run = Run("dense", 0, size)
    train(run, size.steps_before, _PRETRAINING_RATE, 1, warm_up=size.steps_before // 10)
    print(f"{sum(map(torch.numel, run.masters)) / 1e6:.0f}M parameters, loss {run.loss.item():.2f}", flush=True)
    torch.save(run.state(), start := root / "start.pt")
    names = [name for name, _ in run.model.named_parameters()]
    last_layer = min(n for n, name in enumerate(names) if name.startswith(f"layers.{size.layers - 1}."))
    for number, (name, kind) in enumerate(KINDS.items()):
        run.load(start)
        earlier = None
        for step in range(1, count + 1):
            if earlier:
                train(run, max(1, kind.steps // fewer_steps), kind.rate, 1 + step, 0 if kind.trains_all else last_layer)
            weights = {f"model.{key}": tensor for key, tensor in run.model.state_dict().items()}
            bench.add(name, checkpoint := save(weights, root / f"{number}/step-{step}"), earlier, has_peers=True)
            earlier = checkpoint
            if kind.has_optimizer:
                for key, master in zip(names, run.masters, strict=True):
                    moments = {f"{m}.{key}": run.optimizer.state[master][m] for m in ("exp_avg", "exp_avg_sq")}
                    weights |= {f"master.{key}": master, **moments}
                bench.add(
                    f"{name}, with the optimizer's state", save(weights, root / f"whole/step-{step}"), None, False
                )
        print(f"{name}: trained", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.series", description=__doc__)
    parser.add_argument("--dir", type=Path, default="/dev/shm", help="needs 50 GB")
    parser.add_argument("--quick", action="store_true", help="a tiny model and four checkpoints, for a CPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEVICE, help="what compresses the archives")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as root:
        bench = SeriesBench(options.device)
        measure(bench, Path(root), *((QUICK, 4, 20) if options.quick else (FULL, 20, 1)))
        lines = []
        for name, (original, futures) in bench.series.items():
            sizes = {label: [future.result() for future in of_one] for label, of_one in futures.items()}
            print(json.dumps({"series": name, "originalBytes": original, "storedBytes": sizes}), flush=True)
            ratios = (
                f"{original / stored[1]:.2f}; {original * len(stored) / sum(stored):.2f}" for stored in sizes.values()
            )
            lines.append([name, *ratios, *[""] * (4 - len(sizes))])
    print(markdown(["Ratio of the second; of the series", *next(iter(bench.series.values()))[1]], lines))


if __name__ == "__main__":
    main()
