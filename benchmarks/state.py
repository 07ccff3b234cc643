"""Trains a Llama-style model on Python source, and saves its state as a mixed-precision trainer would."""

import argparse
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

FILES = 16


def train(layers: int, width: int, steps: int) -> dict[str, dict[str, torch.Tensor]]:
    """bf16 weights, fp32 masters and both moments: 14 bytes a parameter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, length = (8, 512) if device == "cuda" else (2, 128)
    library = Path(sysconfig.get_path("stdlib"))
    source = b"".join(path.read_bytes() for pattern in ("*.py", "*/*.py") for path in sorted(library.glob(pattern)))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).to(device)
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 128}
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=layers, use_cache=False, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=max(steps // 5, 1))
    for step in range(1, steps + 1):
        starts = torch.randint(len(text) - length, (batch, 1), device=device)
        tokens = text[starts + torch.arange(length, device=device)].long()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        if step in (1, steps):
            print(f"step {step}: loss {loss.item():.2f}, {model.num_parameters() / 1e6:.0f}M parameters", flush=True)
    return {
        name: {
            f"model.{name}": parameter.detach().bfloat16(),
            f"master.{name}": parameter.detach(),
            **{f"{moment}.{name}": optimizer.state[parameter][moment] for moment in ("exp_avg", "exp_avg_sq")},
        }
        for name, parameter in model.named_parameters()
    }


def save(state: dict[str, dict[str, torch.Tensor]], directory: Path) -> None:
    """Each file gets its share of the parameters with their optimizer state, as the ranks of a trainer would."""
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
    arguments = parser.parse_args()
    save(train(arguments.layers, arguments.width, arguments.steps), arguments.directory)
