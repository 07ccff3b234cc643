"""A Mixtral-style mixture of experts, with about as many parameters as the dense model of the same arguments."""

from functools import partial
from typing import Any

import torch
from transformers import MixtralConfig, MixtralForCausalLM

EXPERTS = 16


def mixtral(layers: int, width: int) -> MixtralForCausalLM:
    """Builds the model. Its vocabulary far exceeds the bytes that it sees, so most embedding rows get no gradient."""
    heads = width // 128
    config = MixtralConfig(
        vocab_size=8 * width,
        num_hidden_layers=layers,
        hidden_size=width // 2,
        intermediate_size=width // 2,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        output_router_logits=True,  # which adds the loss that balances the experts
        use_cache=False,
    )
    model = MixtralForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp.experts.forward = partial(_through_all_experts, layer.mlp.experts)
    return model


def _through_all_experts(
    experts: Any, tokens: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """Runs every expert, with a weight of zero if not chosen. The gradients are the same, and no GPU sync is needed."""
    share_of_each = shares.new_zeros(len(tokens), EXPERTS).scatter(1, chosen, shares)
    gate, up = torch.einsum("th,eih->tei", tokens, experts.gate_up_proj).chunk(2, -1)
    inner = experts.act_fn(gate) * up * share_of_each[..., None].to(up.dtype)
    return torch.einsum("tei,ehi->th", inner, experts.down_proj).to(tokens.dtype)
