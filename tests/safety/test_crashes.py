"""Stops each command at a storage operation, looks at what is left, and lets the next runs put it right.

A storage operation is a request that changes a bucket, or a system call that changes a file system. By default two
of them are drawn for each command. MILEPOST_LONG=1 takes every one in turn, and MILEPOST_SEED draws others.
"""

import itertools
import os
import random
import shutil
import stat

import pytest

from milepost.archive.shares import Share
from milepost.format.annotations import standing_ends
from milepost.repository.catalog import Catalog
from milepost.repository.deletion_log import read_log
from support.simulation import Simulation
from support.world import HOUR, World, exact, keys_of, save_at, soundest

IS_LONG, SEED = bool(os.environ.get("MILEPOST_LONG")), os.environ.get("MILEPOST_SEED", "0")
TIERS = ("near", "far")


class Case:
    """A world that is ready for `work`. `ends` has the steps that each place holds once the work has been done."""

    keep = {"source": 3, "near": 3, "far": 3}
    after_finish = undo = None
    deltas = False

    def __init__(self, simulation, root, bucket):
        simulation.reset()
        options = {"after_finish": self.after_finish, "deltas": self.deltas}
        self.world = World(simulation, root, dict(self.keep), bucket, self.undo, **options)
        self.prepare(self.world)
        self.before = self.steps()

    def again(self):
        self.world.do(self.work)

    def later(self):
        """The watcher must ask for this sync, or it would never run. An empty directory may wait for another."""
        world = self.world
        if not all(map(os.path.isdir, world.garbage())):
            assert world.do(world.has_garbage())
        world.do(world.sync())
        assert world.do(world.plan()).actions == [] and not world.do(world.has_garbage())

    def steps(self):
        held = {tier: self.world.held(tier) for tier in TIERS}
        held |= {"weights": self.world.held("far", weights_only=True)} if "weights" in self.keep else {}
        held |= {"exact": soundest(exact(self.world.copies("far")))} if "compact" in self.keep else {}
        assert all(copy.is_whole for copies in held.values() for copy in copies.values())
        self.verified = {tier: {save.step for save, copy in held[tier].items() if copy.is_verified} for tier in held}
        held["source"] = self.world.raws() | self.world.raws(".run.milepost/checking/*")
        return {place: {save.step for save in saves} for place, saves in held.items()}

    def check_invariants(self):
        for place, steps in self.steps().items():
            before, ends = self.before[place], self.ends[place]
            assert before & ends <= steps <= before | ends, place
            for gone in before - steps:
                self.check_may_be_gone(place, gone)
                self.check_is_logged(place, gone)
        self.check_trainer_sees_only_whole_saves()

    def check_may_be_gone(self, place, step):
        assert all(step in self.verified[tier] for tier in self.verified if step in self.ends[tier])
        assert place == "source" or self.ends[place] <= self.verified[place]

    def check_is_logged(self, place, step):
        entries, damage = read_log(self.world.stores[place if place in TIERS else "far"])
        assert not damage and (step, place == "source") in {(entry.step, entry.from_source) for entry in entries}

    def check_trainer_sees_only_whole_saves(self, but=()):
        for name in set(os.listdir(self.world.source)) - {"latest", *but}:
            check_is_as_saved(self.world.source / name)

    def check_work_is_done(self):
        """Pruning may have to wait for the dead process's leases."""
        assert all(self.ends[place] <= steps for place, steps in self.steps().items())

    def check_all_is_tidy(self):
        assert self.steps() == self.ends
        assert self.world.garbage() == []


def check_is_as_saved(path):
    assert save_at(path).name == path.name
    assert stat.S_IMODE(path.stat().st_mode) == 0o750
    assert path.stat().st_mtime == (path / "done").stat().st_mtime


class Archive(Case):
    """Into stores that do not exist yet."""

    ends = {"source": {1}, "near": {1}, "far": {1}}

    def prepare(self, world):
        world.save(1)
        self.work = world.sync(["compress"])

    def again(self):
        self.world.do(self.world.sync())

    def check_work_is_done(self):
        super().check_work_is_done()
        assert all(self.ends[tier] <= self.verified[tier] for tier in self.verified)


class ArchiveInShares(Archive):
    def prepare(self, world):
        world.save(1)
        self.work = lambda: [world.sync(["compress"], Share(number, 2))() for number in range(2)][-1]

    def again(self):
        self.world.do(self.work)
        assert self.steps()["near"] == {1}
        super().again()


