"""Turns the keys of a trainer's state dict into those that Transformers and PEFT save."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from milepost.archive.tensors.stored import StoredTensor
from milepost.errors import Invalid, Unsupported
from milepost.export.options import ExportOptions
from milepost.export.weights import FoundWeights

StateDict = dict[str, StoredTensor]
# What torch.compile, FSDP, activation checkpointing and Lightning put anywhere in a name, and a pickled module too.
_WRAPPER = re.compile(
    r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module|modules|parameters|buffers)\."
)
# The names that Transformers' models have at their top, and those of PEFT's wrapper around them.
_TOP = r"(lm_head\.|embed_out\.|base_model\.model\.)"
_OWN_NAMES = {
    "Megatron": re.compile(r"(^|\.)(embedding\.word_embeddings\.|self_attention\.linear_qkv\.|mlp\.linear_fc2\.)"),
    "TorchTitan": re.compile(r"^(tok_embeddings\.weight|layers\.\d+\.attention\.wq\.weight)$"),
}
_OF_AN_ADAPTER = re.compile(
    r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.(?!weight$|bias$)([^.]+))?(\.weight|\.bias)?$"
)
_SAVED_MODULE = re.compile(r"\.modules_to_save\.[^.]+")
_EMBEDDING_OF_A_BASE = re.compile(r"\.(embed_tokens|lm_head)\.base_layer\.")


def without_wrappers(found: FoundWeights, config: Mapping[str, Any], warnings: list[str]) -> StateDict:
    """Removes wrappers' names, and the attribute under which another module, such as Lightning's, holds the model."""
    tensors = _mapped(found.tensors, lambda name: _WRAPPER.sub("", name))
    while all(name.startswith("module.") for name in tensors):  # DistributedDataParallel and its like
        tensors = _below("module.", tensors)
    holder = _holder_of_model(tensors, found.container, config)
    if outside := [name for name in tensors if not name.startswith(holder)]:
        warnings.append(f"{some_of(outside)} left out, being outside the model under {holder[:-1]}")
    return _below(holder, tensors)


def _holder_of_model(tensors: StateDict, container: str, config: Mapping[str, Any]) -> str:
    """The prefix of the model's own names. Only vectors and scalars can be outside it, such as a loss's weights.

    In `net.model.layers.0...` and `net.lm_head.weight` it is `net.`, since a head and a base model lie right below it.
    """
    if any(re.match(_TOP, name) for name in tensors):
        return ""
    own = f"{config.get('model_type')}."

    def holds_a_base_model(prefix: str) -> bool:
        bases = (own,) if prefix == own else ("model.", "transformer.", "gpt_neox.", "base_model.", "roberta.", own)
        return any(name.startswith(prefix + base) for name in tensors for base in bases)

    matrices = [name for name, tensor in tensors.items() if sum(length > 1 for length in tensor.shape) > 1]
    with_heads = {match[1] for name in tensors if (match := re.match(rf"(.+?\.){_TOP}", name))}
    # A composite model, such as one with a vision tower, holds a language model under an attribute of its own.
    is_composite = any(isinstance(part, dict) and "model_type" in part for part in config.values())
    if not is_composite and (holder := min(filter(holds_a_base_model, with_heads), default=None)):
        if not (other := next((name for name in matrices if not name.startswith(holder)), None)):
            return holder
        if config:
            fix = f"say which model config.json describes, as with --tensors '{f'{container}.{holder}'.lstrip('.')}*'"
            raise Invalid(f"there is a model under {holder[:-1]}, and {other} beside it; {fix}")
    first = (matrices or [*tensors])[0].partition(".")[0] + "."
    if all(name.startswith(first) for name in matrices) and (first in with_heads or holds_a_base_model(first)):
        return first
    is_lightning = container == "state_dict" and first not in (own, "transformer.")
    return first if is_lightning and all(name.startswith(first) and name.count(".") > 1 for name in tensors) else ""


def renamed(tensors: StateDict, options: ExportOptions) -> StateDict:
    for rule, (pattern, replacement) in zip(options.rename, options.rename_rules(), strict=True):
        if not any(map(pattern.search, tensors)):
            raise Invalid(f"--rename {rule} matches no tensor; they have names such as {', '.join([*tensors][:3])}")
        tensors = _mapped(tensors, lambda name: pattern.sub(replacement, name))  # noqa: B023
    return tensors


def framework_of(names: Iterable[str]) -> str | None:
    """The framework whose own names these are, if Transformers does not know them."""
    return next((framework for name in names for framework, own in _OWN_NAMES.items() if own.search(name)), None)


def has_adapter(names: Iterable[str]) -> bool:
    return any(map(_OF_AN_ADAPTER.search, names))


def adapter_of(tensors: StateDict, config: Mapping[str, Any]) -> StateDict:
    """What PEFT saves of a model with a LoRA adapter: what is trained, without the adapter's own name."""
    matches = {name: match for name in tensors if (match := _OF_AN_ADAPTER.search(name))}
    adapters = sorted({match[2] for match in matches.values() if match[2]})
    if not adapters:  # PEFT has already made the selection.
        return _mapped(tensors, lambda name: _SAVED_MODULE.sub("", name))
    if len(adapters) > 1:
        raise Invalid(
            f"there are several adapters: {', '.join(adapters)}; choose one, as with --tensors '*.{adapters[0]}.*'"
        )
    if config.get("trainable_token_indices") or any(".parametrizations." in name for name in tensors):
        raise Unsupported("the adapter trains more than LoRA's matrices and whole modules; save it with PEFT")
    biases = {f"{name[: match.start()]}.base_layer.bias" for name, match in matches.items()}

    def is_saved(name: str) -> bool:
        if name in matches or _SAVED_MODULE.search(name) or _EMBEDDING_OF_A_BASE.search(name):
            return True
        is_trained = config.get("bias") == "all" or (config.get("bias") == "lora_only" and name in biases)
        return is_trained and name.endswith("bias") and ".original_module." not in name

    def saved_name(name: str) -> str:
        if match := matches.get(name):
            return f"{name[: match.start()]}.{match[1]}" + (match[3] or "") * (match[1] != "lora_magnitude_vector")
        return _SAVED_MODULE.sub("", name)

    return _mapped({name: tensor for name, tensor in tensors.items() if is_saved(name)}, saved_name)


def some_of(names: list[str]) -> str:
    """The subject and verb of a sentence about some tensors."""
    return f"{names[0]} is" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more are"


def _below(prefix: str, tensors: StateDict) -> StateDict:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _mapped(tensors: StateDict, new_name: Callable[[str], str]) -> StateDict:
    result: StateDict = {}
    for name, tensor in tensors.items():
        if not (new := new_name(name)):
            raise Invalid(f"{tensor.name} would be left without a name")
        if (twin := result.setdefault(new, tensor)) is not tensor:
            raise Invalid(f"both {twin.name} and {tensor.name} would be named {new}")
    return result
