"""write.py DIR: write golden archives of the current format, with every algorithm, on a machine with a GPU.

Run it once for a new format version or feature. Archives that are committed are never written again.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.files import snapshot

WRITERS = [("cuda", algorithm) for algorithm in ("deflate", "zstd", "ans", "none")]
WRITERS += [("cpu", algorithm) for algorithm in ("deflate", "zstd")]


def write_checkpoint(root):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(260, 260), torch.nn.Tanh(), torch.nn.Linear(260, 12))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(50):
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


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="golden-") as scratch:
        checkpoint = Path(scratch, "step-50")
        write_checkpoint(checkpoint)
        for device, algorithm in WRITERS:
            store = target / f"{device}-{algorithm}"
            options = ["--device", device, "--algorithm", algorithm]
            subprocess.run([sys.executable, "-m", "milepost", "archive", checkpoint, store, *options], check=True)
            subprocess.run([sys.executable, "-m", "milepost", "pin", store], check=True)
        (target / "expected.json").write_text(json.dumps(snapshot(checkpoint), indent=1, sort_keys=True) + "\n")
