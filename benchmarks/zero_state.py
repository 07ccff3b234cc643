"""Trains the model with Hugging Face's Trainer and DeepSpeed ZeRO in bf16, and lets them save it.

On a GPU it is one rank, and on CPUs two. The optimizer is torch's own, so that nothing has to be compiled.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from benchmarks import training
from benchmarks.training import BATCH, DEVICE, LENGTH

RANKS = 1 if DEVICE == "cuda" else 2


def train(directory: Path, stage: int, layers: int, width: int, steps: int) -> None:
    torch.manual_seed(0)
    text, model = training.python_source(), training.llama(layers, width)
    size = f"{model.num_parameters() / 1e6:.0f}M parameters"
    starts = torch.randint(len(text) - LENGTH, (steps * BATCH * RANKS, 1))
    rows = [{"input_ids": row, "labels": row} for row in text[starts + torch.arange(LENGTH)].long()]
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 32 * width * width)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": stage == 3, **buckets},
    }
    arguments = TrainingArguments(
        str(directory.parent),
        deepspeed=config,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        save_steps=steps,
        optim="adamw_torch",
        learning_rate=training.LEARNING_RATE,
        adam_beta1=training.BETAS[0],
        adam_beta2=training.BETAS[1],
        weight_decay=training.WEIGHT_DECAY,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=training.warm_up_steps(steps),
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    result = Trainer(model, arguments, train_dataset=rows).train()
    print(f"ZeRO-{stage}, {steps} steps: mean loss {result.training_loss:.2f}, {size}", flush=True)


def as_rank(rank: int, rendezvous: str, *arguments: object) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", NCCL_SOCKET_IFNAME="lo", DS_ACCELERATOR=DEVICE)
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it would try the compilers, and on CPUs build one
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}/file", rank=rank, world_size=RANKS)
    train(*arguments)
    dist.barrier()
    os._exit(0)  # With ZeRO-2 and NCCL, the interpreter hangs as it shuts down.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="Trainer names it checkpoint-STEPS")
    for option in ("layers", "width", "steps"):
        parser.add_argument(option, type=int)
    parser.add_argument("--stage", type=int, choices=(2, 3), default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as rendezvous:
        arguments = rendezvous, options.directory, options.stage, options.layers, options.width, options.steps
        if RANKS == 1:
            as_rank(0, *arguments)
        else:
            torch.multiprocessing.start_processes(as_rank, arguments, RANKS, start_method="fork")
