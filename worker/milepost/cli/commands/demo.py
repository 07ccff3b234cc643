"""`milepost demo`: the whole job on local directories, with no GPU, root or cluster."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np

from milepost.archive.transfer import Transfer
from milepost.cli.commands.plan_sync import describe_done
from milepost.cli.output import Output, subcommand
from milepost.demo_trainer import Trainer
from milepost.errors import Conflict, Corrupt
from milepost.inventory.scanner import InventoryScanner
from milepost.policy.loading import load_policy
from milepost.policy.resolver import resolve
from milepost.resume.shared_start import SharedStart
from milepost.sync.executor import Sync, SyncScope
from milepost.units import format_bytes

_SAVES, _STEPS_PER_SAVE = 6, 50
_POLICY = """\
apiVersion: milepost.dev/v1alpha1
kind: CheckpointPolicy
metadata: {name: demo}
spec:
  source: {path: run, settle: 0s, keep: {last: 1}}
  tiers:
    - {name: fast, path: fast, keep: {last: 2}}
    - {name: durable, path: durable, keep: {last: 1, everySteps: 150}}
"""


@subcommand()
@click.option("--dir", "directory", type=click.Path(path_type=Path), help="Work in this new directory, and keep it.")
def demo(output: Output, directory: Path | None) -> None:
    """Show the whole job on a small model, with no GPU or cluster.

    It trains, tiers and prunes the checkpoints, loses them, and resumes.
    """
    with ExitStack() as stack:
        root = directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-demo-")))
        if root.exists() and any(root.iterdir()):
            raise Conflict(f"{root} is not empty; name a new directory")
        root.mkdir(parents=True, exist_ok=True)
        _run(output, root.resolve())


def _run(output: Output, root: Path) -> None:
    (root / "policy.yaml").write_text(_POLICY)
    scanner = InventoryScanner(resolve(load_policy(root / "policy.yaml"), root, {}, {}))
    transfer = Transfer("cpu", progress=output.progress)
    output.say(f"1. Train, and after each save run `milepost sync -f {root / 'policy.yaml'}`:")
    for line in ["", *_POLICY.splitlines()[3:], ""]:
        output.say(f"     {line}".rstrip())
    trainer, written = Trainer(root / "run"), 0
    for _ in range(_SAVES):
        trainer.train(_STEPS_PER_SAVE)
        trainer.save()
        written += _size(trainer.directory / f"step-{trainer.step}")
        output.say(f"   step {trainer.step}, loss {trainer.loss:.2f}")
        sync = Sync(scanner, transfer, SyncScope(), on_done=lambda done: output.say(f"     {describe_done(done)}"))
        if errors := sync.run().errors:
            raise errors[0]

    output.say()
    output.say("2. Lose the working directory, and run `milepost resume`:")
    shutil.rmtree(trainer.directory)
    resumed, successor = SharedStart(scanner, transfer, output.say).resume(), Trainer(root / "run")
    resumed_step = successor.step
    output.say(f"   the trainer finds step {resumed_step}, restored from {resumed.origin and resumed.origin.tier}")
    for each in (trainer, successor):
        each.train(_STEPS_PER_SAVE)
    if not all(np.array_equal(tensor, successor.state[name]) for name, tensor in trainer.state.items()):
        raise Corrupt("the resumed run differs from the uninterrupted one")
    output.say(f"   at step {successor.step} it equals the uninterrupted run, bit for bit")

    copies = [copy for tier in scanner.scan().tiers.values() for copy in tier.contents.copies.values()]
    original = sum(copy.checkpoint.original_bytes for copy in copies)
    stored = _size(root / "fast") + _size(root / "durable")
    saved = format_bytes(written - stored)
    output.say()
    output.say(f"3. The trainer wrote {format_bytes(written)} in {_SAVES} checkpoints.")
    output.say(f"   The rules keep {len(copies)} copies in two tiers, {format_bytes(original)} in all.")
    output.say(f"   Compressed {original / stored:.2f}x they take {format_bytes(stored)}: {saved} saved.")
    sizes = {"writtenBytes": written, "originalBytes": original, "storedBytes": stored}
    output.result({"resumedStep": resumed_step, "loss": successor.loss, **sizes})


def _size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
