"""Tiny training runs on the real frameworks. Each saves every two steps, and resumes by the framework's own means.

This process imports everything once, and forks the ranks for each request on its standard input.
"""

# ruff: noqa: E402
import gc
import hashlib
import importlib.util
import json
import os
import queue
import re
import signal
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", JAX_PLATFORMS="cpu", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
gc.disable()  # It would walk the growing heap again and again during the imports, and in each rank copy its pages.

import accelerate
import deepspeed
import lightning
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from click.testing import CliRunner
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from milepost.cli import milepost
from milepost.format import records
from milepost.policy import fields

if importlib.util.find_spec("orbax"):
    import orbax.checkpoint as ocp

LOSSES = {2: 0.5, 4: 0.25, 6: float("nan"), 8: 0.75, 10: 1.0}
ROWS = torch.ones(2, 8)


class Job:
    def __init__(self, directory, policy, report, steps, die_at=None):
        self.directory, self._policy, self._report, self.steps = Path(directory), policy, report, steps
        self._die_at = die_at

    def started(self, step):
        self._note(started=step)

    def reached(self, step, *tensors):
        whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
        data = b"".join(torch.as_tensor(t).detach().float().numpy().tobytes() for t in whole)
        self._note(**{str(step): hashlib.sha256(data).hexdigest()})

    def saved(self):
        """Milepost archives and prunes between the saves, under the framework's own rotation."""
        if dist.is_initialized():
            dist.barrier()
        if os.environ["RANK"] == "0":
            result = CliRunner().invoke(milepost, ["sync", "-f", self._policy], catch_exceptions=False)
            assert result.exit_code == 0, result.output
        if dist.is_initialized():
            dist.barrier()

    def arm(self):
        """The rank is killed as it is about to create the file that `die_at` matches."""

        def check(path):
            if self._die_at and isinstance(path, str | Path) and re.search(self._die_at, str(path)):
                os.kill(os.getpid(), signal.SIGKILL)

        def audit(event, arguments):
            if event == "open" and arguments[2] & os.O_CREAT:
                check(arguments[0])
            elif event in ("os.rename", "os.symlink"):
                check(arguments[1])

        save = torch.save
        torch.save = lambda state, file, *rest, **options: check(file) or save(state, file, *rest, **options)
        sys.addaudithook(audit)

    def _note(self, **facts):
        if os.environ["RANK"] == "0":
            with open(self._report, "a") as report:
                print(json.dumps(facts), file=report)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, rows, labels=None):
        return {"loss": self.layer(rows).square().mean()}


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def update(model, optimizer):
    optimizer.zero_grad()
    model(ROWS)["loss"].backward()
    optimizer.step()


