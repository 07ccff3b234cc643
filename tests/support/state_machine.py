"""The state machine of tests/safety/test_stateful.py: what trainers, workers, users and faults do to one run."""

import os
import re
import shutil
from dataclasses import replace

from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from milepost.archive.shares import WHOLE, Share
from milepost.planner.actions import ROUTINE_STAGES
from milepost.repository.leases import PAUSE_SECONDS
from milepost.repository.space import Space
from milepost.repository.transaction import Transaction
from support.run_model import TIERS, RunModel
from support.world import HOUR, World, keys_of

# Hypothesis draws small integers far more often than large ones, and every operation of a worker is of interest.
MOMENTS = st.sampled_from(range(240))
SKEWS = st.sampled_from([0, 0, 0, 600, -600, 24 * HOUR, -24 * HOUR])
SHARES = st.sampled_from([WHOLE, WHOLE, WHOLE, Share(0, 2), Share(1, 2)])
STAGES = st.sampled_from([ROUTINE_STAGES, ROUTINE_STAGES, ("compress",), ("tier",), ("flush",)])
FULL = st.sampled_from([None, None, None, None, "near/data", "far/data", "far"])
RARELY = st.sampled_from([False, False, False, True])
JOBS = st.tuples(STAGES, SHARES, SKEWS, FULL, st.sampled_from([1, 0, 2]), RARELY)
"""A worker's task, its clock's error, where it finds no space, how many saves come first, and whether it is new."""
DECISIVE = re.compile(
    r"(un)?link .*/(manifests|data|shared|references)/|(replace|open) .*/references/|rename .*/checking/"
)
ANY = st.integers(0, 5)
DELTAS = st.just(True) if "MILEPOST_DELTAS" in os.environ else st.booleans()


def pick(items, number):
    return items[-1 - number % len(items)]


