"""Trains a model on Python source, and saves its state as a mixed-precision trainer would.

`mixed` and `experts` are bf16 weights, fp32 masters and both moments in fp32: 14 bytes a parameter.
`fp8` is fp8 weights, fp32 masters and both moments in bf16: 9 bytes a parameter.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import fp8, training
from benchmarks.experts import mixtral
from benchmarks.training import BATCH, DEVICE, LENGTH

FILES = 16
LATER_STEPS, LATER_RATE = 10, 5e-5
_MOMENTS = ("exp_avg", "exp_avg_sq")


def train(kind: str, layers: int, width: int, steps: int) -> Iterator[dict[str, dict[str, torch.Tensor]]]:
    """Trains a model, and yields the tensors to save, by parameter. If asked again, it trains a little more."""
    text = training.python_source().to(DEVICE)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = (mixtral if kind == "experts" else training.llama)(layers, width)
    parameters = dict(model.named_parameters())
    quantised = [name for name in parameters if kind == "fp8" and fp8.applies_to(name)]
    masters = parameters | {name: parameters[name].detach().clone() for name in quantised}
    moment_type = torch.bfloat16 if kind == "fp8" else torch.float32
    optimizer = torch.optim.AdamW(
        masters.values(), training.LEARNING_RATE, training.BETAS, weight_decay=training.WEIGHT_DECAY, fused=True
    )
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=training.warm_up_steps(steps))
    for step in range(1, steps + LATER_STEPS + 1):
        if step > steps:
            optimizer.param_groups[0]["lr"] = LATER_RATE
        for name in quantised:
            parameters[name].data = fp8.dequantise(*fp8.quantise(masters[name]))
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1), device=DEVICE)
        tokens = text[starts + torch.arange(LENGTH, device=DEVICE)].long()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        for name in quantised:
            masters[name].grad, parameters[name].grad = parameters[name].grad, None
        torch.nn.utils.clip_grad_norm_(masters.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        if moment_type != torch.float32:  # AdamW holds them in fp32, so they are rounded after every step.
            for moment in (state[key] for state in optimizer.state.values() for key in _MOMENTS):
                moment.copy_(moment.to(moment_type))
        if step in (1, steps):
            size = f"{model.num_parameters() / 1e6:.0f}M parameters"
            print(f"{kind}, step {step}: loss {loss.item():.2f}, {size}", flush=True)
        if step in (steps, steps + LATER_STEPS):
            yield {
                name: {
                    **_weights(f"model.{name}", master.detach(), name in quantised),
                    f"master.{name}": master.detach(),
                    **{f"{key}.{name}": optimizer.state[master][key].to(moment_type) for key in _MOMENTS},
                }
                for name, master in masters.items()
            }


def _weights(name: str, master: torch.Tensor, in_fp8: bool) -> dict[str, torch.Tensor]:
    if not in_fp8:
        return {name: master.bfloat16()}
    weights, scales = fp8.quantise(master)
    return {name: weights, f"{name}_scale_inv": scales}


def save(state: dict[str, dict[str, torch.Tensor]], directory: Path) -> None:
    """Saves files that each have a share of the parameters and their optimizer state, as a trainer's ranks would."""
    shards: list[dict[str, torch.Tensor]] = [{} for _ in range(FILES)]
    for tensors in sorted(state.values(), key=lambda tensors: -sum(t.nbytes for t in tensors.values())):
        min(shards, key=lambda shard: sum(t.nbytes for t in shard.values())).update(tensors)
    directory.mkdir(parents=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_file, shards, (directory / f"rank-{rank:02}.safetensors" for rank in range(FILES))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    for option in ("layers", "width", "steps"):
        parser.add_argument(option, type=int)
    parser.add_argument("--kind", choices=("mixed", "experts", "fp8"), default="mixed")
    parser.add_argument("--later", type=Path, help="where to save the state again, ten steps later")
    arguments = parser.parse_args()
    states = train(arguments.kind, arguments.layers, arguments.width, arguments.steps)
    for directory in filter(None, (arguments.directory, arguments.later)):
        save(next(states), directory)
