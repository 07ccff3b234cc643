"""write.py DIR: write golden archives of the current format, with every algorithm, on a machine with a GPU.

With --weights-only or --compact it writes one of what `keepWeights` or `keepCompact` leaves, and with --two-sources
a store that a second cluster has taken over. Those need no GPU.
With --deltas it writes archives that borrow from deleted ones, on CPUs.
Run it once for a new format version or feature. Archives that are committed are never written again.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.files import snapshot
from support.policies import policy_document

WRITERS = [("cuda", algorithm) for algorithm in ("deflate", "zstd", "ans", "none")]
WRITERS += [("cpu", algorithm) for algorithm in ("deflate", "zstd")]


def write_checkpoint(root, steps=50):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(260, 260), torch.nn.Tanh(), torch.nn.Linear(260, 12))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        inputs = torch.randn(32, 260)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :12].sin()).square().mean().backward()
        optimizer.step()
    head = model[2].weight.detach()
    (root / "empty directory").mkdir(parents=True)
    save_file({name: tensor.bfloat16() for name, tensor in model.state_dict().items()}, root / "model.safetensors")
    torch.save(optimizer.state[model[2].weight], root / "optimizer.pt")
    torch.save(
        {"double": head[:4].double(), "half": head.half()}, root / "legacy.pt", _use_new_zipfile_serialization=False
    )
    dcp.save({"head": head[:4].clone(), "fp8": head.to(torch.float8_e4m3fn)}, checkpoint_id=root / "dcp")
    moment = optimizer.state[model[0].weight]["exp_avg_sq"].clone()
    moment[100:] = 0
    copies = {"master": model[0].weight.detach()[:32].flatten().clone(), "weights": model[0].weight.detach().bfloat16()}
    torch.save(copies | {"exp_avg_sq": moment, "ones": torch.ones(70_001)}, root / "mixed.pt")
    (root / "notes é.txt").write_text("A golden archive.\n" * 100)
    (root / "empty").touch(0o600)
    os.symlink("model.safetensors", root / "link")


def milepost(*arguments):
    subprocess.run([sys.executable, "-m", "milepost", *arguments], check=True)


def expect(target, checkpoint):
    (target / "expected.json").write_text(json.dumps(snapshot(checkpoint), indent=1, sort_keys=True) + "\n")


def write_whole(target, checkpoint):
    for device, algorithm in WRITERS:
        store = target / f"{device}-{algorithm}"
        milepost("archive", checkpoint, store, "--device", device, "--algorithm", algorithm)
        milepost("pin", store)
    expect(target, checkpoint)


def write_deltas(target, checkpoint):
    """The last archive has differences of its own, and tensors that are unchanged since a difference or a residual."""
    series = [checkpoint.with_name("step-48"), checkpoint.with_name("step-49"), checkpoint]
    shutil.rmtree(checkpoint)  # It must be the last to be saved.
    for path, steps in zip(series, (49, 50, 50), strict=True):
        write_checkpoint(path, steps)
    shutil.copy(series[0] / "model.safetensors", series[1])
    for number, path in enumerate(series):
        torch.save({"weight": torch.linspace(1, 2, 20_001) + number * 1e-5}, path / "full.pt")
    for device, algorithm in [("cpu", "zstd"), ("cpu", "deflate")]:
        store = target / f"{device}-{algorithm}"
        for path in series:
            milepost("archive", path, store, "--deltas", "--device", device, "--algorithm", algorithm)
        for step in (48, 49):
            milepost("delete", store, f"--step={step}")
        milepost("pin", store)
    expect(target, checkpoint)


def write_two_sources(target, scratch):
    def in_cluster(uid, *arguments, step=None):
        tier = {"name": "far", "path": "store", "keep": {"last": 1}, "undo": "24h"}
        policy = policy_document({"source": {"path": uid, "settle": "0s"}, "tiers": [tier]})
        (file := scratch / f"{uid}.json").write_text(json.dumps(policy | {"metadata": {"name": "run", "uid": uid}}))
        if step:
            (scratch / uid).mkdir(exist_ok=True)
            save_file({"w": torch.full([8], float(step))}, scratch / uid / f"step-{step}.safetensors")
        milepost(*arguments, "-f", file)

    in_cluster("a", "sync", step=1)
    for command in ("pin", "unpin", "pin"):
        in_cluster("a", command)
    for step in (2, 3):
        in_cluster("a", "sync", step=step)
    in_cluster("b", "resume")
    in_cluster("a", "sync", step=4)
    in_cluster("b", "sync", step=10)
    shutil.copytree(scratch / "store", target / "store")


def write_weights_only(target, checkpoint):
    shutil.rmtree(checkpoint / "dcp")
    (checkpoint / "mixed.pt").unlink()
    write_reduced(target, checkpoint, {"keepWeights": {"last": 2}})


def write_compact(target, checkpoint):
    moments = torch.load(checkpoint / "optimizer.pt")
    master = torch.load(checkpoint / "mixed.pt")["master"]
    shutil.rmtree(checkpoint)
    checkpoint.mkdir()
    save_file({"w": master.bfloat16()}, checkpoint / "model.safetensors")
    torch.save({"fp32_from_fp16_params": [master], "state": moments}, checkpoint / "optimizer.pt")
    dcp.save({"optimizer": moments}, checkpoint_id=checkpoint / "dcp")
    write_reduced(target, checkpoint, {"keepCompact": {"last": 2}, "compact": {"momentBits": 3, "masterBits": 15}})


def write_reduced(target, checkpoint, rules):
    """The latest checkpoint always stays whole, so another comes after it for a while."""
    store, later, policy = target / "cpu-zstd", checkpoint.with_name("step-51.pt"), checkpoint.with_name("policy.json")
    torch.save({}, later)
    for path in (checkpoint, later):
        milepost("archive", path, store, "--device=cpu")
    tier = {"name": "golden", "path": str(store), "keep": {"last": 1}, **rules}
    policy.write_text(json.dumps(policy_document({"tiers": [tier]})))
    milepost("sync", "--file", policy, "--device=cpu")
    milepost("delete", store, "--step=51")
    milepost("pin", store, "--step=50")
    milepost("restore", store, checkpoint.with_name("restored"), "--step=50")
    expect(target, checkpoint.with_name("restored") / checkpoint.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="golden-") as scratch:
        if "--two-sources" in sys.argv:
            write_two_sources(Path(sys.argv[1]).absolute(), Path(scratch))
        else:
            write_checkpoint(Path(scratch, "step-50"))
            write = write_weights_only if "--weights-only" in sys.argv else write_whole
            write = write_compact if "--compact" in sys.argv else write
            write = write_deltas if "--deltas" in sys.argv else write
            write(Path(sys.argv[1]).absolute(), Path(scratch, "step-50"))
