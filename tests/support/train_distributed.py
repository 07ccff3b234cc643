"""One rank of a data-parallel run of two processes that saves with DCP. It knows nothing of Milepost.

As the frameworks do, it resumes from the highest number, whole or not. NOTES is a directory in which it says how far it
has come. INTERRUPT, on its first start only, makes it `wait` at step 17 to be stopped, or `die` in the save of step 20.
The save that it makes when it is stopped does not end while NOTES has a file named `held`.
"""

# ruff: noqa: E402
import gc
import hashlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

gc.disable()  # It would walk the growing heap again and again during the imports.

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

RUN, NOTES, RANK = Path(os.environ["RUN"]), Path(os.environ["NOTES"]), int(os.environ["JOB_COMPLETION_INDEX"])
INTERRUPT = None if (NOTES / f"interrupted-{RANK}").exists() else os.environ.get("INTERRUPT")


def note(name, text=""):
    with (NOTES / f"{name}-{RANK}").open("a") as file:
        file.write(f"{text}\n")


class Writer(dcp.FileSystemWriter):
    def __init__(self, step, before_the_marker):
        super().__init__(RUN / f"step-{step}")
        self.before_the_marker = before_the_marker

    def finish(self, *arguments, **options):
        self.before_the_marker()
        super().finish(*arguments, **options)


def wait_to_be_stopped():
    """Returns once both ranks have had SIGTERM, and fails if the other one is gone."""
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(time.monotonic()))
    note("interrupted")
    while not told or time.monotonic() - told[0] < 3:
        dist.all_reduce(count := torch.tensor(len(told[:1])))
        if count == 2:
            return
        time.sleep(0.3)
    os._exit(143)


def wait_while_held():
    while (NOTES / "held").exists():
        time.sleep(0.3)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.TCPStore(os.environ["MASTER"], int(os.environ["PORT"]), 2, RANK == 0, timedelta(seconds=200))
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=60))
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(256, 64))
    state = dict(model.state_dict())
    state |= {f"momentum.{name}": torch.zeros_like(tensor) for name, tensor in state.items()}
    first = max((int(path.name.removeprefix("step-")) for path in RUN.glob("step-*")), default=0)
    if first:
        dcp.load(state, checkpoint_id=RUN / f"step-{first}")
    note("started", first)
    for step in range(first + 1, 31):
        torch.manual_seed(2 * step + RANK)
        inputs = torch.randn(32, 64)
        torch.nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
        for name, parameter in model.named_parameters():
            dist.all_reduce(parameter.grad)
            state[name].sub_(state[f"momentum.{name}"].mul_(0.9).add_(parameter.grad), alpha=0.1)
            parameter.grad = None
        if INTERRUPT == "wait" and step == 17:
            wait_to_be_stopped()
            dcp.save(state, storage_writer=Writer(step, wait_while_held))
            os._exit(143)
        if step % 5 == 0:
            dies = INTERRUPT == "die" and step == 20
            if dies:
                note("interrupted")
            dcp.save(
                state, storage_writer=Writer(step, lambda dies=dies: dies and os.kill(os.getpid(), signal.SIGKILL))
            )
    note("weights", hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state.values())).hexdigest())
    # gloo's own teardown can hang, or fail the rank that is slower.
    while not (NOTES / f"weights-{1 - RANK}").exists():
        time.sleep(0.1)
    os._exit(0)


main()
