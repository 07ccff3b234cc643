"""Measures a store of very many checkpoints, and a checkpoint of very many tensors. Each prints JSON.

python -m benchmarks.inventories many BUCKET COUNT
python -m benchmarks.inventories wide DIRECTORY
"""

import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.bench import write_policy
from benchmarks.measure import run_module
from milepost.cli.options import open_catalog
from milepost.format import keys
from milepost.inventory.scanner import InventoryScanner
from milepost.lanes import run_lanes
from milepost.planner.plan import make_plan
from milepost.policy.loading import load_policy
from milepost.policy.resolver import resolve
from milepost.repository.catalog import StatusRecord
from milepost.stores.s3 import S3Store

KEEP = {"last": 10, "everySteps": 100, "daily": 14, "within": "7d"}
FILES, TENSORS = 4096, 100_000


def many(bucket: str, count: int) -> dict[str, Any]:
    """Measures a large store, made of copies of one manifest and receipt, since a scan reads nothing else."""
    with tempfile.TemporaryDirectory() as name:
        home, url = Path(name), f"s3://{bucket}/run"
        save_file({"weight": np.ones(1000, np.float32)}, home / "step-1.safetensors")
        run_module("milepost", "archive", home / "step-1.safetensors", url, "--json")
        catalog, now = open_catalog(url), time.time()
        [original] = (copy.manifest for copy in catalog.scan().copies.values())
        catalog.store.delete([keys.manifest(original.checkpoint.id)])

        def add(_: int, number: int) -> None:
            at, step = now - 1800 * (count - number), 100 * number
            facts = {"id": f"{number:016x}", "name": f"step-{step}", "step": step, "saved_at": at, "seen_until": at}
            manifest = original.replace(checkpoint=original.checkpoint.replace(**facts))
            catalog.store.put(keys.manifest(manifest.checkpoint.id), manifest.sealed())
            catalog.store.put(
                keys.receipt(manifest.checkpoint.id, manifest.copy_id, True), StatusRecord(at=at).sealed()
            )

        run_lanes(8, range(1, count + 1), add)
        (home / "source").mkdir()
        tier = {"name": "durable", "s3": {"bucket": bucket, "prefix": "run"}, "keep": KEEP}
        policy = write_policy(home, {"source": {"path": "source"}, "tiers": [tier]})
        return _scan_and_plan(InventoryScanner(resolve(load_policy(policy), home, {}, {})))


def _scan_and_plan(scanner: InventoryScanner) -> dict[str, Any]:
    requests = Counter[str]()
    store = scanner.tiers.catalogs["durable"].store
    assert isinstance(store, S3Store)
    store.connection().client.meta.events.register("before-call.s3", lambda model, **_: requests.update([model.name]))
    figures: dict[str, Any] = {}
    for scan in ("first", "repeated"):
        requests.clear()
        start = time.perf_counter()
        tiers = scanner.tiers.scan()
        figures[scan] = {"seconds": round(time.perf_counter() - start, 2), "requests": dict(requests)}
    plans = []
    for _ in range(5):
        start = time.perf_counter()
        plan = make_plan(scanner.spec, scanner.scan(tiers), time.time())
        plans.append(time.perf_counter() - start)
    return figures | {"planSeconds": round(median(plans), 2), "decisions": len(plan.decisions)}


def wide(home: Path) -> dict[str, Any]:
    """Measures a real DCP checkpoint of very many tensors. The values are random, so the ratio says nothing."""
    import torch
    import torch.distributed.checkpoint as dcp

    state, source = {f"layers.{number}.weight": torch.randn(2048) for number in range(TENSORS)}, home / "step-1"
    dcp.save(state, storage_writer=dcp.FileSystemWriter(source, thread_count=FILES), no_dist=True)
    figures: dict[str, Any] = {"files": len(list(source.iterdir()))}
    for name, arguments in (("archive", (source, home / "store")), ("restore", (home / "store", home / "back"))):
        run = run_module("milepost", name, *arguments, "--device=cpu", "--json")
        figures[name] = {"seconds": round(run.wall, 1), "hostMiB": run.host_bytes >> 20}
    if any(path.read_bytes() != (home / "back/step-1" / path.name).read_bytes() for path in source.iterdir()):
        raise SystemExit("the restored checkpoint differs")
    [manifest] = (home / "store/manifests").iterdir()
    return figures | {"originalBytes": run.result["originalBytes"], "manifestBytes": manifest.stat().st_size}


if __name__ == "__main__":
    print(json.dumps(many(sys.argv[2], int(sys.argv[3])) if sys.argv[1] == "many" else wide(Path(sys.argv[2]))))
