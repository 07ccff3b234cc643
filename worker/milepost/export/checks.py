"""Checks a model's tensors against its configuration, since Transformers fills whatever is missing with noise."""

import re
from collections.abc import Mapping
from typing import Any

from milepost.archive.tensors.files import ArchiveTensors
from milepost.archive.tensors.reading import read_boxes, slabs
from milepost.archive.tensors.stored import StoredTensor
from milepost.archive.tensors.writing import SLAB_ELEMENTS
from milepost.codec.memory import are_same
from milepost.errors import Unsupported
from milepost.export.names import StateDict, some_of

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.+\.)?(embed_tokens|wte|word_embeddings|shared)\.weight")
_LAYER = re.compile(r"(?:model\.layers|transformer\.h)\.(\d+)\.")
_HEADS = re.compile(r"(.+\.)?(lm_head|embed_out|output|output_layer|decoder|head|proj_out)\.(.+\.)?weight")
_IF_UNCHANGED = "if that is meant, give --config a directory without weights"


def embedding_of(tensors: StateDict) -> StoredTensor | None:
    """The input embedding that the head could be tied to."""
    shape = tensors[HEAD].shape if HEAD in tensors else None
    return next((t for name, t in tensors.items() if _EMBEDDING.fullmatch(name) and t.shape == shape), None)


def are_equal(archive: ArchiveTensors, one: StoredTensor, other: StoredTensor) -> bool:
    """Whether two tensors of one shape have the same bits. They are read only if they are stored apart."""
    if one.pieces == other.pieces or one.dtype != other.dtype:
        return one.dtype == other.dtype
    for _, boxes in slabs([one, other], SLAB_ELEMENTS):
        first, second = read_boxes(archive, [*zip((one, other), boxes, strict=True)])
        if not are_same(*(array.reshape(-1).view("u1").data for array in (first, second))):
            return False
    return True


def check_fits(tensors: StateDict, config: Mapping[str, Any], supplied: set[str], checkpoint: str) -> list[str]:
    """Raises Unsupported if weights are certainly missing or of another model. Returns warnings if they may be."""
    what = f"the weights of {checkpoint} do not fit config.json"
    layers, count = {int(m[1]) for name in tensors if (m := _LAYER.match(name))}, config.get("num_hidden_layers")
    if (
        layers
        and type(count) is int
        and (layer := next((n for n in range(count) if n not in layers), None)) is not None
    ):
        raise Unsupported(f"{what}: it has {count} layers, and they lack layer {layer}")
    expected = config.get("vocab_size"), config.get("hidden_size")
    if (embedding := tensors.get("model.embed_tokens.weight")) and all(expected) and embedding.shape != expected:
        raise Unsupported(
            f"{what}: its vocab_size and hidden_size are {expected}, and the embedding is {embedding.shape}"
        )
    # A reward model or a classifier is often given the configuration of its base, and has a head of its own.
    is_causal = str(config.get("architectures")).endswith(("ForCausalLM']", "LMHeadModel']"))
    has_no_head = all(name.startswith("model.") and not _HEADS.fullmatch(name) for name in tensors)
    if is_causal and has_no_head and config.get("tie_word_embeddings") is False:
        raise Unsupported(f"{what}: they lack {HEAD}, and it does not tie that to the embedding")
    longest = max((length for tensor in tensors.values() for length in tensor.shape), default=0)
    if is_causal and type(words := config.get("vocab_size")) is int and longest < words:
        raise Unsupported(f"{what}: they have no embedding for its {words:,} tokens")
    if not supplied:
        return []
    # Transformers adds or drops the base model's prefix as it loads, and the head may be tied or renamed.
    own, theirs = (
        {_without_prefix(name, config): name for name in names if name not in (HEAD, "embed_out.weight")}
        for names in (tensors, supplied)
    )
    missing = sorted(name for key, name in theirs.items() if key not in own and name.endswith(".weight"))
    unknown = [name for key, name in own.items() if key not in theirs]
    if missing and unknown and len(unknown) == len(own):
        raise Unsupported(f"{what}: they have names such as {unknown[0]}, and its model {missing[0]}; use --rename")
    if missing and not unknown:
        raise Unsupported(f"{some_of(missing)} in the model of --config, and not in {checkpoint}; {_IF_UNCHANGED}")
    # Transformers renames and fuses some weights as it loads them, so other names do not prove that any is missing.
    return [f"{some_of(missing)} in the model of --config, and not in {checkpoint} by that name"] if missing else []


def _without_prefix(name: str, config: Mapping[str, Any]) -> str:
    first, _, rest = name.partition(".")
    return rest if rest and (first in ("model", "transformer") or first in str(config.get("model_type"))) else name
