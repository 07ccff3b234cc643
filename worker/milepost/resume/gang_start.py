"""Makes all ranks of a start on a shared volume resume from one checkpoint, without disturbing a job that is running.

Ranks take the workspace's lock one by one. The first decides and restores while the rest wait, and they follow it.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from milepost.archive.transfer import Stopwatch, Transfer
from milepost.errors import Conflict, Unavailable, os_errors
from milepost.format.manifest import Checkpoint, new_token
from milepost.inventory.scanner import InventoryScanner
from milepost.inventory.selection import Selector
from milepost.layouts.roles import may_be_saved_to
from milepost.planner.inventory import Inventory
from milepost.restore.staging import clear_staging
from milepost.resume.checkpoint_choice import Resume, scan_for_resume
from milepost.resume.forking import start_from_parent
from milepost.resume.membership import Admission, Member, MemberList
from milepost.resume.result import ResumeResult
from milepost.stores.files import make_directories, names_in
from milepost.units import seconds
from milepost.workspace import raw_deletion
from milepost.workspace.heartbeats import HeartbeatAwaited, Heartbeats
from milepost.workspace.trainer_reports import TrainerReports

_POLL_SECONDS = 0.5
# The rest of a gang that has lost a rank mostly fails within this time, and may begin one more save first.
_MAX_PATIENCE_SECONDS = 30

Occasion = Literal["launch", "import", "rendezvous"]
"""When a rank resumes: before its trainer is launched, as a process imports torch, or after torchrun's rendezvous."""


