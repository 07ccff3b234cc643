"""`export` of what the real frameworks write: it equals their own converters' result, and Transformers loads it."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support import trainer_server
from support.exports import EMBEDDING, HEAD, bits, exported
from support.optimizers import held, tier

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def trainers():
    with trainer_server.start("language_models.py") as server:
        yield server


@pytest.fixture
def train(run, trainers):
    """Trains, archives the saves in `whole`, and returns the last of them."""

    def train(name, ranks):
        (source := run.root / "checkpoints").mkdir()
        request = {"directory": str(source), "policy": "", "report": "", "steps": 4}
        trainer_server.train(trainers, name, ranks, request)
        run.policy(source={"path": source.name}, whole=None, far=tier("far", {"last": 1}, {"everySteps": 2}))
        run.sync()
        return next(path for path in source.iterdir() if path.name.removesuffix(".ckpt").removesuffix(".pt")[-1] == "4")

    return train


def saved_model(path):
    return load_file(path / "model.safetensors")


def truth(path):
    return torch.load(path.parent.with_name("truth.pt"))


def zero_to_fp32(path):
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

    directory, tag = (path, None) if (path / "latest").exists() else (path.parent, path.name)
    convert(directory, out := path.parent.with_name(f"converted-{path.name}"), tag=tag)
    return torch.load(out / "pytorch_model.bin")


def with_frozen_weight(path):
    """At stage 1, zero_to_fp32.py drops a frozen weight, and its result then does not load."""
    name, module = "model.layers.0.mlp.up_proj.weight", torch.load(path / "mp_rank_00_model_states.pt")["module"]
    return zero_to_fp32(path) | {name: module[name].float()}


def merged_by_accelerate(path):
    from accelerate.utils import merge_fsdp_weights

    merge_fsdp_weights(path / "pytorch_model_fsdp_0", out := path.parent.with_name("converted"))
    return saved_model(out)


def consolidated(path):
    dcp_to_torch_save(path, out := path.parent.with_name("converted.pt"))
    return torch.load(out, weights_only=False)


def by_lightning(path):
    from lightning.fabric.utilities.load import _load_distributed_checkpoint as load

    state = (load(path) if path.is_dir() else torch.load(path))["state_dict"]
    return {name.removeprefix("net."): tensor for name, tensor in state.items() if name != "class_weights"}


def by_verl(path):
    """What verl's model merger does: it joins the local tensors of one replica's ranks, as bfloat16."""
    files = sorted(path.glob("actor/model_world_size_*"))
    ranks = [torch.load(file, weights_only=False) for file in files]
    count = ranks[0][EMBEDDING].device_mesh.mesh.shape[-1]
    return {
        name: torch.cat([rank[name]._local_tensor.bfloat16() for rank in ranks[:count]], first.placements[-1].dim)
        for name, first in ranks[0].items()
    }


BASE, FP32, BF16 = ("--config", "base"), ("--dtype", "float32"), ("--dtype", "bfloat16")
MODELS = [
    ("trainer", 1, (), saved_model),
    ("trainer_fsdp", 2, BASE, merged_by_accelerate),
    ("trainer_fsdp_full", 2, (), saved_model),
    ("trainer_zero_1", 2, FP32, zero_to_fp32),
    ("trainer_zero_2", 2, (), saved_model),
    ("trainer_zero_3", 2, (), zero_to_fp32),
    ("trainer_zero_3_gathered", 2, (), saved_model),
    ("trainer_zero_3_gathered", 2, FP32, zero_to_fp32),
    ("deepspeed_zero_0", 2, BASE, truth),
    ("deepspeed_zero_1", 2, BASE, with_frozen_weight),
    ("deepspeed_zero_2", 3, BASE, zero_to_fp32),
    ("deepspeed_zero_3", 3, BASE, zero_to_fp32),
    ("accelerate_plain", 1, BASE, truth),
    ("accelerate_fsdp", 2, BASE, merged_by_accelerate),
    ("lightning_plain", 1, BASE, by_lightning),
    ("lightning_sharded", 2, BASE, by_lightning),
    ("dcp_fsdp", 2, BASE, lambda path: consolidated(path)["app"]["model"]),
    ("wrapped", 2, BASE, truth),
    ("verl_fsdp", 3, BF16, by_verl),
    ("verl_hybrid", 4, BF16, by_verl),
    ("verl_hybrid", 4, (), truth),
    ("verl_sharded_tensors", 2, (), truth),
]


@pytest.mark.parametrize(("name", "ranks", "options", "convert"), MODELS)
def test_it_equals_the_frameworks_conversion_and_loads(cli, run, train, monkeypatch, name, ranks, options, convert):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.chdir(run.root)
    expected = convert(train(name, ranks))
    assert cli("export", "whole", "model", "--max-shard-size=10kB", *options)["kind"] == "model"
    assert torch.equal(expected.pop(HEAD, expected[EMBEDDING]), expected[EMBEDDING])
    assert bits(exported(run.root / "model")) == bits(expected)

    model, report = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert set(report["unexpected_keys"]) <= {"model.scale"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(torch.equal(tensor, expected[key].float()) for key, tensor in model.named_parameters())
    assert not torch.equal(model.lm_head.weight, saved_model(run.root / "base")[EMBEDDING])
    assert AutoTokenizer.from_pretrained("model").convert_tokens_to_ids("w7") == 7

    # The weights alone give the same model, except that ZeRO's masters go if the weights are there without them.
    assert 2 in held(run, "far")[1]
    cli("export", "whole", "from-whole", "--step=2", *options)
    cli("export", "far", "from-weights", "--step=2", *options)
    whole, weights = (exported(run.root / directory) for directory in ("from-whole", "from-weights"))
    if convert in (zero_to_fp32, with_frozen_weight) and not name.endswith("zero_3"):
        whole, weights = ({key: t.bfloat16() for key, t in state.items()} for state in (whole, weights))
    assert bits(weights) == bits(whole) != bits(expected)


def by_peft(state, root):
    import peft
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(root / "base")
    model = peft.get_peft_model(base, peft.LoraConfig.from_pretrained(root / "adapter"))
    return peft.get_peft_model_state_dict(model, model.state_dict() | state)


ADAPTERS = [
    ("lora", 1, (), lambda path: load_file(path / "adapter_model.safetensors")),
    ("lora_zero_3", 2, (), lambda path: load_file(path / "adapter_model.safetensors")),
    ("lora_zero_3", 2, FP32, lambda path: by_peft(zero_to_fp32(path), path.parents[1])),
    ("lora_fsdp", 2, ("--config", "adapter"), merged_by_accelerate),
    ("verl_lora", 2, ("--config", "adapter"), lambda path: by_peft(truth(path), path.parents[1])),
]


@pytest.mark.parametrize(("name", "ranks", "options", "convert"), ADAPTERS)
def test_an_adapter_is_what_peft_saves_and_loads(cli, run, train, monkeypatch, name, ranks, options, convert):
    import peft
    from transformers import AutoModelForCausalLM

    monkeypatch.chdir(run.root)
    expected = convert(train(name, ranks))
    if "adapter" in options:
        cli.attempt("export", "whole", "out").fails_with("adapter_config.json, which it lacks")
    assert cli("export", "whole", "out", *options)["kind"] == "adapter"
    assert bits(load_file("out/adapter_model.safetensors")) == bits(expected) and len(expected) == 9
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "out")
    loaded = peft.get_peft_model_state_dict(model)
    assert bits(loaded) == bits({key: tensor.float() for key, tensor in expected.items()})
    assert json.loads((run.root / "out/adapter_config.json").read_text())["lora_alpha"] == 7


def test_megatrons_tensors_are_joined_under_their_own_names(cli, run, train):
    expected = truth(train("megatron_dist", 2))
    result = cli("export", run.root / "whole", run.root / "out", "--config", run.root / "base")
    assert result["kind"] == "tensors" and "Megatron's own names" in result["warnings"][0]
    assert bits(exported(run.root / "out")) == bits(expected) and "config.json" not in result["files"]


def test_megatrons_legacy_slices_are_refused(cli, run, train):
    train("megatron_legacy", 2)
    store, out = run.root / "whole", run.root / "out"
    cli.attempt("export", store, out).fails_with("legacy format")
    cli.attempt("export", store, out, "--include=mp_rank_00").fails_with("tensor-parallel")
    cli.attempt("restore", store, out, "--tensors=model.*", "--include=mp_rank_00").fails_with("tensor-parallel")


def test_zero_3_is_averaged_read_in_slices_and_never_restored_as_placeholders(cli, run, train):
    import milepost.numpy

    last = train("trainer_zero_3", 2)
    states, store = [zero_to_fp32(last.with_name(f"checkpoint-{step}")) for step in (2, 4)], run.root / "whole"
    cli("export", store, run.root / "mean", "--average-last=2")
    mean = {name: ((states[0][name].double() + states[1][name]) / 2).float() for name in states[0] if name != HEAD}
    assert bits(exported(run.root / "mean")) == bits(mean)
    with milepost.numpy.open(store) as checkpoint:
        assert (checkpoint[EMBEDDING][48:53, 3] == states[1][EMBEDDING][48:53, 3].numpy()).all()
    for narrowing in ((), ("--include=*/zero_pp_rank_0_*",)):
        result = cli.attempt("restore", store, run.root / "out", "--tensors=module.*", *narrowing)
        result.fails_with("placeholder", "milepost export")


def test_restore_joins_the_ranks_files_or_refuses(cli, run, train):
    expected, store = truth(train("verl_fsdp", 3)), run.root / "whole"
    result = cli.attempt("restore", store, run.root / "out", "--tensors=*", "--include=actor/model*rank_0.pt")
    result.fails_with("sharded over ranks")
    cli("restore", store, run.root / "out", "--tensors=*", "--include=actor/model*")
    assert bits(load_file(run.root / "out/global_step_4/model.safetensors")) == bits(expected)


def test_the_safetensors_that_dcps_ranks_write_are_joined(cli, run, train):
    last = train("dcp_safetensors", 2)
    state = {name: torch.empty_like(tensor) for name, tensor in truth(last).items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(last)), no_dist=True)
    cli("archive", last, run.root / "store", "--force")
    cli("export", run.root / "store", run.root / "out")
    assert bits(exported(run.root / "out")) == bits(state) == bits(truth(last))
