"""A trainer with tiny checkpoints, a policy with two tiers, and an observer who knows what was really saved."""

import os
import shutil
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from milepost.archive.io_runs import io_runs_of
from milepost.archive.read.reader import Archive
from milepost.archive.shares import WHOLE
from milepost.archive.transfer import Transfer
from milepost.format.manifest import read_manifest
from milepost.inventory.scanner import InventoryScanner
from milepost.inventory.selection import Selector
from milepost.operations import finishing, pinning
from milepost.operations.archive_path import archive_path
from milepost.planner.actions import ROUTINE_STAGES
from milepost.planner.plan import make_plan
from milepost.policy.loading import validate
from milepost.policy.models import Policy
from milepost.policy.resolver import ResolvedTier, resolve
from milepost.repository import deletion, undo
from milepost.repository.contents import Copy
from milepost.restore import restorer
from milepost.restore.in_shares import restore_share
from milepost.restore.origins import Origin
from milepost.resume.shared_start import SharedStart
from milepost.stores import open_store
from milepost.sync.executor import Sync, SyncScope, SyncState
from milepost.sync.gc_schedule import GcSchedule
from milepost.sync.record_replication import take_up_handover
from support.policies import policy_document
from support.simulation import Process

HOUR = 3600
OTHERS = 10**6
"""The serial numbers of other runs' saves begin here."""
MARKER, STATE, FROZEN = "done", "a.safetensors", "frozen.dat"
_RECORDS = {"milepost-store.json", "known", "pins", "rollbacks", "sources", "stores", "annotations", "cache", "log"}


