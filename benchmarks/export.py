"""Times `milepost export` beside zero_to_fp32.py and DCP's consolidation, and checks that their results are the same.

    python -m benchmarks.export DIR [--gigabytes 1 10] [--ranks 8]

The state is a Llama's fp32 weights and two moments of random values, written one rank at a time so that it need not fit
in memory. DIR needs three times the largest size, and DCP's consolidation needs that size in memory.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from milepost.stores.files import drop_from_page_cache, opened
from milepost.units import format_bytes, format_table

Shapes = dict[str, torch.Size]
VOCABULARY, BYTES_PER_PARAMETER = 32000, 12
# A fork's peak memory starts at its parent's, so a small process starts each command and reports on it.
LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
wall, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024]))
"""
ONLY_THE_MODEL = """
import sys, torch
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
torch.save(_load_state_dict_from_keys("model", checkpoint_id=sys.argv[1]), sys.argv[2])
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_bytes: int


def llama(gigabytes: float) -> tuple[Shapes, dict[str, object]]:
    """The smallest Llama of its width whose state has this size."""
    width = 2048 if gigabytes >= 5 else 512
    inner, attention = width * 11 // 4, dict.fromkeys((f"self_attn.{part}_proj" for part in "qkvo"), (width, width))
    layer = attention | {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner), "input_layernorm": (width,), "post_attention_layernorm": (width,)}
    left = gigabytes * 1e9 / BYTES_PER_PARAMETER - 2 * VOCABULARY * width
    layers = max(1, math.ceil(left / sum(map(math.prod, layer.values()))))
    shapes = {"model.embed_tokens": (VOCABULARY, width)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= {"model.norm": (width,), "lm_head": (VOCABULARY, width)}
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_attention_heads": width // 128, "tie_word_embeddings": False}
    return {f"{name}.weight": torch.Size(shape) for name, shape in shapes.items()}, config


def values(kind: str, *shape: int) -> torch.Tensor:
    tensor = torch.empty(shape).normal_(0, 0.02 if kind == "weight" else 1e-4)
    return tensor.square_() if kind == "exp_avg_sq" else tensor


def write_zero_3(directory: Path, shapes: Shapes, ranks: int) -> None:
    """DeepSpeed's files, with the keys that zero_to_fp32.py reads."""
    (tag := directory / "global_step1").mkdir(parents=True)
    (directory / "latest").write_text(tag.name)
    length = sum(math.ceil(shape.numel() / ranks) for shape in shapes.values())
    for rank in range(ranks):
        module = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
        model = {"module": module, "buffer_names": [], "param_shapes": [shapes], "shared_params": {}}
        torch.save(model, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        moments = {"state": {0: {kind: values(kind, length) for kind in ("exp_avg", "exp_avg_sq")}}}
        state = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": moments}
        state["fp32_flat_groups"] = [values("weight", length)]
        torch.save({"optimizer_state_dict": state}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def write_dcp(directory: Path, shapes: Shapes, ranks: int) -> None:
    """FSDP's shards, through DCP's own planning and writer."""

    class Planner(DefaultSavePlanner):
        def resolve_data(self, item: WriteItem) -> torch.Tensor:
            return values(item.index.fqn.rpartition(".")[2], *item.tensor_data.chunk.sizes)

    def item(name: str, shape: torch.Size, rank: int) -> WriteItem:
        rows = math.ceil(shape[0] / ranks)
        corner = torch.Size([rank * rows, *[0] * len(shape[1:])])
        chunk = ChunkStorageMetadata(corner, torch.Size([min(rows, shape[0] - rank * rows), *shape[1:]]))
        data = TensorWriteData(chunk, TensorProperties(torch.float32), shape)
        return WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data)

    keys = {("model", name): shape for name, shape in shapes.items()}
    keys |= {("optimizer", "state", n, kind): s for n, s in shapes.items() for kind in ("exp_avg", "exp_avg_sq")}
    (writer := FileSystemWriter(directory)).set_up_storage_writer(True)
    own = ([item(".".join(key), shape, rank) for key, shape in keys.items()] for rank in range(ranks))
    plans, metadata = create_default_global_save_plan([writer.prepare_local_plan(SavePlan(items)) for items in own])
    metadata.planner_data = {".".join(key): key for key in keys}
    writer.finish(metadata, [writer.write_data(plan, Planner()).wait() for plan in writer.prepare_global_plan(plans)])


def measure(source: Path, *arguments: object) -> Cost:
    """Runs Python with these arguments, once what it reads has left the page cache."""
    for path in filter(Path.is_file, source.rglob("*")):
        with opened(path, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)
            drop_from_page_cache(descriptor)
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"DS_ACCELERATOR": "cpu"})
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    return Cost(*json.loads(result.stdout))


