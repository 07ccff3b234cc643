"""A real Hugging Face Trainer run on a tiny Llama. It knows nothing of Milepost."""

import argparse
import inspect
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def train(directory, steps, stop_at=None, resume=False, **options):
    """Saves every 5 steps. Returns the step that it started from, and the final weights."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **shape))
    text = torch.tensor(list(inspect.getsource(argparse).encode()[: 32 * 400])).reshape(-1, 32)
    rows = [{"input_ids": row, "labels": row} for row in text]
    cadence = {"save_steps": 5, "eval_steps": 5, "logging_steps": 5, "eval_strategy": "steps"}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(str(directory), max_steps=steps, learning_rate=3e-3, **cadence, **quiet, **options)
    started = []

    class Begin(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            started.append(state.global_step)

    trainer = Trainer(
        model, arguments, train_dataset=rows[16:], eval_dataset=rows[:16], callbacks=[StopAt(stop_at), Begin()]
    )
    trainer.train(resume_from_checkpoint=resume or None)
    return started[0], model.state_dict()


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
