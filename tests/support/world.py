"""A trainer with tiny checkpoints, a policy with two tiers, and an observer who knows what was really saved."""

import os
import shutil
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from milepost.archive import removal
from milepost.archive.manifest import read_manifest
from milepost.archive.reader import Archive
from milepost.archive.shares import WHOLE
from milepost.lifecycle import restoring, tidying
from milepost.lifecycle.archiving import archive_path
from milepost.lifecycle.crew_restore import restore_share
from milepost.lifecycle.engine import Engine
from milepost.lifecycle.selection import Selector
from milepost.lifecycle.starting import Starter
from milepost.lifecycle.survey import Survey
from milepost.lifecycle.sync import Scope, Sync
from milepost.planner.actions import ROUTINE_STAGES
from milepost.planner.plan import make_plan
from milepost.policy.loading import validate
from milepost.policy.models import Policy
from milepost.policy.resolver import resolve
from milepost.stores import open_store
from support.policies import policy_document
from support.simulation import Process

HOUR = 3600
MARKER, STATE = "done", "a.safetensors"
_RECORDS = {"milepost-store.json", "known", "pins", "rollbacks"}


class Save(NamedTuple):
    step: int
    serial: int

    @property
    def name(self):
        return f"step-{self.step}"

    @property
    def files(self):
        text = b"%d %d " % self
        return {"a.dat": text * 30, "b.dat": text[::-1] * 30, MARKER: text}


class SaveWithMoments(Save):
    """One that keepWeights can take apart."""

    @property
    def files(self):
        return self._with({"model.w": self.serial, "exp_avg.w": -self.serial})

    @property
    def weights(self):
        return self._with({"model.w": self.serial})

    def _with(self, values):
        tensors = {name: np.full(8, value, np.float32) for name, value in values.items()}
        return {STATE: safetensors.numpy.save(tensors), "b.dat": (text := b"%d %d " % self) * 30, MARKER: text}


class Held(NamedTuple):
    """A tier's copy of a save."""

    manifest: object
    is_whole: bool
    is_verified: bool


def save_in(files, weights_only=False):
    """Which save these are the exact files of, if any."""
    kind = SaveWithMoments if STATE in files else Save
    save = kind(*map(int, files[MARKER].split())) if files.get(MARKER) else None
    return save if save and files == (save.weights if weights_only else save.files) else None


def save_at(path):
    files = {}
    for entry in os.scandir(path):
        with open(entry, "rb") as file:
            files[entry.name] = file.read()
    return save_in(files)


