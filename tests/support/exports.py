"""Reads an exported model back with the safetensors library, and compares tensors by their bits."""

import json

import torch
from safetensors.torch import load_file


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
