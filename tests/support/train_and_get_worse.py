"""A real Trainer run on a tiny Llama with a tokenizer. It trains on noise in its second half, and so gets worse.

It knows nothing of Milepost. It also writes the held-out text, and its own perplexity on that at each save.
"""

import argparse
import inspect
import json
import sys
from pathlib import Path

import tokenizers
import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

WINDOW, BATCH, STEPS, NOISE = 32, 8, 80, range(41, 79)


def main(directory, data):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, pad_token=chr(0))
    text = inspect.getsource(argparse)
    (data / "held-out.txt").write_text(held_out := text[-64 * WINDOW :])
    rows = tokenizer(text[: STEPS * BATCH * WINDOW], return_tensors="pt").input_ids.reshape(-1, WINDOW)
    noisy = rows[(NOISE.start - 1) * BATCH : (NOISE.stop - 1) * BATCH]
    noisy.copy_(torch.randint_like(noisy, 128))
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=128, max_position_embeddings=WINDOW, tie_word_embeddings=True, **shape)
    model, truth = LlamaForCausalLM(config), {}

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

    class Measure(TrainerCallback):
        def on_save(self, args, state, control, **_):
            windows = tokenizer(held_out, return_tensors="pt").input_ids.reshape(-1, WINDOW)
            with torch.no_grad():
                truth[state.global_step] = model(windows, labels=windows).loss.exp().item()
            (data / "truth.json").write_text(json.dumps(truth))

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    pace = {"max_steps": STEPS, "save_steps": 10, "learning_rate": 3e-3, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(directory, per_device_train_batch_size=BATCH, **pace, **quiet)
    examples = [{"input_ids": row, "labels": row} for row in rows]
    InOrder(model, arguments, train_dataset=examples, processing_class=tokenizer, callbacks=[Measure()]).train()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
