"""Tiny training runs on tools that Milepost has no module for. Each saves every two steps with the tool's own writer.

This process imports the tools once, and forks for each request on its standard input. `trainer_server` is its client.
"""

# ruff: noqa: E402
import ctypes
import gc
import hashlib
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

SCRATCH = tempfile.TemporaryDirectory()  # Keras writes its settings when it is imported.
os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=SCRATCH.name, OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(CUDA_VISIBLE_DEVICES="")
gc.disable()  # It would walk the growing heap again and again during the imports.

import gymnasium
import keras
import torch
from click.testing import CliRunner
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from milepost.cli import milepost
from milepost.format import records
from milepost.policy import fields

WIDTH = 64


class Job:
    """One attempt at a run. `die_at` is a step, and the file size or file name at which that step's save is killed."""

    def __init__(self, directory, report, steps, policy=None, die_at=None):
        self.directory, self.steps = Path(directory), steps
        self._report, self._policy = report, policy
        self._fatal_step, self._fatal_point = die_at or (None, None)

    def started(self, step, *state):
        self._note("started", step, state)

    def reached(self, step, *state):
        """Reports a digest of the state. Call it just before the tool saves the step."""
        self._note("reached", step, state)
        if step == self._fatal_step:
            die = die_before_opening if isinstance(self._fatal_point, str) else die_when_a_file_reaches
            die(self._fatal_point)

    def saved(self, step):
        """Lets Milepost archive and prune between the saves, while the tool is running."""
        if self._policy and step % 2 == 0:
            result = CliRunner().invoke(milepost, ["sync", "-f", self._policy], catch_exceptions=False)
            assert result.exit_code == 0, result.output

    def newest(self, pattern):
        """The file with the highest number, as a script finds it for a tool that must be given a path."""
        paths = self.directory.glob(pattern)
        return max(paths, key=lambda path: int(re.search(r"\d+", path.name)[0]), default=None)

    def _note(self, event, step, state):
        data = b"".join(torch.as_tensor(part).detach().numpy().tobytes() for part in state)
        with open(self._report, "a") as report:
            print(json.dumps([event, step, hashlib.sha256(data).hexdigest()]), file=report)


def die_when_a_file_reaches(size):
    """Ends the process inside the write that passes `size`, also if C code such as HDF5 makes that write.

    The kernel sends SIGXFSZ at the limit. The handler is C's `_exit`, so the tool cannot flush or clean up anything.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGXFSZ, libc._exit)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def die_before_opening(name):
    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def rows_of(step):
    """Each step has data of its own, so that a repeated or skipped step changes the weights."""
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step))


def model_and_optimizer():
    model = torch.nn.Linear(WIDTH, WIDTH)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def update(model, optimizer, step):
    optimizer.zero_grad()
    model(rows_of(step)).square().mean().backward()
    optimizer.step()


def with_fvcore(job):
    """Detectron2's loop: `model_0000003.pth` after four steps, `last_checkpoint`, and `model_final.pth`."""
    model, optimizer = model_and_optimizer()
    checkpointer = Checkpointer(model, str(job.directory), optimizer=optimizer)
    periodic = PeriodicCheckpointer(checkpointer, period=2, max_iter=job.steps, max_to_keep=2)
    start = checkpointer.resume_or_load("").get("iteration", -1) + 1
    job.started(start, *model.parameters())
    for step in range(start + 1, job.steps + 1):
        update(model, optimizer, step)
        job.reached(step, *model.parameters())
        periodic.step(step - 1)
        job.saved(step)


def with_ignite(job, n_saved=1):
    """Ignite deletes its oldest save first, then writes under a random name, and renames that to `checkpoint_4.pt`."""
    model, optimizer = model_and_optimizer()
    trainer = Engine(lambda engine, _: update(model, optimizer, engine.state.iteration))
    state = {"model": model, "optimizer": optimizer, "trainer": trainer}
    disk = DiskSaver(job.directory, require_empty=False)
    saver = Checkpoint(state, disk, n_saved=n_saved, global_step_transform=global_step_from_engine(trainer))
    if path := job.newest("checkpoint_*.pt"):
        Checkpoint.load_objects(state, path)
    job.started(trainer.state.iteration, *model.parameters())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: job.reached(trainer.state.epoch, *model.parameters()))
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=2), saver)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: job.saved(trainer.state.epoch))
    trainer.run([None], max_epochs=job.steps)
    disk(model.state_dict(), "final.pt")