def tensors_in(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if path.is_file():
        yield from torch.load(path, mmap=True)["model"].items()
    for file in path.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            yield from ((name, tensors.get_tensor(name)) for name in tensors.keys())  # noqa: SIM118


def check_same(ours: Path, theirs: Path) -> None:
    files = json.loads((ours / "model.safetensors.index.json").read_text())["weight_map"]
    for name, expected in tensors_in(theirs):
        with safe_open(ours / files.pop(name), "pt") as tensors:
            if not torch.equal(tensors.get_tensor(name).view(torch.int32), expected.view(torch.int32)):
                raise SystemExit(f"{name} differs from {theirs}")
    if files:
        raise SystemExit(f"{theirs} lacks {min(files)}")


def copying_seconds(file: Path) -> float:
    """How long the disk takes to read and durably write a file of the model's size, which no export can beat."""
    with opened(file, os.O_RDONLY) as descriptor:
        drop_from_page_cache(descriptor)
    start = time.perf_counter()
    with opened(shutil.copyfile(file, copy := file.with_name("copy")), os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
    seconds = time.perf_counter() - start
    copy.unlink()
    return seconds


def compare(work: Path, gigabytes: float, ranks: int, write: Callable[[Path, Shapes, int], None]) -> list[list[str]]:
    raw, store, ours, theirs = work / "step-1", work / "store", work / "ours", work / "theirs"
    shapes, config = llama(gigabytes)
    write(raw, shapes, ranks)
    (raw / "config.json").write_text(json.dumps(config))
    size = sum(path.stat().st_size for path in raw.rglob("*"))
    measure(store, "-m", "milepost", "archive", raw, store, "--device=cpu", "--force")
    costs = {"milepost export": measure(store, "-m", "milepost", "export", store, ours)}
    costs["with --dtype bfloat16"] = measure(store, "-m", "milepost", "export", store, theirs, "--dtype=bfloat16")
    shutil.rmtree(theirs)
    shutil.rmtree(store)
    if write is write_zero_3:
        script = Path(find_spec("deepspeed").origin).parent / "utils/zero_to_fp32.py"
        # With -P, the modules beside the script do not hide those of the standard library.
        peers = {"zero_to_fp32.py": ("-P", script, raw, theirs, "--safe_serialization")}
    else:
        peers = {"dcp_to_torch_save": ("-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", raw, theirs)}
        peers["DCP, the model's keys alone"] = "-c", ONLY_THE_MODEL, raw, theirs
    for name, arguments in peers.items():
        costs[name] = measure(raw, *arguments)
        check_same(ours, theirs)
        shutil.rmtree(theirs) if theirs.is_dir() else theirs.unlink()
    state, own = f"{'ZeRO-3' if write is write_zero_3 else 'DCP'}, {format_bytes(size)}", costs["milepost export"]
    rows = [
        [state, name, f"{wall:.1f}", f"{cpu:.1f}", format_bytes(peak), f"{own.wall / wall:.2f}", f"{own.cpu / cpu:.2f}"]
        for name, (wall, cpu, peak) in costs.items()
    ]
    copying = sum(map(copying_seconds, [*ours.glob("*.safetensors")]))
    return [*rows, [state, "copying the result, with fsync", f"{copying:.1f}", *"----"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10], help="the sizes of the state")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--only", choices=("zero", "dcp"))
    options = parser.parse_args()
    header = ["STATE", "COMMAND", "WALL S", "CPU S", "PEAK MEMORY", "EXPORT'S SHARE OF WALL", "OF CPU"]
    torch.manual_seed(0)
    for gigabytes in options.gigabytes:
        for name, write in {"zero": write_zero_3, "dcp": write_dcp}.items():
            if options.only in (None, name):
                (work := options.directory / "export-benchmark").mkdir(parents=True)
                try:
                    rows = compare(work, gigabytes, options.ranks, write)
                finally:
                    shutil.rmtree(work)
                print(*format_table([header, *rows]), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