def with_trainer(job, **options):
    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            job.started(state.global_step)

        def on_step_end(self, args, state, control, model, **_):
            job.reached(state.global_step, *model.parameters())

        def on_save(self, args, state, control, **_):
            job.saved()

    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    cadence = {"max_steps": job.steps, "save_steps": 2, "save_total_limit": 2, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(str(job.directory), optim="adamw_torch", **cadence, **quiet, **options)
    trainer = Trainer(Model(), arguments, train_dataset=[{"rows": ROWS[0]}] * 256, callbacks=[Hooks()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(job.directory))


def plain_trainer(job):
    with_trainer(job, use_cpu=True)


def trainer_with_deepspeed(job):
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_allow_untested_optimizer": True}
    with_trainer(job, deepspeed=config | {"zero_optimization": zero(2)})


def trainer_with_fsdp(job):
    # Accelerate offers FSDP only on accelerators, although FSDP2 runs on a mesh of CPUs.
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._reset_state = staticmethod(lambda: None)
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "auto_wrap_policy": "NO_WRAP"}
    with_trainer(job, use_cpu=True, fsdp=True, fsdp_config=config)


def with_accelerate(job):
    project = accelerate.utils.ProjectConfiguration(
        project_dir=str(job.directory.parent), automatic_checkpoint_naming=True, total_limit=2
    )
    accelerator, model = accelerate.Accelerator(cpu=True, project_config=project), Model()
    model, optimizer = accelerator.prepare(model, adam(model))
    accelerator.register_for_checkpointing(counter := torch.nn.BatchNorm1d(1))
    if os.listdir(job.directory):
        accelerator.load_state()
    job.started(start := int(counter.num_batches_tracked))
    for step in range(start + 1, job.steps + 1):
        update(model, optimizer)
        job.reached(step, *model.parameters())
        if step % 2 == 0:
            counter.num_batches_tracked.fill_(step)
            project.iteration = step  # Loading does not bring its counter back.
            accelerator.save_state()
            job.saved()


def with_lightning(job, save_last=True, strategy="auto"):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def configure_model(self):
            if isinstance(strategy, ModelParallelStrategy):
                fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return adam(self)

        def training_step(self, rows, _):
            self.log("eval_loss", LOSSES.get(self.global_step + 1, 9.0))
            return self.model(rows)["loss"]

        def on_train_start(self):
            job.started(self.global_step)

        def on_train_batch_start(self, *_):
            if self.global_step % 2 == 0:
                job.saved()

        def on_train_batch_end(self, *_):
            job.reached(self.global_step, *self.parameters())

    # A name with neither the step nor the metric, which must then be read from inside.
    saver = ModelCheckpoint(job.directory, "{epoch}", "eval_loss", save_last=save_last, save_top_k=3)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = {"devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]} if dist.is_initialized() else {}
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=job.steps // 2, callbacks=[saver], **ranks, **quiet
    )
    trainer.fit(
        Module(), torch.utils.data.DataLoader(torch.ones(16, 8), batch_size=8 // trainer.world_size), ckpt_path="last"
    )


def lightning_with_a_link(job):
    with_lightning(job, save_last="link")


def lightning_with_shards(job):
    with_lightning(job, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1))


def zero(stage):
    return {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}


def with_deepspeed(job):
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero(3), "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=(model := Model()), optimizer=adam(model), config=config)
    engine.load_checkpoint(job.directory)
    job.started(engine.global_steps)
    for step in range(engine.global_steps + 1, job.steps + 1):
        engine.backward(engine(ROWS)["loss"])
        engine.step()
        job.reached(step, *map(deepspeed.utils.safe_get_full_fp32_param, model.parameters()))
        if step % 2 == 0:
            engine.save_checkpoint(job.directory)
            job.saved()


def with_dcp(job):
    model = fully_shard(Model(), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = adam(model)
    start = max((int(name.removeprefix("step-")) for name in os.listdir(job.directory)), default=0)
    if start:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=job.directory / f"step-{start}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    job.started(start)
    for step in range(start + 1, job.steps + 1):
        update(model, optimizer)
        job.reached(step, *model.parameters())
        if step % 2 == 0:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=job.directory / f"step-{step}")
            job.saved()


def let_megatron_save_on_cpus():
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    # Its own queue starts a second interpreter, and a blocking save only uses it within this process.
    filesystem_async._results_queue = queue.Queue()


def with_megatron(job):
    """Its writer and reader. The training loop needs a GPU, so the tracker is handled here as it is there."""
    let_megatron_save_on_cpus()
    tracker, weight, step = job.directory / "latest_checkpointed_iteration.txt", torch.rand(4, 8), 0

    def state():
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets("weight", weight, (0, dist.get_rank(), 2))
        return {"weight": shard, "iteration": step}

    if tracker.exists():
        loaded = dist_checkpointing.load(state(), str(job.directory / f"iter_{int(tracker.read_text()):07}"))
        weight, step = loaded["weight"], loaded["iteration"]
    job.started(step)
    while step < job.steps:
        weight, step = weight.sin(), step + 1
        job.reached(step, weight)
        if step % 2 == 0:
            (directory := job.directory / f"iter_{step:07}").mkdir(exist_ok=True)
            dist_checkpointing.save(state(), str(directory))
            dist.barrier()
            if dist.get_rank() == 0:
                tracker.write_text(str(step))
            job.saved()


def with_orbax(job):
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(2), best_fn=lambda metrics: metrics["eval_loss"]
    )
    with ocp.CheckpointManager(job.directory, options=options) as manager:
        state = {"weight": np.linspace(0, 1, 64, dtype=np.float32)}
        if start := manager.latest_step() or 0:
            state = manager.restore(start, args=ocp.args.Composite(items=ocp.args.StandardRestore(state)))["items"]
        job.started(start)
        for step in range(start + 1, job.steps + 1):
            state = {"weight": np.sin(state["weight"])}
            job.reached(step, state["weight"])
            if step % 2 == 0:
                items = ocp.args.Composite(items=ocp.args.StandardSave(state))
                manager.save(step, args=items, metrics={"eval_loss": LOSSES[step]})
                manager.wait_until_finished()
                job.saved()


