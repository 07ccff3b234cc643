"""The order in which signs and starts can reach the operator, which a real cluster does not let a test choose."""

from types import SimpleNamespace

import pytest

from milepost.units import format_time
from milepost_operator.controllers.disruptions import sign_of
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.controllers.recovery import flush_wanted, note_signs, note_starts
from milepost_operator.resources.status import Disruption, Identity, InventoryReport, Pending, PolicyStatus, Recovery


class Story:
    def __init__(self):
        self.status = PolicyStatus(inventory=InventoryReport(generation=1))
        policy = {
            "kind": "CheckpointPolicy",
            "metadata": {"namespace": "team", "name": "run", "generation": 1, "creationTimestamp": format_time(0)},
        }
        self.run = Reconciliation(SimpleNamespace(get=lambda *_: None), policy, self.status, capacity=None)

    def sign(self, at, reason, run=None):
        note_signs(
            self.run, self.status, [Disruption(at=format_time(at), pod="pod", run=run, reason=reason, message="")]
        )

    def start(self, at):
        start = Recovery(id=str(at), at=format_time(at), checkpoint=Identity(id="old", name="step-1"), seconds=1)
        self.status.inventory.starts = [*self.status.inventory.starts, start][-10:]
        note_starts(self.run, self.status)
        return (cause := self.status.recoveries[-1].cause) and cause.reason

    def flushes(self, at, checkpoint, run=None):
        self.run.now = at
        pending = Pending(actions=1, checkpoints={run or "": checkpoint}, digest="", after_jobs=0)
        return bool(flush_wanted(self.run, self.status, pending).actions)


@pytest.mark.parametrize("order", [1, -1])
def test_the_cause_is_the_preemption_and_not_the_failures_that_follow_from_it(order):
    story = Story()
    for sign in [(100, "PreemptionByScheduler"), (101, "Deleted"), (102, "Failed")][::order]:
        story.sign(*sign)
    assert story.start(90_000) == "PreemptionByScheduler"


def test_a_sign_explains_one_recovery_however_often_its_pod_is_seen():
    story = Story()
    story.sign(100, "Failed")
    assert story.start(110) == "Failed"
    story.sign(100, "Failed")
    assert story.start(120) is None
    for at in range(130, 150):
        story.start(at)
    assert [recovery.id for recovery in story.status.recoveries] == [*map(str, range(140, 150))]


def test_many_starts_in_one_second_are_not_announced_again():
    story = Story()
    story.status.inventory.starts = [
        Recovery(id=name, run=name, at=format_time(100), checkpoint=Identity(id="old", name="step-1"), seconds=1)
        for name in "abcdefghijkl"
    ]
    note_starts(story.run, story.status)
    announced = len(story.run._events)
    note_starts(story.run, story.status)
    assert len(story.run._events) == announced >= 10


def test_only_what_a_disruption_put_at_risk_is_flushed():
    story = Story()
    assert not story.flushes(50, "old")
    story.sign(100, "Deleted")
    assert story.flushes(110, "last-gasp") and not story.flushes(5000, "old")
    story.start(120)
    assert story.flushes(130, "old") and not story.flushes(130, "new")


def test_one_runs_disruption_is_neither_anothers_cause_nor_flushes_it():
    story = Story()
    story.sign(100, "Failed", run="a")
    assert story.flushes(110, "x", run="a") and not story.flushes(110, "x", run="b")
    assert story.start(120) is None


def test_a_pod_that_has_finished_and_is_cleared_away_is_no_sign():
    metadata = {"name": "pod", "deletionTimestamp": format_time(100), "deletionGracePeriodSeconds": 30}
    assert sign_of({"metadata": metadata, "status": {"phase": "Succeeded"}}) is None
    assert sign_of({"metadata": metadata, "status": {"phase": "Running"}}).at == format_time(70)


def test_an_eviction_and_a_crash_are_signs():
    def reason(**status):
        return sign_of({"metadata": {"name": "pod"}, "status": status}).reason

    target = {"type": "DisruptionTarget", "status": "True", "lastTransitionTime": format_time(100)}
    crashed = {"name": "trainer", "state": {"terminated": {"exitCode": 137, "finishedAt": format_time(101)}}}
    assert reason(containerStatuses=[crashed]) == "Failed"
    evicted = [target | {"reason": "EvictionByEvictionAPI"}]
    assert reason(conditions=evicted, containerStatuses=[crashed]) == "EvictionByEvictionAPI"
