"""The trainer that `milepost demo` runs. It uses only NumPy, and knows nothing of Milepost."""

import argparse
import inspect
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[np.float32]]
_CONTEXT, _EMBEDDING, _HIDDEN, _BATCH = 16, 32, 768, 128
_SHAPES = {"embedding": (256, _EMBEDDING), "hidden": (_CONTEXT * _EMBEDDING, _HIDDEN), "output": (_HIDDEN, 256)}


class Trainer:
    """A small language model that learns Python source with Adam, and saves and resumes as a real trainer does."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.step, self.loss = directory, 0, float("nan")
        self._text = np.frombuffer(inspect.getsource(argparse).encode(), np.uint8)
        random = np.random.default_rng(0)
        self.state: Tensors = {}
        for name, shape in _SHAPES.items():
            self.state[f"master.{name}"] = random.standard_normal(shape, np.float32) * np.float32(shape[0] ** -0.5)
            self.state[f"mean.{name}"], self.state[f"variance.{name}"] = np.zeros((2, *shape), np.float32)
        if saves := list(directory.glob("step-*")):
            self.step = max(int(save.name.removeprefix("step-")) for save in saves)
            self.state = _load(directory / f"step-{self.step}" / "optimizer.safetensors")

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.step += 1
            for name, gradient in self._gradients().items():
                master, mean, variance = (self.state[f"{kind}.{name}"] for kind in ("master", "mean", "variance"))
                mean += 0.1 * (gradient - mean)
                variance += 0.05 * (gradient**2 - variance)
                master -= 2e-3 / (1 - 0.9**self.step) * mean / (np.sqrt(variance / (1 - 0.95**self.step)) + 1e-8)

    def _gradients(self) -> Tensors:
        embedding, hidden, output = (self.state[f"master.{name}"] for name in _SHAPES)
        starts = np.random.default_rng(self.step).integers(len(self._text) - _CONTEXT, size=_BATCH)
        tokens, targets = self._text[starts[:, None] + np.arange(_CONTEXT)], self._text[starts + _CONTEXT]
        inputs = embedding[tokens].reshape(_BATCH, -1)
        activations = np.tanh(inputs @ hidden)
        logits = activations @ output
        error = np.exp(logits - logits.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        self.loss = float(-np.log(error[np.arange(_BATCH), targets]).mean())
        error[np.arange(_BATCH), targets] -= 1
        error /= _BATCH
        before_tanh = (error @ output.T) * (1 - activations**2)
        of_embedding = np.zeros_like(embedding)
        np.add.at(of_embedding, tokens, (before_tanh @ hidden.T).reshape(_BATCH, _CONTEXT, _EMBEDDING))
        return {"embedding": of_embedding, "hidden": inputs.T @ before_tanh, "output": activations.T @ error}

    def save(self) -> None:
        """Saves bf16 weights beside their fp32 masters and Adam's moments, as mixed-precision trainers do."""
        directory = self.directory / f"step-{self.step}"
        directory.mkdir(parents=True)
        weights = {name: ((self.state[f"master.{name}"].view("<u4") + 0x8000) >> 16).astype("<u2") for name in _SHAPES}
        _save(directory / "model.safetensors", "BF16", weights)
        _save(directory / "optimizer.safetensors", "F32", self.state)


def _save(path: Path, dtype: str, tensors: Tensors | dict[str, NDArray[np.uint16]]) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *(t.tobytes() for t in tensors.values())]))


def _load(path: Path) -> Tensors:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*tensor["data_offsets"])], "<f4").reshape(tensor["shape"]).copy()
        for name, tensor in json.loads(data[8:start]).items()
    }
