"""Trains on from a compact checkpoint and from the exact one, to see whether the loss can tell them apart.

Each model and seed is a process. It trains in mixed precision, saves, and has a policy with `keepCompact` archive the
save. It then restores each archive, and trains on from it with the same batches:

- `exact`, twice. The two differ only if the device's sums are not ordered.
- `nudged`: the exact state with one bit of each master changed at random, which is the least that any change can do.
- `reshuffled`: the exact state with other batches, as after a resume that does not restore the data loader.
- Each setting of `compact`.
- `dropped`: the moments are set to zero. This control shows that the experiment can see harm.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.small_model import DEVICE, EVALUATIONS, Run, Size

SETTINGS = {"7 and 23 bits": {}, "3 and 15 bits": {"momentBits": 3, "masterBits": 15}}
VARIANTS = ("exact", "exact again", "nudged", *SETTINGS, "reshuffled", "dropped")
MODELS = ("dense", "moe")
FULL, QUICK = Size(6, 512, 16, 256, 1000, 200), Size(2, 128, 4, 64, 60, 20)


def _scratch() -> str | None:
    """tmpfs if it has room, so that no process waits for a disk."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 24 << 30 else None


def _milepost(*arguments: object) -> Any:
    command = [sys.executable, "-m", "milepost", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def archive(run: Run, root: Path, coder: str) -> tuple[dict[str, Path], dict[str, float]]:
    """Saves, syncs and restores. Returns the restored file and the ratio of the exact archive and each compact one."""
    (source := root / "source").mkdir()
    for step in (1, 2):  # The latest is never made compact, so there must be a later save.
        torch.save(run.state(), source / f"step-{step}.pt")
        run.train(run.batches(step, EVALUATIONS), warm_up=1)
    compact = [{"keep": {"last": 1}, "keepCompact": {"last": 2}, "compact": bits} for bits in SETTINGS.values()]
    tiers = [{"name": f"t{n}", "path": f"t{n}", **rules} for n, rules in enumerate([{}, *compact])]
    spec = {"source": {"path": "source", "settle": "0s"}, "tiers": tiers}
    policy = {"apiVersion": "milepost.dev/v1alpha1", "kind": "CheckpointPolicy", "metadata": {"name": "run"}}
    (root / "policy.yaml").write_text(json.dumps(policy | {"spec": spec}))
    _milepost("sync", "-f", root / "policy.yaml", "--device", coder, "--threads", 3)
    files, ratios = {}, {}
    for number, name in enumerate(("exact", *SETTINGS)):
        found = _milepost("restore", root / f"t{number}", root / f"from-{number}", "--step", 1, "--device", "cpu")
        assert found["exact"] == (name == "exact"), found
        files[name], ratios[name] = Path(found["path"]), found["originalBytes"] / found["storedBytes"]
    return files, ratios


def experiment(kind: str, seed: int, size: Size, coder: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    began, run = time.monotonic(), Run(kind, seed, size)
    before = run.train(run.batches(10 + seed, size.steps_before), warm_up=size.steps_before // 10)["training"]
    start, curves, ends = run.flat_masters(), {}, {}
    print(f"{kind} {seed}: loss {before[0]:.3f} to {before[-1]:.3f} by {time.monotonic() - began:.0f} s", flush=True)
    with tempfile.TemporaryDirectory(dir=_scratch()) as root:
        files, ratios = archive(run, Path(root), coder)
        print(f"{kind} {seed}: ratios {ratios} by {time.monotonic() - began:.0f} s", flush=True)
        for variant in VARIANTS:
            run.load(files.get(variant, files["exact"]))
            for master in run.masters:
                if variant == "nudged":
                    master.view(torch.int32).bitwise_xor_(torch.randint_like(master, 2, dtype=torch.int32))
                for value in run.optimizer.state[master].values() if variant == "dropped" else ():
                    value.zero_()
            data_seed = (200 if variant == "reshuffled" else 100) + seed
            curves[variant], ends[variant] = run.train(run.batches(data_seed, size.steps_after)), run.flat_masters()
            drift = ((ends[variant] - ends["exact"]).norm() / (ends["exact"] - start).norm()).item()
            curves[variant] |= {"drift": drift}
            print(
                f"{kind} {seed}: {variant}: held out {curves[variant]['heldOut'][-1]:.4f}, drift {drift:.4f}",
                flush=True,
            )
    return {"model": kind, "seed": seed, "parameters": len(start), "ratios": ratios, "before": before, "after": curves}


def _differences(result: dict[str, Any], variant: str, curve: str) -> list[float]:
    return [a - b for a, b in zip(result["after"][variant][curve], result["after"]["exact"][curve], strict=True)]


def table(results: list[dict[str, Any]]) -> str:
    """For each model and variant, its differences from the exact run, over all seeds."""
    head = "| Model | Resumed from | Ratio | Final held-out loss, less the exact run's | Largest gap | Drift |"
    lines = [head, "|---|---|--:|--:|--:|--:|"]
    for kind in MODELS:
        runs = [result for result in results if result["model"] == kind]
        for variant in VARIANTS if runs else ():
            ratios = [run["ratios"][variant] for run in runs if variant in run["ratios"]]
            finals = ", ".join(f"{_differences(run, variant, 'heldOut')[-1]:+.4f}" for run in runs)
            gap = max(abs(one) for run in runs for one in _differences(run, variant, "heldOut"))
            drift = statistics.mean(run["after"][variant]["drift"] for run in runs)
            ratio = f"{statistics.mean(ratios):.2f}" if ratios else ""
            lines.append(f"| {kind} | {variant} | {ratio} | {finals} | {gap:.4f} | {drift:.3f} |")
    return "\n".join(lines)


def plot(results: list[dict[str, Any]], path: Path) -> None:
    """The held-out loss of each run, and below it the difference from the exact run with the same seed."""
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    colours = dict(
        zip(VARIANTS, ("black", "dimgray", "darkgray", "tab:blue", "tab:orange", "tan", "tab:red"), strict=True)
    )
    figure, axes = pyplot.subplots(2, len(MODELS), figsize=(10, 6.5), sharex=True, layout="constrained")
    for result in results:
        losses, gaps = axes[:, MODELS.index(result["model"])]
        losses.set(title=f"{result['model']}, {result['parameters'] / 1e6:.1f}M parameters", ylabel="held-out loss")
        gaps.set(xlabel="steps since the checkpoint", ylabel="less the exact run's")
        gaps.set_yscale("symlog", linthresh=1e-3)
        for variant, curves in result["after"].items():
            steps = [n * len(curves["training"]) // EVALUATIONS for n in range(len(curves["heldOut"]))]
            label = variant if result is results[0] else None
            losses.plot(steps, curves["heldOut"], color=colours[variant], linewidth=0.9, label=label)
            gaps.plot(steps, _differences(result, variant, "heldOut"), color=colours[variant], linewidth=0.9)
    figure.legend(loc="outside lower center", ncols=len(VARIANTS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the JSON, the table and the SVG")
    parser.add_argument("--quick", action="store_true", help="tiny models and one seed, for a CPU")
    parser.add_argument("--steps", type=int, nargs=2, metavar=("BEFORE", "AFTER"), help="around the checkpoint")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="what compresses the archives")
    arguments = parser.parse_args()
    size, seeds = (QUICK, 1) if arguments.quick else (FULL, 3)
    size = Size(*size[:4], *arguments.steps or size[4:])
    arguments.out.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    facts, results = (
        {"device": device, "coder": arguments.device, "torch": torch.__version__, "size": size._asdict()},
        [],
    )
    jobs = [(kind, seed, size, arguments.device) for kind in MODELS for seed in range(seeds)]
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        for done in as_completed([pool.submit(experiment, *job) for job in jobs]):
            results = sorted([*results, done.result()], key=lambda result: (result["model"], result["seed"]))
            (arguments.out / "compact-training.json").write_text(json.dumps(facts | {"results": results}))
    (arguments.out / "compact-training.md").write_text(summary := f"{facts}\n\n{table(results)}\n")
    print(summary, flush=True)
    plot(results, arguments.out / "compact-training.svg")


if __name__ == "__main__":
    main()
