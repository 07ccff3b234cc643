"""Reconciles a CheckpointPolicy: its watcher, the Jobs of its stages, its recoveries and its conditions."""

from milepost.errors import Invalid
from milepost.inventory.runs import with_run_name
from milepost.planner.actions import ROUTINE_STAGES, STAGES
from milepost.planner.warnings import first_few
from milepost.policy.models import PolicySpec
from milepost_operator.builders.jobs import Jobs
from milepost_operator.builders.metadata import MANAGED_BY, MANAGER, POLICY_LABEL
from milepost_operator.builders.watcher import watcher_objects
from milepost_operator.controllers.capacity import Capacity
from milepost_operator.controllers.job_state import PATIENCE_SECONDS
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.controllers.recovery import flush_wanted, note_signs, note_starts
from milepost_operator.controllers.stage import StageController
from milepost_operator.controllers.watcher import STARTING, ensure_watcher, remove_watcher
from milepost_operator.kube import Kube, Object
from milepost_operator.resources.policy import parse_policy
from milepost_operator.resources.status import Disruption, InventoryReport, PolicyStatus, Problem, WorkerStatus
from milepost_operator.settings import Settings
from milepost_operator.volumes import Claim, check_access, find_anchor, look_up_claims, on_one_node

_WATCHERS_FIELDS = ("inventory", "knownStores")
# Neither waiting nor trying again cures these.
_STALLING = ("Invalid", "Conflict")


def reconcile_policy(
    kube: Kube, settings: Settings, capacity: Capacity, policy: Object, signs: list[Disruption]
) -> float | None:
    status = PolicyStatus.model_validate(policy.get("status", {}))
    run = Reconciliation(kube, policy, status, capacity)
    note_signs(run, status, signs)
    note_starts(run, status)
    _note_missed(run, status)
    try:
        spec = parse_policy(policy).spec
    except Invalid as error:
        return _halt(run, status, Problem(reason="Invalid", message=str(error)))
    claims = look_up_claims(kube, run.namespace, spec.claims())
    movable = on_one_node(claims)
    if problem := _trouble_with_claims(spec, claims):
        _let_go(run)
        return _halt(run, status, problem)
    unbound = [name for name in movable if not claims[name].is_bound]
    if unbound and not find_anchor(kube, run.namespace, movable):
        # The first pod to use it decides its zone or node, and that must be one with the trainer's GPUs.
        message = f"the claim {unbound[0]} has no volume yet, and is left for the trainer to use first"
        run.conclude("Ready", "WaitingForTrainer", message)
        run.condition("Synced", False, "WaitingForTrainer", message)
        run.look_again(PATIENCE_SECONDS)
        return run.publish(_WATCHERS_FIELDS)

    watcher = ensure_watcher(run, watcher_objects(policy, spec, settings, movable), movable)
    jobs, problems = Jobs(policy, spec, settings, watcher.anchor, watcher.job), [watcher.problem]
    inventory = status.inventory if status.inventory and status.inventory.generation == run.generation else None
    problems += inventory.errors[:1] if inventory else [STARTING]
    for stage in STAGES:
        worker = status.workers.setdefault(stage, WorkerStatus())
        if status.observed_generation != run.generation:
            worker.clear_failures()  # The change may be the fix.
        # A worker that is not tied to the watcher could keep a volume from the trainer.
        pending = inventory.pending.get(stage) if inventory and (watcher.job or not movable) else None
        pending = flush_wanted(run, status, pending) if pending and stage == "flush" else pending
        problems.append(StageController(run, jobs, stage, worker).advance(pending))
    _conclude(run, status, spec, next(filter(None, problems), None), inventory)
    return run.publish(_WATCHERS_FIELDS)


def _note_missed(run: Reconciliation, status: PolicyStatus) -> None:
    if status.inventory and (count := status.inventory.missed - status.missed_reported) > 0:
        for found in status.inventory.last_missed[-count:]:
            message = f"{found.name} left the source before it could be archived"
            run.event("CheckpointMissed", with_run_name(found.run, message), warning=True)
        status.missed_reported = status.inventory.missed


def _halt(run: Reconciliation, status: PolicyStatus, problem: Problem) -> float | None:
    for worker in status.workers.values():
        run.stop(worker)
        worker.fruitless = None
    _conclude(run, status, None, problem, None)
    return run.publish(_WATCHERS_FIELDS)


def _trouble_with_claims(spec: PolicySpec, claims: dict[str, Claim]) -> Problem | None:
    try:
        check_access(spec, claims)
    except Invalid as error:
        return Problem(reason="Invalid", message=str(error))
    missing = [name for name in spec.claims() if name not in claims]
    message = f"the claim {missing[0]} does not exist, is being deleted or has lost its volume" if missing else None
    return Problem(reason="ClaimMissing", message=message) if message else None


def _let_go(run: Reconciliation) -> None:
    """Of every claim. Kubernetes does not delete one that any pod names, even a pod that has finished."""
    remove_watcher(run, "Deployment")
    selector = f"{MANAGED_BY}={MANAGER},{POLICY_LABEL}={run.resource['metadata']['name']}"
    for job in run.kube.list("Job", run.namespace, labelSelector=selector):
        run.kube.delete("Job", run.namespace, job["metadata"]["name"])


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
    for stage in ROUTINE_STAGES:
        pending, worker = inventory.pending[stage], status.workers[stage]
        if pending.actions or worker.job or pending.after_jobs != worker.started:
            doing = f"next: {pending.next}" if pending.next else "a Job is finishing"
            if (backlog := inventory.backlog.checkpoints) > 1:
                doing += f"; {backlog} saves are not archived yet"
            return False, "WorkPending", doing + (f" (waiting: {worker.waiting})" if worker.waiting else "")
    if spec.pod_volume and inventory.backlog.checkpoints:
        return False, "WorkPending", f"the training pods have {inventory.backlog.checkpoints} to drain"
    if spec.source and inventory.settling:
        return False, "Settling", f"a save has not been unchanged for {spec.source.settle} yet"
    if inventory.unprotected:
        return False, "NotProtected", inventory.unprotected
    if inventory.unarchived_runs:
        return False, "NoCheckpoints", f"these runs have no archive yet: {first_few(inventory.unarchived_runs)}"
    if inventory.latest is None:
        return True, "NoCheckpoints", "waiting for the first complete checkpoint"
    return True, "UpToDate", f"every tier holds what its rules select, up to {inventory.latest.name}"
