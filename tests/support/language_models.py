"""More runs for `trainers.serve`: a tiny Llama with tied embeddings, under each framework that `export` reads.

Each saves steps 2 and 4 in the job's directory. Rank 0 also writes `base/` beside that: the untrained model with its
configuration and tokenizer. Where the framework has no converter, `truth.pt` there holds the last step's weights.
"""

import os
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import trainers  # isort: skip  It sets the environment that the frameworks read as they are imported.

import accelerate
import deepspeed
import lightning
import peft
import tokenizers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from megatron.core import dist_checkpointing
from torch.distributed._shard import sharded_tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

TOKENS = torch.arange(32).reshape(4, 8)
STEPS = (2, 4)


def is_first():
    return os.environ["RANK"] == "0"


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(101)}, "w0")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0")


def llama(job, lora=False):
    """The sizes are odd, so that ranks get unequal or padded shares."""
    sizes = {"vocab_size": 101, "hidden_size": 20, "intermediate_size": 37, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, use_cache=False))
    if is_first():
        model.save_pretrained(job.directory.parent / "base")
        tokenizer().save_pretrained(job.directory.parent / "base")
    if not lora:
        return model
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], modules_to_save=["model.norm"], lora_alpha=7)
    model = peft.get_peft_model(model, config)
    if is_first():
        config.save_pretrained(job.directory.parent / "adapter")
    return model


def record_truth(job, state):
    whole = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in state.items()}
    if is_first():
        torch.save(whole, job.directory.parent / "truth.pt")


def steps_of(model, optimizer):
    for step in STEPS:
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        yield step


def zero(stage, **more):
    sharding = trainers.zero(stage) | {"stage3_param_persistence_threshold": 0, "sub_group_size": 3000} | more
    return {"zero_allow_untested_optimizer": True, "zero_optimization": sharding, "bf16": {"enabled": True}}


def allow_fsdp_on_cpus():
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._reset_state = staticmethod(lambda: None)


def trainer(job, lora=False, stage=None, gathered=False, fsdp=None):
    model, options = llama(job, lora), {}
    if stage:
        config = zero(stage, stage3_gather_16bit_weights_on_model_save=gathered)
        options = {"deepspeed": config | {"train_micro_batch_size_per_gpu": "auto"}, "bf16": True}
    if fsdp:
        allow_fsdp_on_cpus()
        options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": fsdp, "auto_wrap_policy": "NO_WRAP"}}
    options |= {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": True}
    arguments = TrainingArguments(
        str(job.directory), optim="adamw_torch", max_steps=4, save_steps=2, learning_rate=0.01, **options
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS] * 32
    Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer()).train()


def plain_deepspeed(job, stage):
    """Two parameter groups, a frozen parameter and a buffer."""
    model = llama(job)
    model.model.layers[0].mlp.up_proj.weight.requires_grad = False
    model.model.register_buffer("scale", torch.rand(3))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == ndim]} for ndim in (2, 1)]
    config = zero(stage) | {"train_micro_batch_size_per_gpu": 4}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)
    for step in STEPS:
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        engine.save_checkpoint(job.directory, f"global_step{step}")
    if not stage:
        record_truth(job, model.state_dict())


def accelerated(job, fsdp=False):
    options = {}
    if fsdp:
        allow_fsdp_on_cpus()
        plugin = accelerate.FullyShardedDataParallelPlugin
        options["fsdp_plugin"] = plugin(
            fsdp_version=2, state_dict_type="SHARDED_STATE_DICT", auto_wrap_policy="NO_WRAP"
        )
    accelerator, model = accelerate.Accelerator(cpu=True, **options), llama(job)
    model, optimizer = accelerator.prepare(model, trainers.adam(model))
    for step in steps_of(model, optimizer):
        accelerator.save_state(job.directory / f"step_{step}")
    record_truth(job, model.state_dict())


def lit(job, is_sharded=False):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = llama(job)
            self.register_buffer("class_weights", torch.ones(3))

        def configure_model(self):
            if is_sharded:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return trainers.adam(self)

        def training_step(self, rows, _):
            return self.net(rows, labels=rows).loss

    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    if is_sharded:
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        options |= {"devices": 2, "plugins": [TorchElasticEnvironment()], "strategy": strategy}
    saver = ModelCheckpoint(job.directory, every_n_train_steps=2, save_top_k=-1)
    lightning.Trainer(max_steps=4, callbacks=[saver], **options).fit(Module(), torch.utils.data.DataLoader(TOKENS))


def sharded(job):
    """FSDP2, with some matrices cut by columns, under the keys of PyTorch's own tutorial."""
    model, mesh = llama(job), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(1) if p.shape == (37, 20) else None)
    for step in steps_of(model, optimizer := trainers.adam(model)):
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.save({"app": state, "rng": torch.get_rng_state()}, checkpoint_id=job.directory / f"step-{step}")


def sharded_safetensors(job):
    """DCP's writer for Hugging Face's format, with a file for each rank."""
    model = fully_shard(llama(job), mesh=dist.init_device_mesh("cpu", (2,)))
    writer = dcp.HuggingFaceStorageWriter(str(job.directory / "step-4"), save_distributed=True)
    dcp.save({name: tensor.clone() for name, tensor in model.state_dict().items()}, storage_writer=writer)
    record_truth(job, model.state_dict())


