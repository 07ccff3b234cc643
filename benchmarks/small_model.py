"""A small language model that trains in mixed precision, fast enough for experiments of thousands of steps."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, EVALUATIONS, _HELD_OUT_BATCHES = 8, 10, 8


class Size(NamedTuple):
    """The model's shape, the batch, and the steps before and after the checkpoint."""

    layers: int
    width: int
    batch: int
    length: int
    steps_before: int
    steps_after: int


class Layer(nn.Module):
    """Attention, and a gated MLP or a mixture of them. Every expert runs, with a share of zero unless it is chosen."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        inner = width * 11 // 4 if experts == 1 else width // 2
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * experts * inner, bias=False)
        self.down = nn.Linear(experts * inner, width, bias=False)
        self.router = nn.Linear(width, experts, bias=False) if experts > 1 else None

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.up(normed := self.norms[1](x)).chunk(2, -1)
        inner = functional.silu(gate) * up
        if self.router is None:
            return x + self.down(inner), 0.0
        odds = self.router(normed).float().softmax(-1)
        best, chosen = odds.topk(2)
        shares = torch.zeros_like(odds).scatter(-1, chosen, best / best.sum(-1, keepdim=True))
        imbalance = EXPERTS * ((shares > 0).float().mean((0, 1)) * odds.mean((0, 1))).sum()
        return x + self.down((inner.unflatten(-1, (EXPERTS, -1)) * shares[..., None].to(x.dtype)).flatten(2)), imbalance


class Model(nn.Module):
    """A decoder of bytes. It is plain PyTorch, so that a CUDA graph can hold a whole step."""

    def __init__(self, size: Size, experts: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, size.width), nn.Embedding(size.length, size.width)
        self.layers = nn.ModuleList(Layer(size.width, experts) for _ in range(size.layers))
        self.norm, self.head = nn.RMSNorm(size.width, 1e-5), nn.Linear(size.width, 256, bias=False)
        for matrix in (parameter for parameter in self.parameters() if parameter.dim() > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, text: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss of predicting each byte, and that plus the loss that balances the experts."""
        x, imbalances = self.tokens(text[:, :-1]) + self.places.weight, []
        for layer in self.layers:
            x, imbalance = layer(x)
            imbalances.append(imbalance)
        loss = functional.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), text[:, 1:].flatten())
        return loss, loss + 0.01 * sum(imbalances) / len(imbalances)


class Run:
    """bf16 weights, with fp32 masters and AdamW's fp32 moments: 14 bytes a parameter."""

    def __init__(self, kind: str, seed: int, size: Size) -> None:
        torch.manual_seed(seed)
        self.size, self.text = size, _text().to(DEVICE)
        self.model = Model(size, EXPERTS if kind == "moe" else 1).to(DEVICE)
        self.masters = [parameter.detach().clone() for parameter in self.model.parameters()]
        self.weights = [*self.model.bfloat16().parameters()]
        for master in self.masters:
            master.grad = torch.zeros_like(master)
        self.rate = torch.zeros((), device=DEVICE)
        options = {"weight_decay": 0.1, "fused": True, "capturable": DEVICE == "cuda"}
        self.optimizer = torch.optim.AdamW(self.masters, self.rate, (0.9, 0.95), **options)
        self.held_out = self.batches(0, _HELD_OUT_BATCHES, held_out=True)
        self.batch, self.loss = self.batches(0, 1)[0], torch.zeros((), device=DEVICE)
        self.step = _graphed(self._step) if DEVICE == "cuda" else self._step

    def batches(self, seed: int, count: int, held_out: bool = False) -> torch.Tensor:
        """The last twentieth of the text is held out."""
        border, length = len(self.text) * 19 // 20, self.size.length + 1
        low, high = (border, len(self.text)) if held_out else (0, border)
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(low, high - length, (count, self.size.batch, 1), generator=generator)
        return self.text[starts.to(DEVICE) + torch.arange(length, device=DEVICE)].long()

    def _step(self) -> None:
        loss, total = self.model(self.batch)
        gradients = [master.grad for master in self.masters]
        torch._foreach_copy_(gradients, torch.autograd.grad(total, self.weights))
        nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(self.weights, self.masters)
            self.loss.copy_(loss)

    def train(self, batches: torch.Tensor, warm_up: int = 0) -> dict[str, list[float]]:
        losses, held_out = [], [self.evaluate()]
        for number, batch in enumerate(batches, 1):
            self.rate.fill_(6e-4 * min(1, number / warm_up if warm_up else 1))
            self.batch.copy_(batch)
            self.step()
            losses.append(self.loss.clone())
            if number % (len(batches) // EVALUATIONS) == 0 and not warm_up:
                held_out.append(self.evaluate())
        return {"training": torch.stack(losses).tolist(), "heldOut": torch.stack(held_out).tolist()}

    @torch.no_grad()
    def evaluate(self) -> torch.Tensor:
        return self.model(self.held_out.flatten(0, 1))[0]

    def state(self) -> dict[str, Any]:
        """With the names of Megatron's mixed-precision optimizer."""
        optimizer = {"optimizer": self.optimizer.state_dict(), "fp32_from_fp16_params": [self.masters]}
        return {"model": self.model.state_dict(), "optimizer": optimizer}

    def load(self, path: Path) -> None:
        """Copies into the existing tensors, whose addresses the CUDA graph has."""
        saved = torch.load(path, map_location=DEVICE)
        self.model.load_state_dict(saved["model"])
        torch._foreach_copy_(self.masters, saved["optimizer"]["fp32_from_fp16_params"][0])
        for number, master in enumerate(self.masters):
            for name, value in saved["optimizer"]["optimizer"]["state"][number].items():
                self.optimizer.state[master][name].copy_(value)

    def flat_masters(self) -> torch.Tensor:
        return torch.cat([master.flatten() for master in self.masters])


def _graphed(step: Any) -> Any:
    """Records a step, since launching so small a model's kernels takes longer than running them. The rate is 0 here."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    except RuntimeError as error:
        print(f"going on without a CUDA graph: {error}", flush=True)
        return step
    return graph.replay


def _text() -> torch.Tensor:
    """The standard library's source. `training.python_source` would import Transformers, which takes seconds."""
    library = Path(os.__file__).parent
    source = b"".join(path.read_bytes() for pattern in ("*.py", "*/*.py") for path in sorted(library.glob(pattern)))
    return torch.frombuffer(bytearray(source), dtype=torch.uint8)
