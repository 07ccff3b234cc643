"""Reconciles a CheckpointRestore: one Job, tried again only where that can help."""

from dataclasses import replace
from pathlib import PurePosixPath

from milepost.errors import Invalid
from milepost.policy.loading import validate
from milepost_operator import metrics
from milepost_operator.builders.jobs import Jobs
from milepost_operator.controllers.capacity import Capacity
from milepost_operator.controllers.job_state import PATIENCE_SECONDS, JobState, observe_job
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.kube import Kube, Object
from milepost_operator.resources.policy import parse_policy
from milepost_operator.resources.restore import RestoreSpec, RestoreStatus
from milepost_operator.resources.status import Attempts, Identity
from milepost_operator.settings import Settings
from milepost_operator.volumes import find_anchor, look_up_claims, on_one_node

_MAX_FAILURES = 5
_FINAL = ("Invalid", "NotFound", "Conflict", "Corrupt", "Unsupported")


def reconcile_restore(kube: Kube, settings: Settings, capacity: Capacity, restore: Object) -> float | None:
    status = RestoreStatus.model_validate(restore.get("status", {}))
    if any(c.type in ("Ready", "Stalled") and c.status == "True" for c in status.conditions):
        return None
    run, spec = Reconciliation(kube, restore, status, capacity), validate(RestoreSpec, restore["spec"])
    attempts = status.attempts = status.attempts or Attempts()
    job = run.job(attempts.job)
    state = observe_job(kube, job, run.now) if job else None
    attempts.waiting = state.waiting if state else None
    if job and state and state.phase in ("unscheduled", "starting", "running"):
        # Correcting the policy or the chart must free a Job that cannot start, and a trainer must get its volume.
        jobs = _jobs(run, settings, spec)
        is_stale = isinstance(jobs, Jobs) and (
            jobs.is_misplaced(job) or (state.waiting and jobs.is_outdated(job, False))
        )
        if not (is_stale or run.is_in_the_way(state)):
            waiting = f" is waiting: {state.waiting}" if state.waiting else " is restoring it"
            run.conclude("Reconciling", "Progressing", f"the Job {attempts.job}{waiting}")
            run.look_again(PATIENCE_SECONDS)
            return run.publish()
        run.stop(attempts)
        if not is_stale:
            run.forgive(attempts)
        state = None
    attempts.job = None
    if state and state.phase == "succeeded" and state.result and "checkpoint" not in state.result:
        # Each pod did a share, but the one that finished is gone. The next Job finds out how it stands.
        run.forgive(attempts)
        _start(run, settings, spec, attempts)
    elif state and state.phase == "succeeded":
        attempts.clear_failures()
        _succeed(run, status, spec, state)
    elif not (state and _gives_up(run, attempts, state)):
        _start(run, settings, spec, attempts)
    return run.publish()


def _jobs(run: Reconciliation, settings: Settings, spec: RestoreSpec) -> Jobs | str:
    """Or what is wrong with the policy."""
    policy = run.kube.get("CheckpointPolicy", run.namespace, spec.policy_name)
    if policy is None:
        return "it does not exist in this namespace"
    try:
        jobs = Jobs(policy, parse_policy(policy).spec, settings)
    except Invalid as error:
        return str(error)
    movable = on_one_node(look_up_claims(run.kube, run.namespace, jobs.claims_for(spec)))
    return replace(jobs, anchor=find_anchor(run.kube, run.namespace, movable, or_a_watcher=True)) if movable else jobs


def _succeed(run: Reconciliation, status: RestoreStatus, spec: RestoreSpec, state: JobState) -> None:
    result, message = state.result, "the checkpoint has been restored"
    if "checkpoint" in result:  # The pod may have been collected while the operator was down.
        status.checkpoint = Identity.model_validate(result["checkpoint"])
        status.tier, status.seconds, status.resumable = result["tier"], result["seconds"], result.get("resumable")
        status.path = str(PurePosixPath(spec.target.path, result.get("landed", status.checkpoint.name)))
        how = f"restored from {status.tier} to" if status.tier else "was already at"
        message = f"{status.checkpoint.name} {how} {status.path} on the claim {spec.target.claim_name}"
    for warning in result.get("warnings", ()):
        run.event("WorkerWarning", warning, warning=True)
    run.conclude("Ready", "Restored", message)
    run.event("Restored", message)
    run.measure(metrics.RESTORES, "restore", "succeeded")
    run.measure(metrics.FAILED_VERIFICATIONS, amount=result.get("damaged", 0))
    if status.seconds is not None:
        run.measure(metrics.RESTORE_SECONDS, "restore", amount=status.seconds)


def _gives_up(run: Reconciliation, attempts: Attempts, state: JobState) -> bool:
    assert state.problem
    if state.phase == "disrupted":
        run.forgive(attempts)  # However often: each Job goes on from where the last one stopped.
        run.event("JobDisrupted", f"the restore will go on where it stopped: {state.problem.message}")
        return False
    run.record_failure(attempts, state.problem)
    run.event("JobFailed", state.problem.message, warning=True)
    if state.problem.reason not in _FINAL and attempts.failures < _MAX_FAILURES:
        return False
    attempts.retry_at = None
    run.measure(metrics.RESTORES, "restore", "failed")
    run.measure(metrics.FAILED_VERIFICATIONS, amount=state.problem.reason == "Corrupt")
    run.conclude("Stalled", state.problem.reason, state.problem.message)
    return True


def _start(run: Reconciliation, settings: Settings, spec: RestoreSpec, attempts: Attempts) -> None:
    jobs = _jobs(run, settings, spec)
    if isinstance(jobs, str):
        if run.conclude("Reconciling", "PolicyNotReady", message := f"the policy {spec.policy_name}: {jobs}"):
            run.event("PolicyNotReady", message, warning=True)
        run.look_again(10)
        return
    if run.may_start(attempts) and run.start(attempts, jobs.restore(run.resource, spec, attempts.started + 1)):
        run.event("JobStarted", f"started the Job {attempts.job}")
        run.conclude("Reconciling", "Progressing", f"the Job {attempts.job} is restoring it")
    elif attempts.waiting:
        run.conclude("Reconciling", "Progressing", f"it is waiting: {attempts.waiting}")
    elif attempts.error:
        run.conclude("Reconciling", attempts.error.reason, attempts.error.message)
    else:
        run.conclude("Reconciling", "Progressing", "the Job was disrupted, and is about to be run again")
