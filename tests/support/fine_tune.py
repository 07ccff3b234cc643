"""A run with frozen weights, whose archives share packs."""

import os
import shutil
import time

import safetensors.numpy

from support.files import weights
from support.policies import Run

FROZEN_BYTES, DELTAS = 1_200_000, {"compression": {"deltas": True}}


class FineTune(Run):
    """Each save has three frozen files, of which one is replaced at step 3, and optimizer state."""

    def policy(self, keep=None, spec=DELTAS, **tiers):
        super().policy(
            keep, {"layout": "custom", "custom": {"pattern": "step-{step}", "marker": "DONE"}}, spec=spec, **tiers
        )

    def files(self, step):
        frozen = {
            f"frozen-{n}.safetensors": {f"w{n}": weights(100_000, n + 9 * (n == 2 and step > 2))} for n in range(3)
        }
        tensors = frozen | {"optimizer.safetensors": {"exp_avg.w": weights(20_000, 100 + step)}}
        return {name: safetensors.numpy.save(content) for name, content in tensors.items()} | {"DONE": b"%d" % step}

    def save(self, *steps):
        for step in steps:
            (self.source / f"step-{step}").mkdir(parents=True)
            for name, data in self.files(step).items():
                (path := self.source / f"step-{step}" / name).write_bytes(data)
                os.utime(path, (time.time() - 1000 + step,) * 2)
        return path.parent

    def train(self, *steps):
        for step in steps:
            self.save(step)
            self.sync()

    def check(self, store, *steps):
        """The store holds these steps, and each restores exactly."""
        assert [archive["step"] for archive in self.cli("list", store)] == [*steps]
        for step in steps:
            shutil.rmtree(out := self.root / "out", ignore_errors=True)
            self.cli("restore", store, out, "--step", step)
            assert {path.name: path.read_bytes() for path in out.glob("step-*/*")} == self.files(step)

    def damaged(self, store):
        return [archive["step"] for archive in self.cli("list", store) if archive["damaged"]]
