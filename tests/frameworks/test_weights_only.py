"""keepWeights and keepCompact on what the real frameworks write. Only optimizer state goes, or is rounded."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from support import trainer_server
from support.optimizers import check_crcs, compact_tier, forms, held, mantissa_bits, tier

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


# Where the masters are beside bf16 weights. ZeRO-3's are its only weights, unless it has gathered those.
ROUNDS_MASTERS = re.compile(r".*_zero_([012]|3_gathered)|megatron_.*")
MOMENT = re.compile(r"exp_avg(_sq)?\.")
MASTER = re.compile(r"fp32_(groups|flat_groups|param|from_fp16_params)|partition_of_fp32_groups")


@pytest.mark.parametrize("name", [name for name, (_, mark) in CASES.items() if mark])
def test_the_framework_resumes_from_a_compact_checkpoint(cli, run, trainers, name):
    (source := run.root / "checkpoints").mkdir()

    def train(steps):
        request = {"directory": str(source), "policy": str(run.file), "report": str(run.root / "report")}
        trainer_server.train(trainers, name, CASES[name][0], request | {"steps": steps})
        run.sync()
        facts = [json.loads(line) for line in (run.root / "report").read_text().splitlines()]
        return [fact["started"] for fact in facts if "started" in fact][-1]

    def tensors(store, step):
        archives = (archive for archive in cli("list", run.root / store) if archive["step"] == step)
        id_ = [archive["id"] for archive in archives if archive["name"] != "last.ckpt"][-1]
        path = Path(cli("restore", run.root / store, run.root / id_, "--id", id_)["path"])
        assert check_crcs(path)
        return contents_of(path)

    run.policy(source={"path": source.name}, whole=None)
    train(12)
    far = compact_tier("far", {"last": 1}, {"everySteps": 2}, momentBits=3, masterBits=15)
    run.policy({"last": 2}, source={"path": source.name}, whole=None, far=far)
    assert run.sync()["warnings"] == [] and 6 in forms(run, "far")[1]
    exact, compact = tensors("whole", 6), tensors("far", 6)
    moments, masters = ({key for key in exact if kind.search(key) and "mesh" not in key} for kind in (MOMENT, MASTER))
    rounded = dict.fromkeys(moments, 3) | dict.fromkeys(masters if ROUNDS_MASTERS.fullmatch(name) else (), 15)
    assert {key for key in exact if compact[key] != exact[key]} == rounded.keys() != set()
    assert all(mantissa_bits(torch.tensor(compact[key][2])) <= bits for key, bits in rounded.items())
    for key in masters:
        assert torch.equal(*(torch.tensor(state[key][2]).bfloat16() for state in (exact, compact)))

    if name == "deepspeed_zero_2":
        warnings = cli("export", run.root / "far", run.root / "model", "--step=6")["warnings"]
        assert any("these weights are made from those masters" in warning for warning in warnings)

    run.policy({"last": 2}, source={"path": source.name}, far=far)
    assert run("rollback", "--step=6")["exact"] is False
    assert train(8) == 6
    # A second moment is a slow average, so it shows that the optimizer has gone on from the rounded state.
    exact, resumed = tensors("whole", 8), tensors("far", 8)
    squares = [key for key in exact if "exp_avg_sq" in key and "mesh" not in key]
    for key in squares:
        torch.testing.assert_close(torch.tensor(resumed[key][2]), torch.tensor(exact[key][2]), rtol=0.07, atol=0)
    assert any(resumed[key] != exact[key] for key in squares)