class ArchiveWithoutAPolicy(Case):
    ends = {"source": {1}, "near": {1}, "far": set()}

    def prepare(self, world):
        self.work = world.archive(world.save(1), "near")

    later = Case.again


class Copy(Archive):
    def prepare(self, world):
        world.save(1)
        world.do(world.sync(["compress"]))
        self.work = world.sync(["tier"])


class Repair(Archive):
    def prepare(self, world):
        save = world.save(1)
        world.do(world.sync())
        manifest = world.held("far")[save].manifest
        world.do(lambda: Catalog(world.stores["far"]).record_check(manifest, damage="a read failed its checksum"))
        self.work = world.sync()


class Prune(Archive):
    """Step 1 leaves the source and the near tier, but only once step 2 has replaced it, and the far tier has it."""

    keep = {"source": 1, "near": 1, "far": 2}
    ends = {"source": {2}, "near": {2}, "far": {1, 2}}

    def prepare(self, world):
        world.save(1)
        world.do(world.sync(["compress"]))
        world.save(2)
        self.work = world.sync()


class Strip(Archive):
    """Step 1 leaves every place, but only once its weights have been read back."""

    keep = {"source": 1, "near": 1, "far": 1, "weights": 2}
    ends = {"source": {2}, "near": {2}, "far": {2}, "weights": {1}}

    def prepare(self, world):
        world.save(1)
        world.do(world.sync())
        world.save(2)
        self.work = world.sync()


class StripInShares(Strip):
    def prepare(self, world):
        super().prepare(world)
        self.work = lambda: [world.sync(["compress"], Share(number, 2))() for number in range(2)][-1]


class StripFromTheSource(Strip):
    def prepare(self, world):
        world.save(1), world.save(2)
        self.work = world.sync()


class Round(Strip):
    """Step 1 is exact nowhere in the end, but only once its compact archive has been read back."""

    keep = {"source": 1, "near": 1, "far": 1, "compact": 2}
    ends = {"source": {2}, "near": {2}, "far": {1, 2}, "exact": {2}}

    def check_may_be_gone(self, place, step):
        super().check_may_be_gone(place, step)
        copies = [(save, copy) for save, copy in self.world.copies("far") if save.step == step]
        assert any(copy.is_verified and "compact" in copy.manifest.features for _, copy in copies)


class RoundInShares(Round, StripInShares):
    pass


class RoundFromTheSource(Round, StripFromTheSource):
    pass


class StripACompactOne(Strip):
    keep = {"source": 1, "near": 1, "far": 1, "compact": 2, "weights": 3}
    ends = {"source": {3}, "near": {3}, "far": {2, 3}, "exact": {3}, "weights": {1}}

    def prepare(self, world):
        super().prepare(world)
        world.do(self.work)
        world.save(3)


class Thin(Archive):
    """The run ends, and of its three steps the tiers keep the last one's weights."""

    keep = {"source": 1, "near": 2, "far": 3, "weights": 3}
    after_finish = {"keepWeights": {"last": 1}}
    ends = {"source": {3}, "near": set(), "far": set(), "weights": {3}}

    def prepare(self, world):
        world.save(1), world.save(2), world.save(3)
        world.do(world.sync())
        self.work = lambda: world.finish()() or world.sync()()

    again = Case.again


class ResumeAfterTheEnd(Thin):
    """Once a start has restored anything, no worker may go by the end, even one that cannot see the start."""

    ends = {"source": {3}, "near": {2, 3}, "far": {1, 2, 3}, "weights": set()}

    def prepare(self, world):
        super().prepare(world)
        world.do(world.finish())
        shutil.rmtree(world.source / "step-3")
        self.work = world.resume()

    def check_invariants(self):
        super().check_invariants()
        stores = [Catalog(store).annotations() for store in self.world.stores.values()]
        assert not (self.world.raws() and any(map(standing_ends, stores)))


class Restore(Case):
    ends = {"source": {1}, "near": {1}, "far": {1}}

    def prepare(self, world):
        world.save(1)
        world.do(world.sync())
        self.target = world.root / "elsewhere/target"
        self.work = world.restore("far", self.target)

    def check_invariants(self):
        super().check_invariants()
        for path in self.target.glob("*"):
            check_is_as_saved(path)

    def check_work_is_done(self):
        check_is_as_saved(self.target / "step-1")
        assert os.listdir(self.target) == ["step-1"] and os.listdir(self.target.parent) == ["target"]