class Save(NamedTuple):
    step: int
    serial: int
    repeats: bool = False
    """Whether it has files that earlier saves have too: one that never changes, and one that seldom does."""

    @property
    def name(self):
        return f"step-{self.step}"

    @property
    def files(self):
        return {"a.dat": self.text * 30, "b.dat": self.text[::-1] * 30, **self.repeated, MARKER: self.text}

    @property
    def text(self):
        return b"%d %d " % (self.step, self.serial)

    @property
    def repeated(self):
        return {FROZEN: _noise(0, 6000), "slow.dat": _noise(1 + self.serial // 3, 2000)} if self.repeats else {}


class SaveWithMoments(Save):
    """One that keepWeights can take apart, and keepCompact can round."""

    @property
    def files(self):
        return self._with({"model.w": self.serial, "exp_avg.w": -1 - 2**-9 - self.serial % 64 / 64})

    @property
    def rounded(self):
        return self._with({"model.w": self.serial, "exp_avg.w": -1 - self.serial % 64 / 64})

    @property
    def weights(self):
        return self._with({"model.w": self.serial})

    def _with(self, values):
        return {STATE: _tensors(*values.items()), "b.dat": self.text * 30, **self.repeated, MARKER: self.text}


@lru_cache(1024)
def _noise(seed, size):
    return np.random.default_rng(seed).bytes(size)


@lru_cache(1024)
def _tensors(*values):
    return safetensors.numpy.save({name: np.full(8, value, np.float32) for name, value in values})


class Held(NamedTuple):
    """A tier's copy of a save."""

    manifest: object
    is_whole: bool
    is_verified: bool


def save_in(files, forms=("files", "rounded")):
    """Which save these are the very files of, in one of these forms, if any."""
    kind = SaveWithMoments if STATE in files else Save
    save = kind(*map(int, files[MARKER].split()), FROZEN in files) if files.get(MARKER) else None
    return save if save and any(files == getattr(save, form, None) for form in forms) else None


def save_at(path, forms=("files", "rounded")):
    files = {}
    for entry in os.scandir(path):
        with open(entry, "rb") as file:
            files[entry.name] = file.read()
    return save_in(files, forms)


class World:
    """`keep` has the number of saves for "source", "near" and "far", and may have those for far's keepWeights
    ("weights") and keepCompact ("compact").

    If there is a `bucket`, it has the tiers that `in_bucket` names. Both have the rules in `after_finish`.
    With `deltas`, saves repeat some files, and the policy stores those once.
    """

    def __init__(
        self, simulation, root, keep, bucket=None, undo=None, in_bucket=("near", "far"), after_finish=None, deltas=False
    ):
        self.simulation, self.root, self.keep, self._bucket = simulation, root, keep, bucket
        self._in_bucket = in_bucket if bucket else ()
        self._after_finish, self.repeats, self.deltas = after_finish, deltas, deltas
        self.undo, self.clock_error, self.touched, self._idle = undo, 0, set(), []
        self.source, self.workspace = root / "run", root / ".run.milepost"
        self.source.mkdir(parents=True)
        self._saves, self._decoded, self._transfer = 0, {}, Transfer("cpu", 1)
        self.apply_policy()
        self.stores = {tier.name: open_store(tier.location) for tier in self.resolved.tiers}

    def apply_policy(self, **spec):
        def tier(name):
            in_bucket = {"s3": {"bucket": self._bucket, "prefix": f"{self.root.name}/{name}"}}
            return {"name": name, **(in_bucket if name in self._in_bucket else {"path": name}), **rules[name]}

        rules = {place: {"keep": {"last": count}} for place, count in self.keep.items()}
        layout = {"layout": "custom", "custom": {"pattern": "step-{step}", "marker": MARKER}}
        spec["source"] = {"path": "run", "settle": "0s", **layout, **rules["source"]}
        spec["tiers"] = [tier("near"), tier("far")]
        for form in rules.keys() & {"weights", "compact"}:
            spec["tiers"][1][f"keep{form.title()}"] = rules[form]["keep"]
        for one in spec["tiers"] if self._after_finish else ():
            one["afterFinish"] = {"after": "0s", **self._after_finish}
        if self.deltas:
            spec["compression"] = {"deltas": True}
        if self.undo:
            spec["tiers"][1]["undo"] = f"{self.undo}s"
        self.policy = policy_document(spec)
        self.resolved = resolve(validate(Policy, self.policy), self.root, {}, {})

    def switch_deltas(self):
        self.deltas, self._idle = not self.deltas, []
        self.apply_policy()

    # The trainer.

    def save(self, step, finish=True):
        save = self.write(self._new_save(step), self.source, finish)
        if finish:
            (self.source / "latest").write_text(save.name)
        return save

    def save_of_another_run(self, step, directory):
        return self.write(self._new_save(step, OTHERS), directory)

    def _new_save(self, step, first_serial=0):
        self._saves += 1
        kind = SaveWithMoments if self.keep.keys() & {"weights", "compact"} else Save
        return kind(step, first_serial + self._saves, self.repeats)

    def write(self, save, directory, finish=True):
        (path := directory / save.name).mkdir(mode=0o750, parents=True)
        for name, data in list(save.files.items())[: None if finish else 1]:
            (path / name).write_bytes(data)
        self.touch(path)
        return save

    def touch(self, path):
        self.simulation.now += 10
        for entry in (*path.iterdir(), path):
            os.utime(entry, (self.simulation.now + self.clock_error,) * 2)
        self.simulation.now += 10

    def lose_source(self):
        shutil.rmtree(self.source)
        shutil.rmtree(self.workspace, ignore_errors=True)
        self.source.mkdir()

    # Milepost's commands. Each returns the work for a process.

    def sync(self, stages=ROUTINE_STAGES, share=WHOLE, policy=None):
        return lambda: Sync(
            InventoryScanner(policy or self.resolved), Transfer("cpu", 1), SyncScope(stages, share=share)
        ).run()

    def next_pass(self, stages, share):
        """A sync by a process that has lived through earlier ones, as with `--watch`, and remembers what it read."""

        def work():
            scanner, state = (
                self._idle.pop() if self._idle else (new := InventoryScanner(self.resolved), SyncState(new))
            )
            outcome = Sync(scanner, Transfer("cpu", 1), SyncScope(stages, share=share), state=state).run()
            self._idle.append((scanner, state))
            return outcome

        return work

    def plan(self):
        return lambda: make_plan(self.resolved.policy.spec, InventoryScanner(self.resolved).scan(), self.simulation.now)

    def has_garbage(self):
        return lambda: GcSchedule(scanner := InventoryScanner(self.resolved)).has_work(scanner.scan())

    def resume(self, policy=None):
        return lambda: self._starter(policy).resume()

    def rollback(self, step):
        return lambda: self._starter().roll_back(Selector(step=step))[0]

    def finish(self):
        return lambda: finishing.finish(scanner := InventoryScanner(self.resolved), scanner.scan())

    def archive(self, save, tier, directory=None):
        return lambda: archive_path(
            (directory or self.source) / save.name, self._catalog(tier), Transfer("cpu", 1), "auto", deltas=self.deltas
        )

    def restore(self, tier, directory, share=WHOLE):
        def find(_=None):
            catalog = self._catalog(tier)
            return [Origin(None, catalog, Selector().pick_copy(catalog.scan(), tier))]

        if share == WHOLE:
            return lambda: restorer.restore(find(), directory, Transfer("cpu", 1))
        return lambda: restore_share(find, directory, Transfer("cpu", 1), share, "crew")

    def pin(self, tier, manifest):
        return lambda: pinning.pin([(self._catalog(tier), manifest)])

    def unpin(self, tier, manifest):
        return lambda: pinning.unpin([self._catalog(tier)], manifest.checkpoint)

    def undelete(self, tier, manifest):
        return lambda: deletion.undelete(self._catalog(tier), manifest, None)

    def adopt(self, tier):
        def work():
            self._catalog(tier).initialise("run")
            self._catalog(tier).hand_over("run")
            assert not take_up_handover(InventoryScanner(self.resolved))

        return work

    def with_an_alias_of(self, tier):
        """The policy with a third tier, which keeps one checkpoint and leads to that tier's store."""
        policy, (near, far) = self.resolved.policy, self.resolved.tiers
        alias = near.spec.model_copy(update={"name": "alias", "keep": near.spec.keep.model_copy(update={"last": 1})})
        spec = policy.spec.model_copy(update={"tiers": [*policy.spec.tiers, alias]})
        tiers = near, far, ResolvedTier(alias, (near if tier == "near" else far).location)
        return replace(self.resolved, policy=policy.model_copy(update={"spec": spec}), tiers=tiers)

    def verify(self, tier, manifest):
        return lambda: Transfer("cpu", 1).verify_and_record(self._catalog(tier), Copy(manifest))

    def damaged(self, tier):
        return lambda: {id_ for id_, copy in self._catalog(tier).scan().copies.items() if copy.damaged}

    def delete(self, tier, manifest, undo_seconds=0):
        return lambda: deletion.delete(self._catalog(tier), manifest.checkpoint.id, manifest, undo_seconds)

    def start(self, work, **options):
        return Process(self.simulation, work, **options)

    def do(self, work, **options):
        """To its end, which must be a success."""
        process = self.start(work, **options).run_or_die()
        assert not process.is_dead and not process.error and not getattr(process.result, "errors", None), vars(process)
        return process.result

    def _catalog(self, tier):
        """With a connection of the process's own."""
        return InventoryScanner(self.resolved).tiers.catalogs[tier]

    def _starter(self, policy=None):
        return SharedStart(InventoryScanner(policy or self.resolved), Transfer("cpu", 1), lambda _: None)

    # The observer, who trusts no record of Milepost's for what a checkpoint holds.

    def raws(self, pattern="run/step-*", forms=("files", "rounded")):
        return set(filter(None, (save_at(path, forms) for path in self.root.glob(pattern))))

    def pointer(self):
        return (self.source / "latest").read_text() if (self.source / "latest").exists() else None

    def held(self, tier, weights_only=False):
        return soundest(self.copies(tier), weights_only)

    def deleted(self, tier):
        found = undo.deleted_in(store := self.stores[tier])
        return [(one, self._decode(store, one.manifest, None)[0]) for one in found]

    def copies(self, tier, store=None):
        store = store or self.stores[tier]
        sizes = {found.key: found.size for top in ("data", "shared") for found in store.list(top)}
        receipts, held = {found.key for found in store.list("receipts")}, []
        for found in store.list("manifests"):
            if (tier, found) not in self._decoded:
                self._decoded[tier, found] = self._decode(store, read_manifest(store.get(found.key), tier), sizes)
            save, manifest, objects = self._decoded[tier, found]
            receipt = f"receipts/{manifest.checkpoint.id}.{manifest.copy_id}"
            is_verified = f"{receipt}.good.json" in receipts and f"{receipt}.damaged.json" not in receipts
            held.append((save, Held(manifest, objects.items() <= sizes.items(), is_verified)))
        once = [(save, form_of(copy.manifest)) for save, copy in held if save not in self.touched]
        assert len(set(once)) == len(once), f"a save is archived twice in {tier}"
        return held

    def _decode(self, store, manifest, sizes):
        key, files = manifest.checkpoint.id, {}
        objects = {key: sizes.get(key) for key in keys_of(manifest)} if sizes is not None else {}
        assert None not in objects.values(), f"{store.url}/{key} was committed without its data"

        def take(pack, batch, data):
            for entry, offset, pieces in io_runs_of(batch.blocks, data):
                path = pack.index.entries[entry].path
                files[path] = files.get(path, b"")[:offset] + b"".join(pieces)

        archive, backend = Archive(store, manifest), self._transfer.backend
        for pack in archive.packs():
            archive.decode(backend, 0, pack, pack.batches(backend.batch_bytes), partial(take, pack), want_data=True)
        save = save_in(files, [form_of(manifest)])
        assert save, f"{store.url}/{key} is not of a complete save"
        return save, manifest, objects

    def garbage(self):
        """Whatever is in a tier or the workspace, and is neither an archive's nor a lasting record."""
        found = [*self.workspace.glob("*/*"), *(path for path in self.workspace.glob("*") if path.is_file())]
        lasting = {"known", "policies", "restored", "starts", "rollbacks", "aside", "sources", "stores"}
        found = [str(path) for path in found if path.parent.name not in lasting and path.name != "lock"]
        for tier, store in self.stores.items():
            wanted = {"tmp/if-none-match", "references/last-release"}
            for one in (one for one in undo.deleted_in(store) if one.until > self.simulation.now - 60):
                wanted |= {undo.key_of(one.manifest), *keys_of(one.manifest), *references_of(one.manifest)}
            for _, (manifest, _, _) in self.copies(tier):
                id_ = manifest.checkpoint.id
                wanted |= {f"manifests/{id_}.json", f"receipts/{id_}.{manifest.copy_id}.good.json", *keys_of(manifest)}
                wanted |= references_of(manifest)
            keys = {item.key for top in set(store.children()) - _RECORDS for item in store.list(top)}
            found += [f"{tier}/{key}" for key in keys - wanted]
            found += [str(path) for path in self.root.glob(f"{tier}/*/*/**/") if not os.listdir(path)]
        return sorted(found)


def form_of(manifest):
    """The property of a save that has the files which this archive claims to hold."""
    return (
        "weights" if "weights-only" in manifest.features else "rounded" if "compact" in manifest.features else "files"
    )


def exact(copies):
    return [(save, held) for save, held in copies if form_of(held.manifest) == "files"]


def soundest(copies, weights_only=False):
    """By save, for the run's own. One that was touched may have several archives; a broken one must not be hidden."""
    in_order = sorted(copies, key=lambda copy: (not copy[1].is_whole, copy[1].is_verified))
    ours = ((save, held) for save, held in in_order if save.serial < OTHERS)
    return {save: held for save, held in ours if ("weights-only" in held.manifest.features) == weights_only}


def keys_of(manifest):
    for part in manifest.parts:
        for name in ("index", *map("{}.pack".format, range(0 if part.origin else part.packs))):
            yield f"data/{manifest.checkpoint.id}/{part.key}/{name}"
        for run in part.runs:
            yield from (f"shared/{run.id}/{run.part}/{run.origin}.{run.first + n}.pack" for n in range(run.count))


def references_of(manifest):
    return {f"references/{manifest.checkpoint.id}.{part.key}.json" for part in manifest.parts if part.origin}
