"""What the watcher reports of a policy's hook: in the policy's status, and on each Checkpoint object."""

from collections.abc import Sequence

from milepost.format.checkpoint import Checkpoint
from milepost.planner import history
from milepost.planner.hooks.results import unrecorded_outcomes
from milepost.policy.workloads import HookJob
from milepost.units import printable
from milepost_operator.resources.checkpoint import HookStatus
from milepost_operator.resources.status import DueCheckpoint, HookReport
from milepost_operator.watcher.report import RunView

_MOST_DUE = 32  # the highest maxConcurrent


def hook_report(views: Sequence[RunView], jobs: Sequence[HookJob], has_every_run: bool) -> HookReport | None:
    """None while nothing waits for the hook. A run that cannot be read may have records that were not seen."""
    readable = [view for view in views if not view.inventory.errors()]
    unrecorded = {view.run: unrecorded_outcomes(view.inventory, 0) for view in readable}
    gone = {job.run for job in jobs} - {view.run for view in views} if has_every_run else set()
    ended = (job for job in jobs if job.state != "Running")
    recorded = [j.job for j in ended if j.job and (j.run in gone or j.id not in unrecorded.get(j.run, [j.id]))]
    ready = sorted(((c, view.run) for view in readable for c in view.plan.hook.ready), key=lambda one: one[0].saved_at)
    due = [
        DueCheckpoint(id=c.id, name=printable(c.name), step=c.step or 0, entry=printable(c.paths[0]), run=run)
        for c, run in ready[:_MOST_DUE]
    ]
    waiting = sum(len(view.plan.hook.waiting) for view in views)
    return HookReport(waiting=waiting, next=due, recorded=recorded) if waiting or jobs else None


def hook_status(view: RunView, checkpoint: Checkpoint) -> HookStatus | None:
    """The same for every variant of a save. It is None for one that the hook is not for."""
    schedule, position = view.plan.hook, history.position(checkpoint)
    if not history.in_history(checkpoint):
        return None
    running = {c.id for c in schedule.running if history.position(c) == position}
    jobs = (job for job in view.inventory.workload.hook_jobs if job.id in running)
    if found := schedule.outcomes.get(position) or next(jobs, None):
        return HookStatus(state=found.state, job=found.job, attempts=found.attempts, message=found.message)
    for state, checkpoints in (("Waiting", schedule.waiting), ("Skipped", schedule.skipped)):
        if any(history.position(c) == position for c in checkpoints):
            return HookStatus(state=state)
    return None