class RestoreInShares(Restore):
    def prepare(self, world):
        super().prepare(world)
        self.work = lambda: [world.restore("far", self.target, Share(number, 2))() for number in range(2)]


class Resume(Case):
    """The source has lost its checkpoint, and holds half a later one."""

    ends = {"source": {1}, "near": {1}, "far": {1}}

    def prepare(self, world):
        world.save(1)
        world.do(world.sync())
        world.lose_source()
        world.save(2, finish=False)
        self.work = world.resume()

    def check_trainer_sees_only_whole_saves(self):
        super().check_trainer_sees_only_whole_saves(but=["step-2"])
        assert self.world.pointer() is None or self.world.raws()

    def again(self):
        assert self.world.do(self.work).checkpoint.step == 1

    def check_work_is_done(self):
        assert sorted(os.listdir(self.world.source)) == ["latest", "step-1"] and self.world.pointer() == "step-1"
        check_is_as_saved(self.world.source / "step-1")
        assert len(list(self.world.workspace.glob("aside/*/step-2/a.dat"))) == 1


class Rollback(Case):
    """To step 1, which only the tiers have. Step 3 has no archive, and no archive knows of the pointer."""

    keep = {"source": 1, "near": 3, "far": 3}
    ends = {"source": {1}, "near": {1, 2}, "far": {1, 2}}

    def prepare(self, world):
        world.save(1), world.save(2)
        (world.source / "latest").unlink()
        world.do(world.sync())
        world.save(3)
        self.work = world.rollback(1)

    def check_may_be_gone(self, place, step):
        assert self.is_recorded() and step in self.aside()

    def check_is_logged(self, place, step):
        assert step in self.aside()  # It has not been deleted.

    def again(self):
        """It has happened or it has not: a start never gets step 2."""
        world, has_happened = self.world, self.is_recorded()
        assert world.do(world.resume()).checkpoint.step == (1 if has_happened else 3)
        assert not list(world.workspace.glob("staging/*"))
        if not has_happened:
            world.do(self.work)

    def check_work_is_done(self):
        assert sorted(os.listdir(self.world.source)) == ["latest", "step-1"] and self.world.pointer() == "step-1"
        assert self.aside() == {2, 3}

    def check_all_is_tidy(self):
        super().check_all_is_tidy()
        assert [len(store.list("rollbacks")) for store in self.world.stores.values()] == [1, 1]
        self.world.lose_source()
        assert self.world.do(self.world.resume()).checkpoint.step == 1

    def is_recorded(self):
        return any(self.world.workspace.glob("rollbacks/*"))

    def aside(self):
        return {save.step for save in self.world.raws(".run.milepost/aside/*/*")}


class RollbackToACompactOne(Rollback):
    keep = {"source": 1, "near": 1, "far": 1, "compact": 3}
    ends = {"source": {1}, "near": {2}, "far": {1, 2}, "exact": {2}}

    def check_work_is_done(self):
        assert sorted(os.listdir(self.world.source)) == ["latest", "step-1"] and self.aside() == {2, 3}
        assert save_at(self.world.source / "step-1", ["rounded"])

    def later(self):
        self.ends = self.ends | {"near": {1, 2}}
        super().later()


class RollbackInThePolicy(Rollback):
    def prepare(self, world):
        super().prepare(world)
        world.apply_policy(restore={"rollback": {"id": "spike", "step": 1}})
        self.work = world.resume()

    again = Case.again


class WithDeltas(Case):
    """A store has format 2 before it has such an archive, and none that has lost a pack."""

    deltas = True

    def check_invariants(self):
        super().check_invariants()
        for tier, store in self.world.stores.items():
            assert not self.world.copies(tier) or Catalog(store).require().format == 2


class FirstWithDeltas(WithDeltas, Archive):
    pass


class Borrow(WithDeltas, Archive):
    """Step 2 borrows from step 1, which then leaves both tiers. Its packs stay."""

    keep = {"source": 1, "near": 1, "far": 1}
    ends = {"source": {2}, "near": {2}, "far": {2}}

    def prepare(self, world):
        world.save(1)
        world.do(world.sync())
        world.save(2)
        self.work = world.sync()

    def check_all_is_tidy(self):
        super().check_all_is_tidy()
        [(_, copy)] = self.world.copies("near")
        assert any(run.id != copy.manifest.checkpoint.id for run in copy.manifest.runs)


