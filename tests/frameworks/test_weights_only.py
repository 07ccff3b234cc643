"""keepWeights on what the real frameworks write: all optimizer state goes, and all else comes back exactly."""

import importlib.util
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from support import trainer_server
from support.optimizers import held, tier

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
# The ranks, and the part of each name that marks what must go.
CASES = {
    "plain_trainer": (1, "optimizer.pt"),
    "trainer_with_fsdp": (2, "optimizer_0/"),
    "trainer_with_deepspeed": (2, "_optim_states.pt"),
    "trainer_zero_1": (2, "_optim_states.pt"),
    "trainer_zero_2": (2, "_optim_states.pt"),
    "trainer_zero_3_gathered": (2, "_optim_states.pt"),
    "trainer_zero_3": (2, "optimizer_state_dict.optimizer_state_dict."),
    "deepspeed_zero_0": (2, ":optimizer."),
    "deepspeed_zero_1": (2, "_optim_states.pt"),
    "deepspeed_zero_2": (2, "_optim_states.pt"),
    "deepspeed_zero_3": (2, "optimizer_state_dict.optimizer_state_dict."),
    "with_accelerate": (1, "optimizer.bin"),
    "with_lightning": (1, ":optimizer_states."),
    "lightning_with_shards": (2, ":optimizer_0."),
    "with_dcp": (2, ":optimizer."),
    "megatron_legacy": (2, ":optimizer."),
    "megatron_torch_dist": (2, ":optimizer."),
    "like_verl": (2, "optim"),
    "with_orbax": (1, None),
}


@pytest.fixture(scope="module")
def trainers():
    with trainer_server.start("mixed_trainers.py") as server:
        yield server


def leaves(value, name):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, f"{name}{key}.")
    elif isinstance(value, torch.Tensor):
        tensor = getattr(value, "_local_tensor", value)
        yield name, (tensor.dtype, tensor.shape, tensor.tolist())


def contents_of(root):
    """Each tensor as plain PyTorch loads it, and the bytes of every other file."""
    found = {}
    for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
        name = f"{path.relative_to(root)}:"
        if path.name == ".metadata":
            described = dcp.FileSystemReader(path.parent).read_metadata().state_dict_metadata.items()
            state = {key: torch.empty(d.size, dtype=d.properties.dtype) for key, d in described if hasattr(d, "size")}
            dcp.load(state, checkpoint_id=path.parent, no_dist=True)
            found |= leaves(state, name)
        elif path.suffix in (".pt", ".ckpt", ".bin") and path.name != "training_args.bin":
            found |= leaves(torch.load(path, weights_only=False), name)
        elif path.suffix == ".safetensors":
            found |= leaves(safetensors.torch.load_file(path), name)
        elif path.is_file() and path.suffix != ".distcp":
            found[name] = path.read_bytes()
    return found


@pytest.mark.parametrize("name", CASES)
def test_only_the_optimizers_state_goes(cli, run, trainers, name):
    (ranks, mark), source = CASES[name], run.root / "checkpoints"
    if name == "with_orbax" and not importlib.util.find_spec("orbax"):
        pytest.skip("needs the extra dev-orbax")
    source.mkdir()
    run.policy(source={"path": source.name}, whole=None)
    request = {"directory": str(source), "policy": str(run.file), "report": str(run.root / "report"), "steps": 8}
    trainer_server.train(trainers, name, ranks, request)
    run.policy(source={"path": source.name}, whole=None, far=tier("far", {"last": 1}, {"everySteps": 2}))
    warnings = run.sync()["warnings"]
    if mark is None:
        assert held(run, "far")[1] == [] and "the tensors in its files cannot be found" in warnings[0]
        return
    assert warnings == [] and 2 in held(run, "far")[1] and 2 not in held(run, "far")[0]
    picked = "--name", next(archive["name"] for archive in cli("list", run.root / "far") if archive["step"] == 2)
    whole, weights = (
        Path(cli("restore", run.root / t, run.root / f"from-{t}", *picked)["path"]) for t in ("whole", "far")
    )
    before, after = contents_of(whole), contents_of(weights)
    assert any("exp_avg_sq" in key for key in before) and not any("exp_avg" in key for key in after)
    assert after == {key: value for key, value in before.items() if mark not in key}
    if "zero_3" in name and "gathered" not in name:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as gather

        def gathered(path):
            return dict(leaves(gather(path, None) if "trainer" in name else gather(path.parent, path.name), ""))

        assert gathered(weights) == gathered(whole) != {}
