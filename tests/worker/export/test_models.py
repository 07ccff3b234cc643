"""`milepost export`: finding the model, its names, casts and means. tests/frameworks has the real frameworks' saves."""

import json
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file, save_model

from milepost.archive.tensors import writing
from milepost.stores.directory import DirectoryStore
from support.exports import CONFIG, EMBEDDING, HEAD, bits, exported, llama, prefixed, save_zero_3
from support.states import normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def export(cli, tmp_path, monkeypatch):
    """Archives each state as the next step, and exports with the configuration in `base`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/tokenizer.json").write_text("{}")

    def export(*states, options=(), **config):
        (tmp_path / "base/config.json").write_text(json.dumps(CONFIG | config))
        for state in states:
            path = tmp_path / f"step-{len([*tmp_path.glob('step-*')]) + 1}"
            state(path) if callable(state) else torch.save(state, path := path.with_suffix(".pt"))
            cli("archive", path, "store", "--force")
        return cli.attempt("export", "store", "out", "--config=base", "--json", *options)

    return export


def written(result, directory):
    assert result.code == 0, result
    return bits(exported(directory / "out"))


WEIGHTS, MOMENTS = llama(), {"state": {0: {"exp_avg": normal(9)}}}
FORMS = {
    "bare": WEIGHTS,
    "keyed": {"model_state_dict": WEIGHTS, "optimizer_state_dict": MOMENTS, "rng": torch.get_rng_state()},
    "wrapped": {"net": prefixed("module._orig_mod.", WEIGHTS), "ema": llama(1)},
    "lightning": {
        "state_dict": prefixed("model.", WEIGHTS) | {"loss.weight": normal(3)},
        "optimizer_states": [MOMENTS],
    },
    "hyperparameters": {"hyper_parameters": {"model": torch.nn.Linear(2, 2)}, "state_dict": WEIGHTS},
    "composer": {"state": {"model": prefixed("model.", WEIGHTS), "optimizers": MOMENTS}},
    "flat": prefixed("model.", WEIGHTS) | prefixed("exp_avg.", llama(1)) | prefixed("exp_avg_sq.", llama(2)),
    "dcp": lambda path: dcp.save({"app": {"model": WEIGHTS, "optim": MOMENTS}}, checkpoint_id=path),
    "dcp without a key": lambda path: dcp.save(WEIGHTS | {"optimizer": MOMENTS}, checkpoint_id=path),
    "zero": lambda path: save_zero_3(path, WEIGHTS, ranks=11),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_model_is_found_and_gets_transformers_names(export, tmp_path, form):
    result = export(FORMS[form], options=["--max-shard-size=1kB"])
    assert written(result, tmp_path) == bits(WEIGHTS)
    assert result.json["kind"] == "model" and {"model-00002-of-00003.safetensors", "tokenizer.json"} < {
        *result.json["files"]
    }
    assert json.loads((tmp_path / "out/config.json").read_text()) == CONFIG
    assert len(result.json["warnings"]) == (form in ("wrapped", "lightning", "hyperparameters"))


def test_a_choice_among_models_is_the_users(export, tmp_path):
    state = {"generator": llama(1), "discriminator": llama(2)}
    export(state).fails_with("several state dicts", "--tensors", code=2)
    pair = {"state_dict": prefixed("student.", llama(1)) | prefixed("teacher.", llama(2))}
    export(pair).fails_with("--tensors 'state_dict.student.*'", code=2)
    export(options=["--tensors=nothing.*"]).fails_with("no tensor like")
    assert written(export(options=["--tensors=state_dict.teacher.*"]), tmp_path) == bits(llama(2))


@pytest.mark.parametrize("how", ["shared", "copied", "left out by safetensors", "different"])
def test_a_tied_head_is_left_out_only_if_it_is_the_embedding(export, tmp_path, how):
    embedding = WEIGHTS[EMBEDDING]
    state = WEIGHTS | {HEAD: {"copied": embedding.clone(), "different": WEIGHTS[HEAD]}.get(how, embedding)}

    def save_without_the_embedding(path):
        path.mkdir()
        save_model(type("Module", (), {"state_dict": lambda _: dict(state)})(), path / "model.safetensors")
        assert EMBEDDING not in load_file(path / "model.safetensors")

    result = export(save_without_the_embedding if "left" in how else state, tie_word_embeddings=True)
    assert written(result, tmp_path) == bits({k: v for k, v in state.items() if k != HEAD or how == "different"})
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] == (how != "different")


def every_kind_of_value(dtype):
    noise = torch.randint(
        256, (70_000 * dtype.itemsize,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, -0.0, math.inf, 1e-40, 65519])
    values = torch.cat([noise.view(dtype), ties.to(dtype)])
    return values[~values.isnan()]


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
def test_casts_round_as_torch_does_and_leave_integers(export, tmp_path, target):
    dtype = getattr(torch, target)
    state = {str(kind): every_kind_of_value(kind) for kind in (torch.bfloat16, torch.half, torch.float, torch.double)}
    if target == "float16":
        export(WEIGHTS | state, options=["--dtype=fp16"]).fails_with("too large for float16")
        assert not (tmp_path / "out").exists()
        state = {name: values[values.float().abs() < 65520] for name, values in state.items()}
    state |= WEIGHTS | {"turned": normal(30, 50).t(), "count": torch.tensor(3)}
    nans = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    result = export(state | {"nans": nans}, options=[f"--dtype={target}"])
    found = written(result, tmp_path)
    assert found.pop("nans") and exported(tmp_path / "out")["nans"].isnan().all()
    assert found == bits({name: t.to(dtype) if t.is_floating_point() else t for name, t in state.items()})
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == target


def test_an_element_that_lies_in_two_blocks_is_cast_whole(export, tmp_path):
    """Integers and tiny tensors are coded as plain bytes, so a block ends wherever it has 4 MiB."""
    state = {"i": torch.ones((4 << 20) - 1024 - 401, dtype=torch.int8), "w": normal(200), "l": torch.arange(600_000)}

    def unaligned(path):
        header, offset = {}, 0
        for name, tensor in state.items():
            dtype = {"i": "I8", "w": "F32", "l": "I64"}[name]
            header[name] = {
                "dtype": dtype,
                "shape": [len(tensor)],
                "data_offsets": [offset, offset := offset + tensor.nbytes],
            }
        text = json.dumps(header).encode().ljust(1016)
        path.mkdir()
        data = b"".join(tensor.numpy().tobytes() for tensor in state.values())
        (path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)

    result = export(unaligned, options=["--dtype=bf16"], architectures=None)
    assert written(result, tmp_path) == bits({n: t.bfloat16() if n[0] == "w" else t for n, t in state.items()})


def test_the_mean_is_of_the_picked_checkpoint_and_those_before_it(export, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SLAB_ELEMENTS", 7)
    states = [llama(seed) | {"count": torch.tensor(seed), "cube": normal(2, 3, 9, seed=seed)} for seed in range(4)]
    states[1][HEAD] = states[1][HEAD].t().contiguous().t()
    floats = {name: tensor for name, tensor in states[0].items() if name != "count"}
    result = export(
        lambda path: save_zero_3(path, floats, 3, count=0), *states[1:], options=["--average-last=3", "--step=3"]
    )
    mean = {name: (sum(state[name].double() for state in states[:3]) / 3).float() for name in floats}
    assert written(result, tmp_path) == bits(mean | {"count": torch.tensor(2)})
    assert [one["step"] for one in result.json["averaged"]] == [3, 2, 1]
    cli.attempt("export", "store", "more", "--average-last=5").fails_with("there are 4")
    export(llama(5), options=["--average-last=2"]).fails_with("cannot be averaged", "count")
    export(llama(6) | {HEAD: WEIGHTS[HEAD] / 0}, options=["--average-last=2"]).fails_with("diverged")


def test_names_are_mapped_in_order(export, tmp_path):
    own = {
        name.replace("model.embed_tokens", "tok_embeddings").removeprefix("model."): t for name, t in WEIGHTS.items()
    }
    result = export(own)
    assert result.json["kind"] == "tensors" and "TorchTitan's own names" in result.err
    (tmp_path / "out").rename(tmp_path / "first")
    for rule, phrase in {
        "x=y": "matches no tensor",
        "(=y": "missing )",
        "y": "REGEX=",
        ".+=a": "both",
        "a=\\2": "group",
    }.items():
        export(options=[f"--rename={rule}"]).fails_with(phrase, code=2)
    result = export(options=["--rename=tok_embeddings=embed_tokens", r"--rename=^(?!lm_head)(.)=model.\1"])
    assert written(result, tmp_path) == bits(WEIGHTS) and result.json["kind"] == "model"


def without(name):
    return {key: tensor for key, tensor in WEIGHTS.items() if name not in key}


def with_placeholders(path):
    path.mkdir()
    save_file({name: torch.empty(0) for name in WEIGHTS}, path / "model.safetensors")


def with_one_shard_of_two(path):
    path.mkdir()
    save_file(WEIGHTS, path / "model-00001-of-00002.safetensors")


def without_a_partition(path):
    save_zero_3(path, WEIGHTS, ranks=3)
    next(path.glob("*/bf16_zero_pp_rank_1_*")).unlink()


def with_a_parameter_that_zero_3_did_not_save(path):
    save_zero_3(path, WEIGHTS, ranks=1)
    state = torch.load(file := next(path.glob("*/*_model_states.pt")))
    state["module"]["model.layers.0.mlp.down_proj.weight"] = torch.empty(0)
    torch.save(state, file)


def with_tensor_parallelism(path):
    save_zero_3(path, WEIGHTS, ranks=1)
    torch.save({}, path / "global_step1/zero_pp_rank_0_mp_rank_01_model_states.pt")


def with_plain_tensors_by_rank(path):
    path.mkdir()
    for rank in range(2):
        torch.save(llama(rank), path / f"model_world_size_2_rank_{rank}.pt")


REFUSED = {
    "2 layers, and they have 3": WEIGHTS | {"model.layers.2.mlp.up_proj.weight": normal(5, 8)},
    "have no embedding": without(EMBEDDING),
    "only the training code": WEIGHTS | {"model.layers.0.mlp.down_proj.weight_orig": normal(8, 5)},
    "a sparse tensor": WEIGHTS | {HEAD: WEIGHTS[HEAD].to_sparse()},
    "neither frozen nor given": with_a_parameter_that_zero_3_did_not_save,
    "lack layer 1": without("layers.1"),
    f"lack {HEAD}": without(HEAD),
    "the embedding is (9, 8)": WEIGHTS | {EMBEDDING: normal(9, 8)},
    "no embedding for its 40 tokens": {"layer.weight": normal(8, 8)},
    "no weights were found": {"optimizer": MOMENTS},
    "adapter_config.json, which it lacks": {"q.lora_A.default.weight": normal(2, 2)},
    "whose adapter is not LoRA": {"base_model.model.q.ia3_l.default": normal(2, 1)},
    "an FSDP module": {"_flat_param": normal(9)},
    "empty placeholders": with_placeholders,
    "is 2 files, and only 1": with_one_shard_of_two,
    "its partitions are missing": without_a_partition,
    "tensor, pipeline or expert parallelism": with_tensor_parallelism,
    "nothing says how they fit": with_plain_tensors_by_rank,
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_what_would_not_be_right_is_refused_and_leaves_nothing(export, tmp_path, phrase):
    export(REFUSED[phrase]).fails_with(phrase)
    assert not [*tmp_path.glob("*out*")]


def test_one_ranks_copy_can_be_chosen(export, tmp_path):
    assert written(export(with_plain_tensors_by_rank, options=["--include=*rank_1.pt"]), tmp_path) == bits(llama(1))


def test_the_weights_of_config_show_what_is_missing(export, tmp_path):
    save_file(WEIGHTS, tmp_path / "base/model.safetensors")
    export(without("layers.0.mlp")).fails_with("model.layers.0.mlp.up_proj.weight is in the model of --config")
    export(prefixed("backbone.", without(HEAD) | {"x.weight": normal(2)}) | {"a.weight": normal(2, 2)}).fails_with(
        "--rename"
    )
    export(without("norm.weight") | {"model.norm.qweight": normal(8)}).fails_with("model.norm.weight", "another form")
    quantised = WEIGHTS | {HEAD: WEIGHTS[HEAD].to(torch.float8_e4m3fn)}
    export(quantised, options=["--dtype=bf16"]).fails_with("quantised")
    assert written(export(), tmp_path) == bits(quantised)


def test_zero_3s_partitions_replace_placeholders_and_its_moments_are_not_read(export, cli, tmp_path, monkeypatch):
    state, sizes, reading = WEIGHTS | {"large.weight": normal(2000, 2001)}, [], DirectoryStore.reading

    def save(path):
        with_placeholders(path)
        save_zero_3(path, state, ranks=1)
        (path / "config.json").write_text(json.dumps(CONFIG | {"own": True}))
        monkeypatch.setattr(DirectoryStore, "reading", lambda *call: sizes.append(call[3]) or reading(*call))

    assert written(export(save), tmp_path) == bits(state)
    assert sum(sizes) < cli("list", "store")[0]["storedBytes"] * 0.55
    assert json.loads((tmp_path / "out/config.json").read_text())["own"]
    for narrowing in (["--tensors=model.*"], ["--tensors=module.*", "--include=*/zero_pp_rank_0_*"]):
        cli.attempt("restore", "store", "restored", *narrowing).fails_with("placeholder", "milepost export")


def test_an_adapter_is_taken_out_of_its_model(export, tmp_path):
    layer = "base_model.model.model.q"
    state = {f"{layer}.base_layer.{part}": normal(3) for part in ("weight", "bias")} | {
        "base_model.model.k.bias": normal(3)
    }
    state |= {f"{layer}.{part}.mine.weight": normal(2, 3) for part in ("lora_A", "lora_B", "lora_magnitude_vector")}
    (tmp_path / "base/adapter_config.json").write_text('{"bias": "lora_only"}')
    export(state | {f"{layer}.lora_A.other.weight": normal(1)}).fails_with("several adapters: mine, other", code=2)
    assert export(state).json["files"] == ["adapter_model.safetensors", "tokenizer.json", "adapter_config.json"]
    names = {name.removeprefix(layer) for name in load_file(tmp_path / "out/adapter_model.safetensors")}
    assert names == {".base_layer.bias", ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"}


@pytest.mark.parametrize("how", ["unfrozen", "frozen", "resized", "no optimizer", "zero"])
def test_an_adapter_gets_what_else_has_changed(export, tmp_path, how):
    (tmp_path / "base/adapter_config.json").write_text("{}")
    lora = {"model.q.lora_A.default.weight": normal(2, 8), "model.q.lora_B.default.weight": normal(8, 2)}
    changed = {"frozen": {}, "no optimizer": {}, "resized": {EMBEDDING: normal(41, 8)}}.get(how, {"n.bias": normal(7)})
    trained = lora if how == "resized" else lora | changed
    moments = {"state": {number: {"exp_avg": tensor} for number, tensor in enumerate(trained.values())}}
    state = {"model": WEIGHTS | lora | changed} | ({} if how == "no optimizer" else {"optimizer": moments})
    result = export((lambda path: save_zero_3(path, trained, ranks=2)) if how == "zero" else state)
    expected = {name.replace(".default", ""): tensor for name, tensor in (lora | changed).items()}
    assert bits(load_file(tmp_path / "out/adapter_model.safetensors")) == bits(prefixed("base_model.model.", expected))
    assert len(result.json["warnings"]) == (how not in ("frozen", "resized"))


def test_a_model_without_a_head_is_found_under_any_attribute(export, tmp_path):
    bare = {name.removeprefix("model."): tensor for name, tensor in without(HEAD).items()}
    state = {"state_dict": prefixed("encoder.", bare) | {"fc.weight": normal(2, 8)}}
    export(state, architectures=None).fails_with("fc.weight beside it", "--tensors 'state_dict.encoder.*'", code=2)
    assert written(export(prefixed("encoder.", bare), architectures=None), tmp_path) == bits(bare)


@pytest.mark.parametrize("holder", ["model.", "net."])
def test_a_model_with_names_of_no_known_kind_loses_its_holder(export, tmp_path, holder):
    state = {"logit_scale": normal(1), "text.fc.weight": normal(8, 8), "vision.fc.weight": normal(8, 8)}
    saved = {"state_dict" if holder == "model." else "model": prefixed(holder, state)}
    assert written(export(saved, architectures=None), tmp_path) == bits(state)


def test_a_classifier_gets_its_number_of_labels(export, tmp_path):
    assert "had 2 labels" in export(without(HEAD) | {"score.weight": normal(1, 8)}).err
    assert json.loads((tmp_path / "out/config.json").read_text())["id2label"] == {"0": "LABEL_0"}


def test_without_a_configuration_it_says_so(export, cli, tmp_path):
    export(WEIGHTS)
    result = cli("export", "store", "bare")
    assert result["kind"] == "tensors" and "--config DIR supplies it" in result["warnings"][0]
    cli.attempt("export", "store", "x", "--config=nowhere").fails_with("not a directory", code=2)
    cli.attempt("export", "store", "x", "--config=store").fails_with("has no config.json", code=2)
    (tmp_path / "base/config.json").write_text("{")
    cli.attempt("export", "store", "x", "--config=base").fails_with("model_type", code=2)