class BorrowInShares(Borrow):
    def prepare(self, world):
        super().prepare(world)
        self.work = lambda: [world.sync(["compress"], Share(number, 2))() for number in range(2)][-1]


class BorrowWithUndo(Borrow):
    undo = HOUR


class CopyWithDeltasInShares(Borrow):
    """The far tier has some of the packs of step 2, and the shares bring the others."""

    def prepare(self, world):
        super().prepare(world)
        world.do(world.sync(["compress"]))
        self.work = lambda: [world.sync(["tier"], Share(number, 2))() for number in range(2)][-1]


class DeleteTheLastUser(Borrow):
    """Step 3 has no deltas, so the packs of steps 1 and 2 go with step 2."""

    ends = {"source": {3}, "near": {3}, "far": {3}}

    def prepare(self, world):
        super().prepare(world)
        world.do(self.work)
        world.switch_deltas()
        world.save(3)
        self.work = world.sync()

    def check_all_is_tidy(self):
        Case.check_all_is_tidy(self)
        assert not any(store.list("shared") for store in self.world.stores.values())


class StripWithDeltas(WithDeltas, Strip):
    pass


class RoundWithDeltas(WithDeltas, Round):
    pass


class RepairASharedPack(WithDeltas, Archive):
    """Only the far tier has step 1, and the pack that it shares with step 2 is gone there."""

    keep = {"source": 1, "near": 1, "far": 2}
    ends = {"source": {2}, "near": {2}, "far": {1, 2}}

    def prepare(self, world):
        for step in (1, 2):
            world.save(step)
            world.do(world.sync())
        first, second = (copy.manifest for _, copy in sorted(world.copies("far")))
        self.pack = min({*keys_of(first)} & {*keys_of(second)})
        self.sound = (far := world.stores["far"]).get(self.pack)
        far.put(self.pack, bytes(len(self.sound)))
        assert world.start(world.verify("far", second)).run_or_die().error
        self.work = world.sync()

    def check_invariants(self):
        super().check_invariants()
        is_sound = self.world.stores["far"].get(self.pack) == self.sound
        assert is_sound or len(self.world.do(self.world.damaged("far"))) == 2

    def check_work_is_done(self):
        super().check_work_is_done()
        assert self.world.stores["far"].get(self.pack) == self.sound


CASES = [Archive, Copy, Prune, Strip, StripFromTheSource, StripInShares, Restore, Rollback, Thin, ResumeAfterTheEnd]
CASES += [Round, RoundFromTheSource, RoundInShares, StripACompactOne, RollbackToACompactOne]
WITH_DELTAS = [Borrow, CopyWithDeltasInShares, DeleteTheLastUser, RepairASharedPack]
CASES += WITH_DELTAS + [FirstWithDeltas, BorrowInShares, BorrowWithUndo, StripWithDeltas, RoundWithDeltas] * IS_LONG
CASES += [ArchiveInShares, ArchiveWithoutAPolicy, Repair, RestoreInShares, Resume, RollbackInThePolicy]


@pytest.mark.timeout(0 if IS_LONG else None)
@pytest.mark.parametrize(
    ("kind", "case_type"),
    [("directory", case) for case in CASES] + [("s3", case) for case in (CASES if IS_LONG else [Prune])],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_next_runs_finish_the_work_and_remove_the_garbage(request, monkeypatch, tmp_path, kind, case_type):
    bucket = request.getfixturevalue("bucket") if kind == "s3" else None
    simulation = Simulation(monkeypatch)
    case = case_type(simulation, tmp_path / "whole", bucket)
    operations = case.world.start(case.work).run_or_die().operations
    draw = random.Random(f"{SEED} {kind} {case_type.__name__}")
    for moment in itertools.count() if IS_LONG else draw.sample(range(len(operations)), 1 if bucket else 2):
        case = case_type(simulation, tmp_path / str(moment), bucket)
        if not case.world.start(case.work).run_in_a_child(moment):
            # How often a process tries out a bucket's conditional writes depends on those before it.
            assert IS_LONG and moment >= len(operations) - 1, "it ended before it could be killed"
            break
        case.check_invariants()
        case.again()
        case.check_work_is_done()
        simulation.now += 7 * HOUR
        case.later()
        case.check_all_is_tidy()
        shutil.rmtree(case.world.root)