class WideModel(torch.nn.Sequential):
    """Large enough for its masters to be worth finding. One size is odd, so that a rank's share needs padding."""

    def __init__(self):
        super().__init__(torch.nn.Linear(768, 1001), torch.nn.Linear(1001, 511), torch.nn.Linear(511, 1024))

    def forward(self, rows, labels=None):
        return {"loss": super().forward(rows.to(self[0].weight.dtype)).square().mean()}


def masters_of_zero(job, stage):
    sharding = zero(stage) | dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2_000_000)
    sharding["stage3_gather_16bit_weights_on_model_save"] = stage == 3
    config = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": True}, "zero_optimization": sharding}
    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    model, rows = WideModel(), [{"rows": row} for row in torch.randn(32, 768)]
    cadence = {"max_steps": job.steps, "save_steps": job.steps, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(
        str(job.directory), optim="adamw_torch", deepspeed=config, bf16=True, use_cpu=True, **cadence, **quiet
    )
    Trainer(model, arguments, train_dataset=rows).train()


def masters_of_zero_2(job):
    masters_of_zero(job, 2)


def masters_of_zero_3(job):
    masters_of_zero(job, 3)


def masters_of_megatron(job):
    """As its distributed optimizer saves them: one flat bucket, last parameter first, of which each rank has half."""
    let_megatron_save_on_cpus()
    optimizer, rank = adam(model := WideModel()), dist.get_rank()
    for _ in range(job.steps):
        optimizer.zero_grad()
        model(torch.randn(8, 768))["loss"].backward()
        optimizer.step()
    sharded = dist_checkpointing.ShardedTensor.from_rank_offsets
    state = {
        name: sharded(f"decoder.layers.{name}", tensor.bfloat16(), replica_id=rank)
        for name, tensor in model.state_dict().items()
    }
    for key in ("param", "exp_avg", "exp_avg_sq"):
        flat = [(p.detach() if key == "param" else optimizer.state[p][key]).flatten() for p in model.parameters()]
        bucket = torch.cat([torch.nn.functional.pad(tensor, (0, -len(tensor) % 64)) for tensor in reversed(flat)])
        name = f"optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_{torch.bfloat16, torch.float32}.bucket_idx_0"
        state[key] = sharded(f"{name}.{key}", bucket.chunk(2)[rank].clone(), (0, rank, 2))
    (directory := job.directory / f"iter_{job.steps:07}").mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(directory))


def as_rank(rank, ranks, rendezvous, name, request):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if ranks > 1:
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
        dist.init_process_group("gloo", f"file://{rendezvous}/file", rank=rank, world_size=ranks)
    else:
        del os.environ["LOCAL_RANK"]
    torch.manual_seed(0)
    job = Job(**request)
    job.arm()
    globals()[name](job)


def build_models(*models):
    """Milepost builds each on its first use, which would be once in every run."""
    for model in models:
        model.model_rebuild()
        build_models(*model.__subclasses__())


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    deepspeed.ops.__compatible_ops__.clear()  # or it would compile one
    torch.optim.AdamW([torch.zeros(1)])  # Its first use imports a great deal.
    build_models(fields.Model, records.Record)
    gc.freeze()  # The frameworks ask for collections themselves.
    for name, ranks, request in map(json.loads, sys.stdin):
        with tempfile.TemporaryDirectory() as rendezvous:
            try:
                torch.multiprocessing.start_processes(
                    as_rank, (ranks, rendezvous, name, request), ranks, start_method="fork"
                )
                outcome = "finished"
            except torch.multiprocessing.ProcessExitedException as error:
                outcome = "killed" if error.signal_name == "SIGKILL" else str(error)
            except torch.multiprocessing.ProcessRaisedException as error:
                outcome = str(error)
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    serve()
    os._exit(0)  # Unloading it all takes seconds.
