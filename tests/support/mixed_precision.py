"""Checkpoints that hold their weights more than once, with no framework's help."""

import json

import numpy as np

from support.files import rounded, second_moments, weights

SHAPES = {"embedding": (1500, 768), "norm": (768,), "up": (1001, 333), "bias": (7,), "down": (640, 512)}
PARAMETERS = sum(int(np.prod(shape)) for shape in SHAPES.values())
_DTYPES = {"uint16": "BF16", "float32": "F32"}


def save_tensors(path, tensors):
    """As safetensors, in this order, with uint16 standing for bf16."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        place = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *(t.tobytes() for t in tensors.values())]))
    return path


def masters():
    sizes = enumerate(SHAPES.items())
    return {name: weights(np.prod(shape), number).reshape(shape) for number, (name, shape) in sizes}


def flat(full, ranks, rank):
    """Padded tensors end to end, cut into equal parts: ZeRO-2's and Megatron's way."""
    whole = np.concatenate([np.pad(tensor.ravel(), (0, -tensor.size % 64)) for tensor in full.values()])
    return np.array_split(whole, ranks)[rank]


def sliced(full, ranks, rank):
    """A padded slice of each tensor, end to end: ZeRO-3's way."""
    return np.concatenate([np.pad(t.ravel(), (0, -t.size % ranks)).reshape(ranks, -1)[rank] for t in full.values()])


def save_sharded(root, cut=flat, ranks=3):
    """Two copies of the bf16 weights, their masters and second moments cut across ranks, and an idle expert."""
    full = masters()
    moments = {name: second_moments(len(tensor), tensor[0].size) for name, tensor in full.items()}
    for name in ("model", "replica"):
        save_tensors(root / f"{name}.safetensors", {name: rounded(tensor) for name, tensor in full.items()})
    for rank in range(ranks):
        state = {"master": cut(full, ranks, rank), "exp_avg_sq": cut(moments, ranks, rank)}
        save_tensors(root / f"optimizer-{rank}.safetensors", state)
    save_tensors(root / "idle.safetensors", {"exp_avg": np.zeros(300_000, "f4")})
    return root
