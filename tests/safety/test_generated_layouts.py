"""Makes up a trainer's layout from a seed, kills its saves at random, and checks what must hold for any layout.

MILEPOST_SEED draws other layouts, and MILEPOST_LONG=1 draws many more.
"""

import os
import random

import pytest

from support.runs import LAST, contents, lose_volume, pt, st
from support.saves import Link

SEED, COUNT = os.environ.get("MILEPOST_SEED", "0"), 1000 if os.environ.get("MILEPOST_LONG") else 30
SAVES = 5


class Trainer:
    def __init__(self, chance, root):
        self._root, self.interval = root, chance.choice([1, 7, 50, 1000])
        word = chance.choice(["step", "iter", "checkpoint", "ckpt", "epoch", "global_step"])
        self._stem = (
            chance.choice(["", "gpt-", "run_a_"])
            + word
            + chance.choice(["-", "_", ""])
            + chance.choice(["{}", "{:06}"])
        )
        self._shape = chance.choice(["directory", "side by side", "sibling directories"])
        ranks = chance.choice([[""], [f"_rank{rank}" for rank in range(chance.randint(2, 3))]])
        self._weights = chance.choice(["model.pt", "weights.safetensors"])
        extras = chance.sample(["scheduler.pt", "meta.json", "rng.pt", "dataloader.json"], chance.randint(0, 3))
        self._parts = [self._weights, *(f"optimizer{rank}.pt" for rank in ranks), *extras]
        chance.shuffle(self._parts)
        self._marker = chance.choice([None, "DONE"]) if self._shape == "directory" else None
        self.pointer = chance.choice([None, None, "latest", "LATEST", "last_checkpoint"])
        self._pointer_kind = chance.choice(["link", "name", "path"])
        self._has_best = chance.random() < 0.3

    def save(self, step, attempt):
        """In the order of its writes."""
        files = {}
        for part in self._parts:
            write = {"pt": pt, "safetensors": st, "json": lambda seed: str(list(seed[1:])).encode()}[
                part.rpartition(".")[2]
            ]
            files[self._path(step, part)] = write((part, step, attempt))
        if self._marker:
            files[self._path(step, self._marker)] = b""
        if self.pointer:
            name = self._stem.format(step) if self._shape == "directory" else self._path(step, self._weights)
            texts = {"link": Link(name), "name": name.encode(), "path": f"{self._root}/{name}".encode()}
            files[self.pointer] = texts[self._pointer_kind]
        return files

    def after(self, step, attempt):
        return {"best.pt": pt((step, attempt))} if self._has_best else {}

    def _path(self, step, part):
        stem, (role, _, suffix) = self._stem.format(step), part.partition(".")
        if self._shape == "directory":
            return f"{stem}/{part}"
        kind, _, rank = role.partition("_")
        name = f"{stem}{'_' * bool(rank)}{rank}.{suffix}"
        return f"{kind}_{name}" if self._shape == "side by side" else f"{kind}/{name}"


def others(chance):
    """What a person keeps in the directory too."""
    files = {
        "config.yaml": b"lr: 1",
        "train.log": b"loss",
        "notes/step-1.txt": b"diverged?",
        "init/model.safetensors": st(0),
        "data/shard_0001.npy": b"tokens",
        "exp2/step-1/model.pt": pt(1),
        "samples/step-1.png": b"picture",
        "step-1-backup.pt": pt(2),
    }
    return dict(chance.sample(sorted(files.items()), chance.randint(0, 4)))


def check_all_is_accounted_for(run, pointer):
    plan = run("plan")
    known = [path for one in (*plan["waiting"], *plan["checkpoints"]) for path in one["entries"]]
    known += [*(one["path"] for one in plan["leftOut"]), pointer, "train.log"]
    assert [path for path in contents(run.source) if not any(f"{path}/".startswith(f"{top}/") for top in known)] == []


@pytest.mark.parametrize("number", range(COUNT))
def test_any_layout_is_protected(run, write, number):
    chance = random.Random(f"{SEED} {number}")
    trainer = Trainer(chance, run.source)
    run.policy(keep=LAST, spec={"compression": {"algorithm": "none"}}, fast=LAST)
    kept, step, whole = write(others(chance)), 0, {}
    for attempt in range(SAVES):
        files = trainer.save(step + trainer.interval, attempt)
        if is_killed := bool(whole) and chance.random() < 0.5:
            *done, (path, data) = list(files.items())[: chance.randint(1, len(files))]
            is_cut = chance.random() < 0.5 and data and not isinstance(data, Link)
            write(
                dict(done) | ({path: data[: len(data) // 2] * path.endswith((".pt", ".safetensors"))} if is_cut else {})
            )
        else:
            write(files)
            kept |= write(trainer.after(step, attempt), pause=0)
            step, whole = step + trainer.interval, files
        run.sync()
        check_all_is_accounted_for(run, trainer.pointer)
        assert kept.items() <= contents(run.source).items(), "something that is no checkpoint was deleted or moved"
        if is_lost := chance.random() < 0.3:
            left_out = [one["path"] for one in run("plan")["leftOut"]] + ["train.log"]
            kept = {path: data for path, data in kept.items() if not path.startswith(tuple(left_out))}
            lose_volume(run)
        if is_killed or is_lost:
            resumed, found = run("resume"), contents(run.source)
            if resumed["step"] != step:  # The kill came after the last of its files.
                step, whole = step + trainer.interval, files
            assert resumed["step"] == step and found == kept | whole