def keras_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH)])
    model.compile("adam", "mse")
    return model


def fit_keras(job, model, saver, initial_epoch=0):
    """An epoch is two steps. The step is the optimizer's own count, so it is right only if that was restored."""

    def tell(report):
        return lambda *_: report(int(model.optimizer.iterations.numpy()), *model.get_weights())

    before = keras.callbacks.LambdaCallback(on_epoch_end=tell(job.reached))
    after = keras.callbacks.LambdaCallback(
        on_train_begin=tell(job.started), on_epoch_end=lambda epoch, _: job.saved(2 * epoch + 2)
    )
    rows = rows_of(0).numpy()
    epochs = {"initial_epoch": initial_epoch, "epochs": job.steps // 2}
    model.fit(rows, rows, batch_size=2, shuffle=False, verbose=0, callbacks=[before, saver, after], **epochs)
    model.save(job.directory / "final.keras")


def with_keras(job):
    """`ModelCheckpoint` writes a zip for each epoch, such as `model-02.keras`."""
    path = job.newest("model-*.keras")
    model, epoch = (keras.saving.load_model(path), int(path.stem[-2:])) if path else (keras_model(), 0)
    fit_keras(job, model, keras.callbacks.ModelCheckpoint(job.directory / "model-{epoch:02d}.keras"), epoch)


def keras_with_a_backup(job):
    """`BackupAndRestore` overwrites `latest.weights.h5` and then `training_metadata.json`, which holds the epoch."""
    fit_keras(job, keras_model(), keras.callbacks.BackupAndRestore(str(job.directory), delete_checkpoint=False))


def with_stable_baselines(job):
    """`CheckpointCallback` writes `rl_model_4_steps.zip`, then the replay buffer and the statistics as pickles."""
    games = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")])
    if path := job.newest("rl_model_*_steps.zip"):
        suffix = path.stem.removeprefix("rl_model_") + ".pkl"
        model = DQN.load(path, VecNormalize.load(job.directory / f"rl_model_vecnormalize_{suffix}", games))
        model.load_replay_buffer(job.directory / f"rl_model_replay_buffer_{suffix}")
    else:
        small = {"buffer_size": 4000, "batch_size": 2, "policy_kwargs": {"net_arch": [8]}}
        model = DQN("MlpPolicy", VecNormalize(games), learning_starts=0, train_freq=1, seed=0, **small)
    model.set_logger(Logger(None, []))

    def tell(report):
        moments = [tensor for state in model.policy.optimizer.state.values() for tensor in state.values()]
        experience = model.replay_buffer.observations, model.get_vec_normalize_env().obs_rms.mean
        report(model.num_timesteps, *model.policy.parameters(), *moments, *experience)
        return True

    tell(job.started)
    callbacks = [
        ConvertCallback(lambda *_: tell(job.reached)),
        CheckpointCallback(2, str(job.directory), save_replay_buffer=True, save_vecnormalize=True),
        ConvertCallback(lambda *_: job.saved(model.num_timesteps) or True),
    ]
    model.learn(job.steps - model.num_timesteps, callbacks, reset_num_timesteps=False)
    model.save(job.directory / "final_model")


def attempt(name, request, errors):
    torch.manual_seed(0)
    try:
        globals()[name](Job(**request))
    except Exception:
        errors.write_text(traceback.format_exc())
        sys.exit(1)


def build_models(*models):
    """Milepost builds each pydantic model on its first use, which would be once in every fork."""
    for model in models:
        model.model_rebuild()
        build_models(*model.__subclasses__())


def serve():
    answers, errors = os.fdopen(os.dup(1), "w"), Path(SCRATCH.name, "errors")
    os.dup2(2, 1)
    model_and_optimizer()  # The first optimizer imports a great deal.
    build_models(fields.Model, records.Record)
    gc.freeze()
    for name, _, request in map(json.loads, sys.stdin):
        errors.write_text("")
        process = multiprocessing.get_context("fork").Process(target=attempt, args=(name, request, errors))
        process.start()
        process.join()
        failure = f"exit code {process.exitcode}\n{errors.read_text()}"
        outcome = {0: "finished", signal.SIGXFSZ: "killed", -signal.SIGKILL: "killed"}.get(process.exitcode, failure)
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    serve()
    SCRATCH.cleanup()
    os._exit(0)  # Unloading it all takes seconds.
