"""Reconciles a CheckpointPolicy: its watcher, the Jobs of its two stages, and its conditions."""

from milepost.errors import Invalid
from milepost.planner.actions import STAGES
from milepost.policy.loading import validate
from milepost.policy.models import Policy, PolicySpec
from milepost_operator.builders.jobs import Jobs
from milepost_operator.builders.watcher import watcher_objects
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.controllers.stage import StageController
from milepost_operator.controllers.watcher import STARTING, ensure_watcher
from milepost_operator.kube import Kube, Object
from milepost_operator.resources.status import InventoryReport, PolicyStatus, Problem, WorkerStatus
from milepost_operator.settings import Settings

_WATCHERS_FIELDS = ("inventory", "knownStores")
# Neither waiting nor trying again cures these.
_STALLING = ("Invalid", "Conflict")


def reconcile_policy(kube: Kube, settings: Settings, policy: Object) -> float | None:
    status = PolicyStatus.model_validate(policy.get("status", {}))
    run = Reconciliation(kube, policy, status)
    try:
        spec = validate(Policy, policy).spec
    except Invalid as error:
        for worker in status.workers.values():
            run.stop(worker)
            worker.fruitless = None
        _conclude(run, status, None, Problem(reason="Invalid", message=str(error)), None)
        return run.publish(_WATCHERS_FIELDS)

    problems = [ensure_watcher(run, watcher_objects(policy, spec, settings))]
    inventory = status.inventory if status.inventory and status.inventory.generation == run.generation else None
    problems += inventory.errors[:1] if inventory else [STARTING]
    for stage in STAGES:
        worker = status.workers.setdefault(stage, WorkerStatus())
        if status.observed_generation != run.generation:
            worker.clear_failures()  # The change may be the fix.
        controller = StageController(run, Jobs(policy, spec, settings), stage, worker)
        problems.append(controller.advance(inventory.pending.get(stage) if inventory else None))
    _conclude(run, status, spec, next(filter(None, problems), None), inventory)
    return run.publish(_WATCHERS_FIELDS)


def _conclude(
    run: Reconciliation,
    status: PolicyStatus,
    spec: PolicySpec | None,
    problem: Problem | None,
    inventory: InventoryReport | None,
) -> None:
    if problem or spec is None or inventory is None:
        problem = problem or STARTING
        is_news = run.conclude(
            "Stalled" if problem.reason in _STALLING else "Reconciling", problem.reason, problem.message
        )
        # A failed Job has had an event of its own.
        from_job = any(worker.error is problem and problem.reason != "JobRefused" for worker in status.workers.values())
        if is_news and problem is not STARTING and not from_job:
            run.event(problem.reason, problem.message, warning=True)
        run.condition("Synced", False, problem.reason, problem.message)
        return
    synced, reason, message = _progress(status, spec, inventory)
    run.condition("Synced", synced, reason, message)
    if inventory.warnings:
        if run.conclude("Ready", "NeedsAttention", inventory.warnings[0]):
            run.event("NeedsAttention", inventory.warnings[0], warning=True)
    else:
        run.conclude("Ready", "Suspended" if spec.suspend else "Watching", message)


def _progress(status: PolicyStatus, spec: PolicySpec, inventory: InventoryReport) -> tuple[bool, str, str]:
    if spec.suspend:
        return False, "Suspended", "the policy is suspended, so nothing is written or deleted"
    for stage, pending in inventory.pending.items():
        worker = status.workers[stage]
        if pending.actions or worker.job or pending.after_jobs != worker.started:
            doing = f"next: {pending.next}" if pending.next else "a Job is finishing"
            return False, "WorkPending", doing + (f" (waiting: {worker.waiting})" if worker.waiting else "")
    if inventory.settling:
        return False, "Settling", f"a save has not been unchanged for {spec.source.settle} yet"
    if inventory.latest is None:
        return True, "NoCheckpoints", "waiting for the first complete checkpoint"
    return True, "UpToDate", f"every tier holds what its rules select, up to {inventory.latest.name}"
