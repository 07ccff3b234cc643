"""`export` tells a trainer's prefixes from the model's own, and refuses no sound model, whatever its architecture."""

import pytest
import torch

from support.exports import prefixed

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.filterwarnings("ignore")]
SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SMALL | {"num_key_value_heads": 2}
VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION |= {"image_size": 8, "patch_size": 4}
ARCHITECTURES = {
    "LlamaForCausalLM": GROUPED,
    "LlamaModel": GROUPED,
    "LlamaForSequenceClassification": GROUPED,
    "Gemma2ForCausalLM": GROUPED | {"head_dim": 8},
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 2},
    "Qwen3MoeForCausalLM": GROUPED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
    "GPT2LMHeadModel": SMALL,
    "GPTNeoXForCausalLM": SMALL,
    "OPTForCausalLM": SMALL | {"ffn_dim": 8, "word_embed_proj_dim": 8},
    "BloomForCausalLM": SMALL,
    "MambaForCausalLM": SMALL,
    "BertForMaskedLM": SMALL,
    "DebertaV2ForSequenceClassification": SMALL | {"pooler_hidden_size": 16},
    "BertModel": SMALL,
    "CLIPModel": {"text_config": SMALL, "vision_config": VISION},
    "DistilBertForQuestionAnswering": SMALL,
    "XLMRobertaForSequenceClassification": SMALL,
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1},
    "BartForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1},
    "ViTForImageClassification": VISION,
    "LlavaForConditionalGeneration": {"text_config": GROUPED, "vision_config": VISION},
}
WRAPPERS = {
    "bare": lambda state: state,
    "keyed": lambda state: {"model": prefixed("module.", state)},
    "lightning": lambda state: {"state_dict": prefixed("model.", state), "pytorch-lightning_version": "2.6"},
    "lightning, another name": lambda state: {"state_dict": prefixed("net._orig_mod.", state)},
    "beside a loss": lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(3)}},
    "in a module": lambda state: prefixed("net.", state),
    "in a module, as model": lambda state: prefixed("model.", state),
    "under state_dict": lambda state: {"state_dict": state},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_loads_with_every_weight_in_its_place(cli, tmp_path, name, wrapper):
    import transformers

    kind = getattr(transformers, name)
    (model := kind(kind.config_class(**ARCHITECTURES[name]))).save_pretrained(tmp_path / "base")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    torch.save(WRAPPERS[wrapper](model.state_dict()), tmp_path / "step-1.pt")
    cli("archive", tmp_path / "step-1.pt", tmp_path / "store")
    result = cli("export", tmp_path / "store", tmp_path / "out", "--config", tmp_path / "base")
    loaded, report = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert result["kind"] == "model" and not report["missing_keys"] and {*report["unexpected_keys"]} <= {"loss.weight"}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
