"""A mixed-precision trainer that goes on from the benchmark's state, for measuring saves from inside it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.tensors import files_in
from benchmarks.training import BATCH, LENGTH, llama, python_source

MICROBATCHES = 4
_MOMENTS = ("exp_avg", "exp_avg_sq")
State = dict[str, dict[str, torch.Tensor]]


def flat(state: State) -> dict[str, torch.Tensor]:
    return {f"{kind}.{name}": tensor for kind, tensors in state.items() for name, tensor in tensors.items()}


class Trainer:
    """A model with its fp32 masters and its optimizer."""

    def __init__(self, layers: int, width: int) -> None:
        self._text = python_source().cuda()
        with torch.device("cuda"):
            self.model = llama(layers, width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
        self._masters = {name: parameter.detach() for name, parameter in self.model.named_parameters()}
        self._weights = {name: master.bfloat16() for name, master in self._masters.items()}
        self.step()

    @classmethod
    def resumed(cls, directory: Path) -> "Trainer":
        with ThreadPoolExecutor(16) as pool:
            saved = {k: v for shard in pool.map(load_file, files_in(directory)) for k, v in shard.items()}
            layers = sum(key.startswith("master.") and key.endswith("q_proj.weight") for key in saved)
            trainer = cls(layers, len(saved["master.model.norm.weight"]))
            list(pool.map(lambda item: item[1].copy_(saved[item[0]]), flat(trainer.state()).items()))
        for state in trainer.optimizer.state.values():
            state["step"].fill_(100)  # past Adam's correction for moments that start at zero
        return trainer

    def state(self) -> State:
        moments = {name: self.optimizer.state[parameter] for name, parameter in self.model.named_parameters()}
        state = {"model": self._weights, "master": self._masters}
        return state | {kind: {name: of_one[kind] for name, of_one in moments.items()} for kind in _MOMENTS}

    def step(self) -> None:
        for _ in range(MICROBATCHES):
            starts = torch.randint(len(self._text) - LENGTH, (BATCH, 1), device="cuda")
            tokens = self._text[starts + torch.arange(LENGTH, device="cuda")].long()
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.model(tokens, labels=tokens).loss / MICROBATCHES
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch._foreach_copy_(list(self._weights.values()), list(self._masters.values()))
