"""Tiny models to export, and reading an export back with the safetensors library to compare its bits."""

import json

import torch
from safetensors.torch import load_file

from support.states import normal

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32", "vocab_size": 40}
CONFIG |= {"hidden_size": 8, "num_hidden_layers": 2, "tie_word_embeddings": False}


def exported(directory):
    """The tensors of a model directory. Its index must list exactly those, and each in its own file."""
    index = json.loads((directory / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in directory.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


def bits(state):
    def of(tensor):
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()

    return {name: (tensor.dtype, tensor.shape, hash(of(tensor))) for name, tensor in state.items()}


def llama(seed=0):
    """Some of the weights of the model that CONFIG describes."""
    shapes = {EMBEDDING: (40, 8), **{f"model.layers.{n}.mlp.up_proj.weight": (5, 8) for n in range(2)}}
    shapes |= {"model.layers.0.input_layernorm.weight": (8,), "model.norm.weight": (8,), HEAD: (40, 8)}
    return {name: normal(*shape, seed=100 * seed + number) for number, (name, shape) in enumerate(shapes.items())}


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def save_zero_3(directory, state, ranks, **buffers):
    """ZeRO-3's files without DeepSpeed. Each rank has two groups, and the first ends inside a parameter."""
    (tag := directory / "global_step1").mkdir(parents=True)
    padded = (torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % ranks)) for tensor in state.values())
    module = {name: torch.empty(0) for name in state} | {name: torch.tensor(value) for name, value in buffers.items()}
    model = {"module": module, "buffer_names": [*buffers], "param_shapes": [{k: t.shape for k, t in state.items()}]}
    for rank, flat in enumerate(torch.cat([tensor.view(ranks, -1) for tensor in padded], dim=1)):
        torch.save(model | {"shared_params": {}}, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        moments = {"state": {0: {"exp_avg": normal(len(flat), seed=1), "exp_avg_sq": normal(len(flat), seed=2) ** 2}}}
        optimizer = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": moments}
        optimizer["fp32_flat_groups"] = [flat[:7].clone(), flat[7:].clone()]
        torch.save({"optimizer_state_dict": optimizer}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