def wrapped(job):
    """A plain loop, whose model is wrapped for activation checkpointing, by torch.compile and by DDP."""
    model = llama(job)
    optimizer, plain = trainers.adam(model), model.state_dict()
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    outer = torch.nn.parallel.DistributedDataParallel(torch.compile(model))
    for step in steps_of(model, optimizer):
        parameters = dict(outer.named_parameters(remove_duplicate=False))
        state = {"model": parameters, "ema": {name: p * 0.5 for name, p in parameters.items()}}
        if is_first():
            torch.save(state | {"optimizer": optimizer.state_dict()}, job.directory / f"step-{step}.pt")
    record_truth(job, plain)


def verl(job, mesh=None, lora=False):
    """Each rank saves its state dict as verl's FSDP workers do. Without a mesh, that holds FSDP1's ShardedTensors."""
    model, rank, ranks = llama(job, lora), dist.get_rank(), dist.get_world_size()
    if mesh:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh)))
    for step in steps_of(model, optimizer := trainers.adam(model)):
        (actor := job.directory / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        state = model.state_dict() if mesh else {k: _in_rows(v, rank, ranks) for k, v in model.state_dict().items()}
        torch.save(state, actor / f"model_world_size_{ranks}_rank_{rank}.pt")
        torch.save(optimizer.state_dict(), actor / f"optim_world_size_{ranks}_rank_{rank}.pt")
        (critic := actor.with_name("critic")).mkdir(exist_ok=True)
        torch.save({"score.weight": torch.ones(1, 20)}, critic / f"model_world_size_{ranks}_rank_{rank}.pt")
        dist.barrier()
        if is_first():
            model.config.save_pretrained(actor / "huggingface")
            tokenizer().save_pretrained(actor / "huggingface")
            torch.save({"step": step}, actor.with_name("data.pt"))
            (job.directory / "latest_checkpointed_iteration.txt").write_text(str(step))
    record_truth(job, model.state_dict())


def _in_rows(tensor, rank, ranks):
    chunks = tensor.chunk(ranks)
    corner = [sum(map(len, chunks[:rank])), *[0] * (tensor.ndim - 1)]
    shard = sharded_tensor.Shard.from_tensor_and_offsets(chunks[rank].clone(), corner, rank)
    return sharded_tensor.init_from_local_shards([shard], *tensor.shape)


def megatron(job, is_legacy=False):
    """Its own writer and its own names, with one matrix cut by columns as tensor parallelism does."""
    trainers.let_megatron_save_on_cpus()
    llama(job)
    whole = {
        "embedding.word_embeddings.weight": torch.rand(8, 6),
        "decoder.layers.mlp.linear_fc2.weight": torch.rand(6, 8),
    }
    rank, shard = dist.get_rank(), dist_checkpointing.ShardedTensor.from_rank_offsets
    own = {name: tensor.chunk(2, axis)[rank].clone() for axis, (name, tensor) in enumerate(whole.items())}
    (directory := job.directory / "iter_0000004").mkdir(exist_ok=True)
    if is_legacy:
        (directory / f"mp_rank_{rank:02}").mkdir()
        torch.save({"model": own, "iteration": 4}, directory / f"mp_rank_{rank:02}/model_optim_rng.pt")
    else:
        state = {name: shard(name, tensor, (axis, rank, 2)) for axis, (name, tensor) in enumerate(own.items())}
        moments = {name: shard(f"optimizer.state.exp_avg.{name}", own[name], (0, rank, 2)) for name in own}
        dist_checkpointing.save({"model": state, "optimizer": moments}, str(directory))
    dist.barrier()
    if is_first():
        (job.directory / "latest_checkpointed_iteration.txt").write_text("4")
    record_truth(job, whole)


if __name__ == "__main__":
    vars(trainers).update(
        {f"trainer_zero_{stage}": partial(trainer, stage=stage) for stage in (1, 2, 3)},
        **{f"deepspeed_zero_{stage}": partial(plain_deepspeed, stage=stage) for stage in (0, 1, 2, 3)},
        trainer=trainer,
        trainer_zero_3_gathered=partial(trainer, stage=3, gathered=True),
        trainer_fsdp=partial(trainer, fsdp="SHARDED_STATE_DICT"),
        trainer_fsdp_full=partial(trainer, fsdp="FULL_STATE_DICT"),
        lora=partial(trainer, lora=True),
        lora_zero_3=partial(trainer, lora=True, stage=3),
        lora_fsdp=partial(trainer, lora=True, fsdp="SHARDED_STATE_DICT"),
        accelerate_plain=accelerated,
        accelerate_fsdp=partial(accelerated, fsdp=True),
        lightning_plain=lit,
        lightning_sharded=partial(lit, is_sharded=True),
        dcp_fsdp=sharded,
        dcp_safetensors=sharded_safetensors,
        wrapped=wrapped,
        verl_fsdp=partial(verl, mesh={"fsdp": 3}),
        verl_hybrid=partial(verl, mesh={"ddp": 2, "fsdp": 2}),
        verl_sharded_tensors=verl,
        verl_lora=partial(verl, mesh={"fsdp": 2}, lora=True),
        megatron_dist=megatron,
        megatron_legacy=partial(megatron, is_legacy=True),
    )
    trainers.serve()
    os._exit(0)