class World:
    """`keep` has the number of saves for "source", "near" and "far", and may have one for the "weights" in far.

    The tiers are in `bucket`, if there is one.
    """

    def __init__(self, simulation, root, keep, bucket=None):
        self.simulation, self.root, self.keep, self._bucket = simulation, root, keep, bucket
        self.source, self.workspace = root / "run", root / ".run.milepost"
        self.source.mkdir(parents=True)
        self._saves, self._decoded, self._engine = 0, {}, Engine("cpu", 1)
        self.apply_policy()
        self.stores = {tier.name: open_store(tier.location) for tier in self.resolved.tiers}

    def apply_policy(self, **spec):
        def tier(name):
            in_bucket = {"s3": {"bucket": self._bucket, "prefix": f"{self.root.name}/{name}"}}
            return {"name": name, **(in_bucket if self._bucket else {"path": name}), **rules[name]}

        rules = {place: {"keep": {"last": count}} for place, count in self.keep.items()}
        layout = {"layout": "custom", "custom": {"pattern": "step-{step}", "marker": MARKER}}
        spec["source"] = {"path": "run", "settle": "0s", **layout, **rules["source"]}
        spec["tiers"] = [tier("near"), tier("far")]
        if "weights" in rules:
            spec["tiers"][1]["keepWeights"] = rules["weights"]["keep"]
        self.policy = policy_document(spec)
        self.resolved = resolve(validate(Policy, self.policy), self.root, {}, {})

    # The trainer.

    def save(self, step, finish=True):
        self._saves += 1
        self.simulation.now += 10
        save = (SaveWithMoments if "weights" in self.keep else Save)(step, self._saves)
        (path := self.source / save.name).mkdir(mode=0o750)
        for name, data in list(save.files.items())[: None if finish else 1]:
            (path / name).write_bytes(data)
            self.simulation.date(path / name)
        self.simulation.date(path)
        if finish:
            (self.source / "latest").write_text(save.name)
        self.simulation.now += 10
        return save

    def lose_source(self):
        shutil.rmtree(self.source)
        shutil.rmtree(self.workspace, ignore_errors=True)
        self.source.mkdir()

    # Milepost's commands. Each returns the work for a process.

    def sync(self, stages=ROUTINE_STAGES, share=WHOLE):
        return lambda: Sync(Survey(self.resolved), Engine("cpu", 1), Scope(stages, share=share)).run()

    def plan(self):
        return lambda: make_plan(self.resolved.policy.spec, Survey(self.resolved).take(), self.simulation.now)

    def is_untidy(self):
        return lambda: tidying.is_untidy(survey := Survey(self.resolved), survey.take())

    def resume(self):
        return lambda: self._starter().resume()

    def rollback(self, step):
        return lambda: self._starter().roll_back(Selector(step=step))[0]

    def archive(self, save, tier):
        return lambda: archive_path(self.source / save.name, self._catalog(tier), Engine("cpu", 1), "auto")

    def restore(self, tier, directory, share=WHOLE):
        def find(_=None):
            catalog = self._catalog(tier)
            return [restoring.Origin(None, catalog, Selector().pick_copy(catalog.scan(), tier))]

        if share == WHOLE:
            return lambda: restoring.restore(find(), directory, Engine("cpu", 1))
        return lambda: restore_share(find, directory, Engine("cpu", 1), share, "crew")

    def pin(self, tier, manifest):
        return lambda: self._catalog(tier).pin(manifest)

    def delete(self, tier, manifest):
        return lambda: removal.delete(self._catalog(tier), manifest.checkpoint.id, manifest)

    def start(self, work, **options):
        return Process(self.simulation, work, **options)

    def do(self, work, **options):
        """To its end, which must be a success."""
        process = self.start(work, **options).run_or_die()
        assert not process.is_dead and not process.error and not getattr(process.result, "errors", None), vars(process)
        return process.result

    def _catalog(self, tier):
        """With a connection of the process's own."""
        return Survey(self.resolved).tiers.catalogs[tier]

    def _starter(self):
        return Starter(Survey(self.resolved), Engine("cpu", 1), lambda _: None)

    # The observer, who trusts no record of Milepost's for what a checkpoint holds.

    def raws(self, pattern="run/step-*"):
        return set(filter(None, map(save_at, self.root.glob(pattern))))

    def pointer(self):
        return (self.source / "latest").read_text() if (self.source / "latest").exists() else None

    def held(self, tier, store=None, weights_only=False):
        store = store or self.stores[tier]
        sizes = {found.key: found.size for found in store.list("data")}
        receipts, held = {found.key for found in store.list("receipts")}, {}
        for found in store.list("manifests"):
            if (tier, found) not in self._decoded:
                self._decoded[tier, found] = self._decode(store, found.key, sizes)
            save, manifest, objects = self._decoded[tier, found]
            if ("weights-only" in manifest.features) != weights_only:
                continue
            receipt = f"receipts/{manifest.checkpoint.id}.{manifest.copy_id}"
            is_verified = f"{receipt}.good.json" in receipts and f"{receipt}.damaged.json" not in receipts
            assert save not in held, f"{save} is archived twice in {tier}"
            held[save] = Held(manifest, objects.items() <= sizes.items(), is_verified)
        return held

    def _decode(self, store, key, sizes):
        manifest, files = read_manifest(store.get(key), key), {}
        objects = {key: sizes.get(key) for key in keys_of(manifest)}
        assert None not in objects.values(), f"{store.url}/{key} was committed without its data"

        def take(path, offset, pieces):
            files[path] = files.get(path, b"")[:offset] + b"".join(pieces)

        archive = Archive(store, manifest)
        for pack in archive.packs():
            archive.decode(self._engine.backend, 0, pack, take, lambda _: None)
        save = save_in(files, "weights-only" in manifest.features)
        assert save, f"{store.url}/{key} is not of a complete save"
        return save, manifest, objects

    def litter(self):
        """Whatever is in a tier or the workspace, and is neither an archive's nor a lasting record."""
        found = [*self.workspace.glob("*/*"), *(path for path in self.workspace.glob("*") if path.is_file())]
        lasting = {"known", "policies", "restored", "starts", "rollbacks", "aside"}
        found = [str(path) for path in found if path.parent.name not in lasting and path.name != "lock"]
        for tier, store in self.stores.items():
            wanted = {"tmp/if-none-match"}
            for manifest, _, _ in (*self.held(tier).values(), *self.held(tier, weights_only=True).values()):
                id_ = manifest.checkpoint.id
                wanted |= {f"manifests/{id_}.json", f"receipts/{id_}.{manifest.copy_id}.good.json", *keys_of(manifest)}
            keys = {item.key for top in set(store.children()) - _RECORDS for item in store.list(top)}
            found += [f"{tier}/{key}" for key in keys - wanted]
            found += [str(path) for path in self.root.glob(f"{tier}/*/*/**") if not os.listdir(path)]
        return sorted(found)


def keys_of(manifest):
    for part in manifest.parts:
        for name in ("index", *map("{}.pack".format, range(part.packs))):
            yield f"data/{manifest.checkpoint.id}/{part.key}/{name}"
