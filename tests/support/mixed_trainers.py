"""More runs for `trainers.serve`: those with fp32 masters, or whose optimizer's state has a form of its own."""

import os
import queue
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import trainers  # isort: skip  It sets the environment that the frameworks read as they are imported.

import deepspeed
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, OptimizerConfig
from megatron.core.optimizer.optimizer import param_group_identifier_keys
from torch.distributed.fsdp import fully_shard


def _config(stage, **zero):
    return {"zero_allow_untested_optimizer": True, "zero_optimization": trainers.zero(stage) | zero}


def _trainer(stage, **zero):
    config = _config(stage, **zero) | {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": True}}
    return lambda job: trainers.with_trainer(job, deepspeed=config, bf16=True, use_cpu=True)


def _deepspeed(stage):
    def train(job):
        config = _config(stage) | {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
        model = trainers.Model()
        engine, *_ = deepspeed.initialize(model=model, optimizer=trainers.adam(model), config=config)
        engine.load_checkpoint(job.directory)
        job.started(engine.global_steps)
        for step in range(engine.global_steps + 1, job.steps + 1):
            engine.backward(engine(trainers.ROWS.bfloat16())["loss"])
            engine.step()
            if step % 2 == 0:
                engine.save_checkpoint(job.directory)

    return train


def _megatron(is_legacy):
    def train(job):
        """Its own mixed-precision optimizer and writer. The distributed optimizer needs a GPU."""
        torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
        filesystem_async._results_queue = queue.Queue()
        model = trainers.Model().bfloat16()
        torch.Tensor.type, real = (lambda tensor: "torch.cuda.BFloat16Tensor"), torch.Tensor.type
        torch.tensor, make = (lambda data, device=None, **options: make(data, **options)), torch.tensor
        adam = trainers.adam(model)
        adam.param_groups[0] |= dict.fromkeys(param_group_identifier_keys, 1)  # by which it matches groups on loading
        optimizer = Float16OptimizerWithFloat16Params(adam, OptimizerConfig(bf16=True), None, None)
        torch.Tensor.type, torch.tensor = real, make
        tracker, file = (
            job.directory / "latest_checkpointed_iteration.txt",
            f"mp_rank_{dist.get_rank():02}/model_optim_rng.pt",
        )

        def update(step):
            torch.manual_seed(step)
            for master in optimizer.fp32_from_float16_groups[0]:
                master.grad = torch.rand_like(master)
            optimizer.optimizer.step()
            optimizer._copy_main_params_to_model_params()

        def sharded(step):
            shard = dist_checkpointing.ShardedTensor.from_rank_offsets
            weights = {name: shard(name, p, (0, dist.get_rank(), 2)) for name, p in model.named_parameters()}
            return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights), "iteration": step}

        if start := int(tracker.read_text()) if tracker.exists() else 0:
            update(0)  # The optimizer has no state to load into before its first step.
            directory = job.directory / f"iter_{start:07}"
            with torch.no_grad():
                state = (
                    torch.load(directory / file) if is_legacy else dist_checkpointing.load(sharded(0), str(directory))
                )
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        job.started(start)
        for step in range(start + 2, job.steps + 1, 2):
            update(step)
            (directory := job.directory / f"iter_{step:07}").mkdir(exist_ok=True)
            if is_legacy:
                (directory / file).parent.mkdir()
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": step}
                torch.save(state, directory / file)
            else:
                dist_checkpointing.save(sharded(step), str(directory))
            dist.barrier()
            if dist.get_rank() == 0:
                tracker.write_text(str(step))

    return train


def like_verl(job):
    """Each rank saves its DTensors with torch.save, under verl's names."""
    model = fully_shard(trainers.Model(), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer, rank = trainers.adam(model), dist.get_rank()
    tracker = job.directory / "latest_checkpointed_iteration.txt"
    if start := int(tracker.read_text()) if tracker.exists() else 0:
        for name, part in {"model": model, "optim": optimizer}.items():
            part.load_state_dict(
                torch.load(job.directory / f"global_step_{start}/actor/{name}_world_size_2_rank_{rank}.pt")
            )
    job.started(start)
    for step in range(start + 2, job.steps + 1, 2):
        trainers.update(model, optimizer)
        (actor := job.directory / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), actor / f"model_world_size_2_rank_{rank}.pt")
        torch.save(optimizer.state_dict(), actor / f"optim_world_size_2_rank_{rank}.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, actor / f"both_{rank}.pt")
        dist.barrier()
        if rank == 0:
            torch.save({"step": step}, actor.with_name("data.pt"))
            tracker.write_text(str(step))


if __name__ == "__main__":
    vars(trainers).update(
        {f"trainer_zero_{stage}": _trainer(stage) for stage in (1, 2, 3)},
        **{f"deepspeed_zero_{stage}": _deepspeed(stage) for stage in (0, 1, 2, 3)},
        trainer_zero_3_gathered=_trainer(3, stage3_gather_16bit_weights_on_model_save=True),
        megatron_legacy=_megatron(is_legacy=True),
        megatron_torch_dist=_megatron(is_legacy=False),
        like_verl=like_verl,
    )
    trainers.serve()
    os._exit(0)
