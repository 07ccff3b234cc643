"""What all the states have in common: the text that they learn, the model's shape and the optimizer's settings."""

import sysconfig
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH = (8, 512) if DEVICE == "cuda" else (2, 128)
LEARNING_RATE, BETAS, WEIGHT_DECAY = 3e-4, (0.9, 0.95), 0.1


def python_source() -> torch.Tensor:
    """The standard library, a token for each byte."""
    library = Path(sysconfig.get_path("stdlib"))
    source = b"".join(path.read_bytes() for pattern in ("*.py", "*/*.py") for path in sorted(library.glob(pattern)))
    return torch.frombuffer(bytearray(source), dtype=torch.uint8)


def llama(layers: int, width: int) -> LlamaForCausalLM:
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 128}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=layers, use_cache=False, **shape))


def warm_up_steps(steps: int) -> int:
    return max(steps // 5, 1)