class Machine(RunModel, RuleBasedStateMachine):
    """Does what trainers, workers, users and faults do, in any order. `RunModel` judges what comes of it."""

    def __init__(self, simulation, directory, counts):
        super().__init__()
        simulation.reset()
        self.simulation, self.root, self.counts = simulation, directory / "world", counts
        self.ancestry, self.abandoned, self.pins, self.away = [], set(), {}, None
        self.ever_archived, self.workers = set(), {}
        """For each that is paused, the (place, save) that were unwanted at some time in its life."""
        self.is_training, self.world = True, None
        self.age = self.calm_at = self.pinned_at = self.outage_ends = self.blundered_at = 0
        self.may_be_in_doubt, self.old_segment = False, b""
        self.has_ended = self.may_have_ended = self.ended_beside_a_worker = False

    @initialize(
        source=st.integers(1, 2), near=st.integers(1, 2), far=st.integers(1, 4), step=st.integers(0, 99), deltas=DELTAS
    )
    def begin(self, source, near, far, step, deltas):
        assume(step)  # Also skips the simplest run, which every batch would otherwise begin with.
        compact = {"compact": far + step // 3 % 3} if step // 3 % 3 else {}
        weights = {"weights": compact.get("compact", far) + step % 3} if step % 3 else {}
        keep = {"source": source, "near": near, "far": far, **compact, **weights}
        later = "keepWeights" if weights else "keepCompact" if compact else "keep"
        options = {"undo": HOUR * (step % 2), "after_finish": {later: {"last": 1}}, "deltas": deltas}
        self.world = World(self.simulation, self.root, keep, **options)
        self.ancestry.append(self.world.save(step))
        self.world.do(self.world.sync())
        self.note()

    def teardown(self):
        for worker in self.workers:
            worker.kill()
        shutil.rmtree(self.root, ignore_errors=True)

    # The trainer, and its storage.

    @rule(count=st.integers(1, 3), is_killed=RARELY)
    def save(self, count, is_killed):
        self.count("save")
        self.train(count)
        if is_killed and self.is_training:
            self.world.save(self.line[-1].step + 1, finish=False)
            self.is_training = False

    @precondition(lambda self: self.is_training and len(self.places["source"]) > 1)
    @rule()
    def rotate(self):
        if len(raws := self.world.raws()) > 1:  # A worker may be in the middle of deleting one.
            self.count("rotate")
            shutil.rmtree(self.world.source / min(raws).name)
            self.note(self.places | {"source": self.places["source"] - {min(raws)}})

    @precondition(lambda self: self.is_training and not self.workers and self.tiers_know_the_history())
    @rule()
    def lose_the_source(self):
        self.count("lose the source")
        self.world.lose_source()
        self.is_training = False
        self.note()
        self.ancestry = self.weights_line

    @precondition(lambda self: self.age >= self.outage_ends + 8)
    @rule(tier=st.sampled_from(TIERS), operations=st.integers(2, 8))
    def outage(self, tier, operations):
        self.count("outage")
        (self.root / tier).rename(self.root / "away")
        self.away, self.outage_ends = tier, self.age + operations

    @precondition(lambda self: any(self.root.glob("*/cache/*")))
    @rule(which=ANY, fate=st.sampled_from(["deleted", "damaged", "kept for later", "in the wrong tier"]))
    def spoil_the_cache(self, which, fate):
        self.count("spoil the cache")
        segment = pick(sorted(self.root.glob("*/cache/*")), which)
        if fate == "deleted":
            segment.unlink()
        elif fate == "damaged":
            segment.write_bytes(segment.read_bytes()[:-9] + b"9 changed")
        elif fate == "kept for later":  # The one that was kept before comes back, and is stale by now.
            self.old_segment, old = segment.read_bytes(), self.old_segment
            segment.with_name(f"{self.age:016x}.zst").write_bytes(old)
        else:
            for directory in self.root.glob("*/cache"):
                (directory / segment.name).write_bytes(segment.read_bytes())

    @precondition(lambda self: self.may_blunder() and not self.workers and self.packs_in_both_tiers())
    @rule(which=ANY, is_lost=st.booleans())
    def a_shared_pack_rots(self, which, is_lost):
        """Reading one archive marks all that need the pack and no others, and a sync repairs them all."""
        self.blunder("rotten pack")
        tier, key = pick(self.packs_in_both_tiers(), which)
        users = [copy.manifest for _, copy in self.world.copies(tier) if key in keys_of(copy.manifest)]
        before, sound = self.world.do(self.world.damaged(tier)), (path := self.root / tier / key).read_bytes()
        path.unlink() if is_lost else path.write_bytes(bytes(len(sound)))
        assert self.world.start(self.world.verify(tier, pick(users, which))).run_or_die().error
        assert self.world.do(self.world.damaged(tier)) == before | {user.checkpoint.id for user in users}
        self.run_alone(self.world.start(self.world.sync()))
        is_needed = any(key in keys_of(copy.manifest) for _, copy in self.world.copies(tier))
        assert not is_needed or path.read_bytes() == sound, "a shared pack has not been repaired"

    @rule(seconds=st.sampled_from([60, 20 * 60, 7 * HOUR]))
    def wait(self, seconds):
        self.count("wait")
        self.simulation.now += seconds
        for worker in list(self.workers):
            # No store can refuse a write that was sent hours ago. test_scenarios.py has what comes of it.
            if worker.age > PAUSE_SECONDS and worker.is_in(Transaction.write_manifest):
                self.kill(worker)

    # Workers.

    @rule(job=JOBS, crash=st.none() | st.sampled_from(range(120)))
    def sync(self, job, crash):
        self.count("sync")
        self.run_alone(self.new_worker(job), crash)

    @rule(job=JOBS, which=ANY, operations=MOMENTS, is_killed=RARELY)
    def a_worker_goes_on(self, job, which, operations, is_killed):
        self.count("a worker goes on")
        self.advance(worker := self.worker(job, which), operations)
        if is_killed:
            self.kill(worker)

    @rule(job=JOBS, which=ANY, operations=st.sampled_from(range(1, 25)))
    def a_worker_takes_a_few_steps(self, job, which, operations):
        self.count("a worker goes on")
        self.advance(self.worker(job, which), operations)

    @rule(job=JOBS, which=ANY)
    def a_worker_comes_to_a_commit_or_a_deletion(self, job, which):
        self.count("a worker goes on")
        self.advance(self.worker(job, which), until=DECISIVE.match)

    # Users, and the start of a job.

    @precondition(lambda self: self.pinnable() and self.age >= self.pinned_at + 4)
    @rule(which=ANY)
    def pin_or_unpin(self, which):
        (tier, save), self.pinned_at = pick(self.pinnable(), which), self.age
        self.count("pin or unpin")
        manifest = self.places[tier][save].manifest
        if (pinned := next((place for place in self.pins if place[1] == save), None)) is None:
            self.pins[pinned := (tier, save)] = manifest
            if not self.world.start(self.world.pin(tier, manifest)).run_or_die().error:
                return
        if pinned[0] != self.away:
            self.world.do(self.world.unpin(pinned[0], self.pins.pop(pinned)))

    @precondition(lambda self: self.world.repeats and self.deletable())
    @rule(which=ANY, operations=st.sampled_from(range(80)), job=JOBS, is_killed=RARELY)
    def delete(self, which, operations, job, is_killed):
        """A user deletes an archive that others may borrow from, and a whole sync comes in the middle of that."""
        self.count("delete")
        tier, save = pick(self.deletable(), which)
        undo = self.world.undo * (tier == "far")
        deletion = self.world.start(self.world.delete(tier, self.places[tier][save].manifest, undo), counts_reads=True)
        deletion.run(until=re.compile(r"unlink .*/manifests/").match).run_unless_ended(1 + operations)
        self.comes_back(save)
        self.run_alone(self.new_worker(job))
        deletion.kill() if is_killed else deletion.run_unless_ended()
        self.comes_back(save)
        self.judge(set())

    @precondition(lambda self: self.world.repeats and self.may_blunder())
    @rule()
    def deltas_are_switched(self):
        self.blunder("deltas switched")
        self.world.switch_deltas()

    @precondition(lambda self: any(self.root.glob("far/deleted/*")))
    @rule(which=ANY)
    def undelete(self, which):
        self.count("undelete")
        now, held = self.simulation.now, {copy.manifest.checkpoint.id for _, copy in self.world.copies("far")}
        deleted = [(one.manifest, save) for one, save in self.world.deleted("far") if one.until > now + 1]
        if deleted := [(m, save) for m, save in deleted if save in self.ancestry and m.checkpoint.id not in held]:
            manifest, save = pick(deleted, which)
            self.world.do(self.world.undelete("far", manifest))
            self.comes_back(save)
            assert save in self.places["weights" if manifest.checkpoint.weights_of else "far"]

    @precondition(lambda self: self.is_training and not self.away and self.places["far"])
    @rule(job=JOBS, which=ANY, operations=MOMENTS, is_left_alone=st.booleans())
    def the_run_ends(self, job, which, operations, is_left_alone):
        """Most other rules would soon start it again, so a worker comes at once."""
        self.count("end")
        self.world.do(self.world.finish())
        self.is_training, self.has_ended, self.may_have_ended = False, True, True
        self.ended_beside_a_worker = bool(self.workers)
        self.note()
        stages, share, skew, full, _, is_new = job
        self.advance(self.worker((stages, share, skew, full, 0, is_new), which), operations)
        if is_left_alone:
            self.calm_returns()

    # People's mistakes.

    @precondition(lambda self: self.is_training)
    @rule(which=ANY, is_copied=st.booleans())
    def touch_or_copy(self, which, is_copied):
        self.count("copy" if is_copied else "touch")
        save = pick(sorted(self.world.raws()), which)
        self.world.touched.add(save)
        if is_copied:
            shutil.rmtree(self.world.source / save.name)
            self.world.write(save, self.world.source)
        else:
            self.world.touch(self.world.source / save.name)
        self.may_be_in_doubt |= save not in self.ever_archived

    @precondition(lambda self: self.is_training and self.backups())
    @rule(which=ANY)
    def copy_an_old_save_back(self, which):
        self.count("copy")
        self.world.touched.add(save := pick(self.backups(), which))
        self.comes_back(self.world.write(save, self.world.source))

    @rule(seconds=st.sampled_from([-65, -605, -24 * HOUR - 5, 605]))
    def the_trainers_clock_steps(self, seconds):
        self.count("clock step")
        self.world.clock_error += seconds
        self.may_be_in_doubt = True

    @precondition(lambda self: self.may_blunder() and all(self.places[tier] for tier in TIERS))
    @rule(resumes=st.booleans(), ahead=st.sampled_from([-3, 0, 1000]), crash=st.none() | st.sampled_from(range(80)))
    def the_policy_is_copied(self, resumes, ahead, crash):
        """For another run, or with `resumes` for a second cluster. Whatever that does, nothing may go."""
        self.blunder("copied policy")
        second = replace(self.world.resolved, source=self.root / f"second-{self.age}/run")
        step = max(1, self.line[-1].step + ahead)
        if resumes:
            resumed = self.world.start(self.world.resume(second)).run_or_die().result
            step = max(step, resumed.checkpoint.step + 1) if resumed and resumed.checkpoint else step
        for later in range(3):
            self.world.save_of_another_run(step + later, second.source)
        self.world.start(self.world.sync(policy=second)).run_or_die(crash)
        shutil.rmtree(second.source.parent)
        self.judge(set())

    @precondition(lambda self: self.may_blunder())
    @rule(tier=st.sampled_from(TIERS))
    def a_tier_gets_an_alias(self, tier):
        self.blunder("aliased tier")
        process = self.world.start(self.world.sync(policy=self.world.with_an_alias_of(tier))).run_or_die()
        assert process.is_dead or any("reach the same store" in str(error) for error in process.result.errors)
        self.judge(set())

    @precondition(lambda self: not self.away)
    @rule(tier=st.sampled_from(TIERS), ahead=st.sampled_from([-1, 0, 1, 1000]))
    def archive_a_stray(self, tier, ahead):
        self.count("stray archive")
        save = self.world.save_of_another_run(max(1, self.line[-1].step + ahead), self.root / "stray")
        self.world.start(self.world.archive(save, tier, self.root / "stray")).run_or_die()
        shutil.rmtree(self.root / "stray")
        self.judge(set())

    @precondition(lambda self: self.may_blunder() and not self.workers and self.far_has_nears_records())
    @rule()
    def lose_a_tier(self):
        self.blunder("lost tier")
        shutil.rmtree(self.root / "near")
        self.pins = {("far", save): self.copy_in_far(manifest) for (_, save), manifest in self.pins.items()}
        self.note()
        process = self.world.start(self.world.sync()).run_or_die()
        assert any("has disappeared" in str(error) for error in process.result.errors)
        self.judge(set())
        self.world.do(self.world.adopt("near"))
        self.ever_archived = set(self.places["far"])

    @rule(crash=st.none() | st.sampled_from(range(40)), skew=SKEWS)
    def resume(self, crash, skew):
        self.count("resume")
        self.start(crash, skew)

    @precondition(lambda self: len(self.line) > 1)
    @rule(which=ANY, crash=st.none() | st.sampled_from(range(60)), skew=SKEWS)
    def roll_back(self, which, crash, skew):
        self.count("rollback")
        target, before = pick(self.line[:-1], which), self.rollbacks(self.world.workspace)
        process = self.world.start(self.world.rollback(target.step), skew=skew).run_or_die(crash)
        if self.rollbacks(self.world.workspace) != before:
            self.abandoned |= {save for save in self.ancestry if save.step > target.step}
            self.ancestry = self.ancestry[: self.ancestry.index(target) + 1]
            self.note(self.places)
        self.judge(set())
        self.check_start(process)

    @precondition(lambda self: self.age >= self.calm_at + 12)
    @rule()
    def calm_returns(self):
        """The next runs finish the work, and clear the garbage."""
        self.count("calm")
        for worker in list(self.workers):
            self.kill(worker)
        self.end_outage()
        if self.has_ended and self.ended_beside_a_worker:
            # That worker may have committed a save with a later time than any that the end knew of, which withdraws it.
            self.world.do(self.world.finish())
        self.simulation.now += 7 * HOUR
        if not (self.is_training or self.has_ended):
            self.start(None)
        self.calm_at = self.age
        process = self.run_alone(self.world.start(self.world.sync()))
        if any("has taken over" in warning or "inherited" in warning for warning in process.result.warnings):
            self.world.do(self.world.adopt("far"))
            process = self.run_alone(self.world.start(self.world.sync()))
        if self.may_be_in_doubt and any("both are kept" in warning for warning in process.result.warnings):
            self.train(1)  # That shows which line goes on.
            process = self.run_alone(self.world.start(self.world.sync()))
        self.may_be_in_doubt = bool(self.world.clock_error)
        assert not process.error and not process.result.errors
        assert self.world.do(self.world.plan()).actions == []
        spared = self.abandoned | {save for _, save in self.pins}
        restored = self.world.raws(forms=["rounded"])  # A compact archive stays while the source has its files.
        for tier in (*TIERS, "exact"):
            verified = {save for save, copy in self.places[tier].items() if copy.is_verified}
            assert self.wanted(tier) <= verified, f"{tier} lacks what it wants"
            assert self.places[tier].keys() <= self.wanted(tier) | spared | restored, f"{tier} keeps too much"
        assert all(self.has_weights(save, self.places) for save in self.wanted("weights")), "weights are lacking"
        assert self.places["weights"].keys() <= self.wanted("weights") | spared, "too many weights are kept"
        assert len(self.world.raws() - spared) <= self.world.keep["source"], "the source keeps too much"
        assert all(save in self.places[tier] for tier, save in self.pins), "a pinned save has not come back"
        assert all(map(self.copy_in_far, self.pins.values())), "a pin has not reached the last tier"
        for tier in TIERS:
            manifests = [copy.manifest for _, copy in self.world.copies(tier)]
            files = {self.root / tier / key for manifest in manifests for key in keys_of(manifest)}
            assert Space(manifests).total == sum(file.stat().st_size for file in files), "its space is miscounted"
        assert not (garbage := self.world.garbage()), f"garbage is left: {garbage}"

    # Running and judging.

    def count(self, operation):
        self.counts[operation] += 1
        self.age += 1
        if self.age >= self.outage_ends:
            self.end_outage()

    def may_blunder(self):
        """The mistakes that take a whole sync or more come no closer than this, so that the others get their turn."""
        return self.is_training and not self.away and self.age >= self.blundered_at + 16

    def blunder(self, operation):
        self.count(operation)
        self.blundered_at = self.age

    def worker(self, job, which):
        """One of two that run side by side."""
        is_running = which % 2 < len(self.workers)
        return list(self.workers)[which % 2] if is_running else self.new_worker(job, counts_reads=True)

    def new_worker(self, job, **options):
        stages, share, skew, full, saves, is_new = job
        self.train(saves)
        work = (self.world.sync if is_new else self.world.next_pass)(stages, share)
        return self.world.start(work, skew=skew, full=full and self.root / full, **options)

    def train(self, saves):
        if saves and not self.is_training:
            self.start(None)
        for _ in range(saves if self.is_training else 0):
            self.ancestry.append(save := self.world.save(self.ancestry[-1].step + 1))
            self.note(self.places | {"source": self.places["source"] | {save}})

    def start(self, crash, skew=0):
        process = self.world.start(self.world.resume(), skew=skew).run_or_die(crash)
        self.judge(set())
        self.check_start(process)

    def check_start(self, process):
        assert not process.error or self.away, f"with every tier in reach, it failed: {process.error}"
        self.is_training = process.result is not None
        # A start that failed may have withdrawn the end, or not.
        self.has_ended, self.may_have_ended = False, self.may_have_ended and not self.is_training
        if self.is_training:
            latest, names = self.line[-1], set(os.listdir(self.world.source)) - {"latest"}
            assert process.result.checkpoint, "a job with history starts from zero"
            assert process.result.checkpoint.step == latest.step and latest in self.world.raws(), "not the latest"
            is_exact = latest in self.world.raws(forms=["files"])
            assert process.result.checkpoint.exact == is_exact, "it is wrong about being exact"
            assert is_exact or any("not exact" in warning for warning in process.result.warnings)
            self.counts["(starts from compact saves)"] += not is_exact
            assert max(int(name.removeprefix("step-")) for name in names) == latest.step, "a later step misleads"
            assert self.world.pointer() == latest.name, "the pointer misleads"

    def run_alone(self, process, crash=None):
        unwanted = self.unwanted()
        process.run_or_die(crash)
        self.counts["(workers killed)"] += process.is_dead
        self.judge(unwanted)
        return process

    def advance(self, worker, operations=None, until=None):
        self.workers.setdefault(worker, self.unwanted())
        self.counts["(turns beside another worker)"] += len(self.workers) > 1
        worker.run(operations, until)
        self.judge(self.workers.pop(worker) if worker.has_ended else self.workers[worker])

    def kill(self, worker):
        if self.workers.pop(worker, None) is not None:
            self.counts["(workers killed)"] += 1
            worker.kill()

    def end_outage(self):
        if self.away:
            assert not (self.root / self.away).exists(), "a store that was out of reach has been begun again"
            (self.root / "away").rename(self.root / self.away)
            self.away = None
