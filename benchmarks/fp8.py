"""Weights in e4m3, with a scale for each block of 128 by 128, as DeepSeek-V3 is trained."""

import math

import torch

_BLOCK = 128
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def applies_to(name: str) -> bool:
    """Whether this parameter is quantised. The embedding, the head and the norms stay in bf16."""
    return name.endswith("_proj.weight")


def quantise(master: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, and their scales."""
    side = math.gcd(_BLOCK, *master.shape)
    blocks = master.view(len(master) // side, side, -1, side)
    scales = blocks.abs().amax((1, 3)) / _LARGEST
    return (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn).view(master.shape), scales


def dequantise(weights: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    side = len(weights) // len(scales)
    return (weights.float().view(len(scales), side, -1, side) * scales[:, None, :, None]).view(weights.shape)