class GangStart:
    """One rank's part in a start."""

    def __init__(
        self,
        scanner: InventoryScanner,
        transfer: Transfer,
        say: Callable[[str], None],
        member: Member | None = None,
        pod: str = "",
        occasion: Occasion = "launch",
    ) -> None:
        """`member` identifies the trainer that will run afterwards. Without it, nobody is registered."""
        self._occasion = occasion
        self._scanner, self._transfer, self._say, self._member, self._pod = scanner, transfer, say, member, pod
        self._source, self._watch = scanner.require_source(), Stopwatch()
        self._workspace, self._journal = self._source.workspace, self._source.journal
        self._waited_for: set[str] = set()
        self._heartbeats = Heartbeats()
        self._lost_tiers: set[str] = set()
        self._warnings: list[str] = []
        self.ticket = b""
        """After `resume`, what `presence` needs in order to show that this member is running."""

    def resume(self) -> ResumeResult:
        """Waits for departing pods, then follows this start's decision, or makes it."""
        while True:
            leaving = None
            with self._locked():
                self._member_list().remove_the_killed_of_our_pod()
                if not (leaving := self._member_list().leaving()) and (result := self._follow() or self._lead()):
                    result.warnings += self._warnings
                    self._admit(result)
                    return result
            # Wait outside the lock: this can take long, and other pods may not have to wait.
            if leaving:
                self._wait(f"{leaving.pod} to stop")

    def roll_back(self, selector: Selector | None) -> tuple[ResumeResult, list[Checkpoint]]:
        """Rolls back while nobody is training, as `Resume.find` picks. Returns the result, and what is abandoned."""
        while True:
            with self._locked():
                if admission := next(self._member_list().admissions(), None):
                    fix = "stop the job first, or set spec.restore.rollback for its next start"
                    raise Conflict(f"{admission.pod} is training in {self._workspace.directory}; {fix}")
                resume = Resume(self._scanner, self._transfer, self._scan())
                abandoned = resume.abandoned_by_going_to(target := resume.find(selector))
                return self._record(resume.roll_back(target, f"command.{new_token()}")), abandoned

    def _follow(self) -> ResumeResult | None:
        """Adopts the leader's decision if the source is unchanged. It is cheap: it reads no tier or checkpoint."""
        members, last_start = self._member_list(), self._journal.starts(1)
        # Another process of a pod that is training, such as a second rank or one of `kubectl exec`, is no new start.
        if self._occasion == "import" and (sibling := members.sibling()):
            return ResumeResult(sibling.checkpoint, joined=True)
        leader = next((members.admission_named(start.member) for start in last_start if start.member), None)
        # A decision that could move nothing aside is not enough after a rendezvous, when that has become possible.
        if not leader or leader.listing != self._listing() or (self._occasion == "rendezvous" and last_start[0].joined):
            return None
        return ResumeResult(leader.checkpoint, joined=True, is_beside_a_trainer=last_start[0].joined)

    def _lead(self) -> ResumeResult | None:
        """Decides for the gang. Returns None to try again, if a pod began to stop or a tier was lost meanwhile."""
        own_job = self._job_if_it_trains_here()
        inventory = self._await_saves(own_job)
        try:
            return self._decide(inventory, own_job)
        except Unavailable:
            if not self._may_go_on_without_a_tier(inventory):
                raise
            return None

    def _may_go_on_without_a_tier(self, before: Inventory) -> bool:
        """Whether `UseAvailable` covers a failure: a tier that was there at the start is now out of reach."""
        if self._scanner.spec.restore.on_unreachable_tier == "Fail":
            return False
        lost = {name for name, tier in self._scan().tiers.items() if tier.error and not before.tiers[name].error}
        is_news = not lost <= self._lost_tiers  # A tier that comes and goes must not cause endless retries.
        self._lost_tiers |= lost
        return is_news

    def _decide(self, inventory: Inventory, own_job: str | None) -> ResumeResult | None:
        members, resume = self._member_list(), Resume(self._scanner, self._transfer, inventory)
        if members.leaving():
            return None
        newest, rollback = resume.newest_in_source(), resume.pending_rollback()
        # A member counts as training if it made a decision, or if a save has appeared since it arrived. Any other may
        # only be waiting for this rank to join.
        admissions = members.trainers(own_job)
        working = next((a for a in admissions if a.decided or (a.checkpoint and a.checkpoint.id) != newest), None)
        other = working or next(members.trainers(own_job), None)
        if rollback and other:
            self._warnings.append(f"the rollback {rollback.id} waits for a start of all pods, since {other.pod} is up")
        if working:
            result = resume.latest(beside_a_trainer=True)
            result.joined = result.is_beside_a_trainer = True
            result.warnings += [
                f"{found.name} is not complete, and stays because {working.pod} is up"
                for found in inventory.source.unfinished
            ]
            is_news = not (parent := members.parent()) or parent.checkpoint != result.checkpoint
            return self._record(result) if own_job and is_news else result
        members.clear()
        if not other and (forked := start_from_parent(self._scanner, self._transfer, inventory)):
            return self._record(forked)
        if other or not (rollback := rollback or resume.automatic_rollback()):
            return self._record(resume.latest(promised=newest if other else None))
        return self._record(resume.roll_back(resume.target_of(rollback), rollback.id))

    def _job_if_it_trains_here(self) -> str | None:
        """Our job's name if it made the last start here. Other jobs' pods are then ignored."""
        jobs = [Member.parse(start.member).job for start in self._journal.starts() if start.member]
        return jobs[-1] if jobs and jobs[-1] and self._member and self._member.job == jobs[-1] else None

    def _await_saves(self, own_job: str | None) -> Inventory:
        """Takes the inventory. If other pods are running, it first waits for their save to end or stall."""
        inventory = first = self._scan()
        # The pod's init container has just waited, if it is still our parent. At a rendezvous the others have stopped.
        is_patient = own_job and self._occasion != "rendezvous" and not self._member_list().parent()
        patience = min(seconds(self._source.spec.settle), _MAX_PATIENCE_SECONDS) if is_patient else 0
        deadline, watched = time.monotonic() + patience, set[str]()
        while other := next(self._member_list().trainers(own_job), None):
            saving = _being_saved(inventory)
            watched = watched or saving
            has_saved = inventory.complete().keys() - first.complete().keys()
            if watched & saving:
                self._wait(f"{min(watched & saving)} to be saved")
            elif not (watched or has_saved) and time.monotonic() < deadline:
                self._wait(f"up to {patience} s, to see whether {other.pod} goes on")
            else:
                break
            inventory = self._scan(inventory)
        return inventory if inventory is first else self._scan()

    def _admit(self, result: ResumeResult) -> None:
        if self._member:
            members = self._member_list()
            decided = not result.joined or bool((parent := members.parent()) and parent.decided)
            listing = None if result.is_provisional else self._listing()
            self.ticket = members.admit(
                Admission(pod=self._pod, checkpoint=result.checkpoint, listing=listing, decided=decided)
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the workspace's lock. If it is unclear whether a member is alive, it releases the lock and pauses."""
        try:
            with os_errors(f"prepare {self._workspace.directory}"):
                make_directories(self._workspace.directory)
                with self._workspace.locked(lambda: self._mention("another process, which may be restoring")):
                    self._warnings += raw_deletion.recover(self._workspace)
                    yield
        except HeartbeatAwaited as doubt:  # The caller's loop tries again.
            self._wait(f"a heartbeat of {doubt.pod}, whose lock is free")

    def _member_list(self) -> MemberList:
        return MemberList(self._workspace, self._member, self._heartbeats)

    def _scan(self, earlier: Inventory | None = None) -> Inventory:
        return scan_for_resume(self._scanner, earlier)

    def _record(self, result: ResumeResult) -> ResumeResult:
        start = result.as_start(self._watch.lap(), self._pod or None, self._member and str(self._member))
        reports, step = TrainerReports(self._workspace), result.checkpoint.step if result.checkpoint else 0
        lost = None if step is None else reports.steps_after(step)
        earlier = [] if result.is_beside_a_trainer else reports.warnings_to_pass_on()
        self._journal.record_start(
            start.replace(warnings=[*result.warnings, *self._warnings, *earlier], steps_lost=lost)
        )
        reports.begin_again(result.is_beside_a_trainer)
        with suppress(OSError, Unavailable):  # A failure to clean up must not keep a job from starting.
            clear_staging(self._workspace)
        return result

    def _listing(self) -> str:
        """A digest that changes when a save appears or goes. It reads only names and times, to be quick."""
        directory, digest = self._workspace.directory, hashlib.sha256()
        for name in sorted(filter(may_be_saved_to, names_in(directory))):
            with suppress(FileNotFoundError):
                digest.update(os.fsencode(f"{name}/{os.lstat(directory / name).st_mtime_ns}/"))
        return digest.hexdigest()[:16]

    def _wait(self, what: str) -> None:
        self._mention(what)
        time.sleep(_POLL_SECONDS)

    def _mention(self, what: str) -> None:
        if what not in self._waited_for:
            self._waited_for.add(what)
            self._say(f"waiting for {what}")


def _being_saved(inventory: Inventory) -> set[str]:
    unsealed = (found.checkpoint.name for found in inventory.source.raws if not (found.settled or found.sealed))
    return {*unsealed, *(found.name for found in inventory.source.unfinished if not found.settled)}
