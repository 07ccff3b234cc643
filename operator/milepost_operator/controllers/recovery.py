"""Records saves, disruptions and recoveries in a policy's status and events, and says what needs a flush."""

from collections.abc import Callable
from functools import cache

from milepost.inventory.runs import Run, with_run_name
from milepost.units import parse_time
from milepost.workspace.journal import KEPT_STARTS
from milepost_operator import metrics
from milepost_operator.api import ApiError
from milepost_operator.controllers.context import ReconcileContext
from milepost_operator.controllers.disruptions import PodDeletion
from milepost_operator.objects import KINDS, Object, digest, is_terminating
from milepost_operator.reasons import Reason
from milepost_operator.resources.status import Disruption, NextAction, PendingWork, PolicyStatus, Recovery

# Pods that stop within this time count as one disruption. For as long, the run's newest checkpoint is flushed.
_DISRUPTION_SECONDS = 15 * 60
_MAX_DISRUPTIONS = 100
# The kinds that own training pods. Those of a JobSet or a TrainJob belong to Jobs.
_JOB_KINDS = ("Job", "PyTorchJob", "MPIJob")
_FindJob = Callable[[str, str], Object | None]
# When one rank is preempted, the others are deleted or fail, and a JobSet deletes its Jobs to restart them. So any
# other reason is a likelier cause than these.
_VAGUENESS: dict[str, int] = {Reason.DELETED: 1, Reason.FAILED: 2, Reason.JOB_DELETED: 2}


def record_notices(ctx: ReconcileContext, status: PolicyStatus, notices: list[Disruption]) -> None:
    jobs = cache(lambda kind, name: ctx.kube.get(kind, ctx.namespace, name))  # One request for a whole gang.
    for notice in sorted(notices, key=lambda notice: notice.at):
        if notice.reason == Reason.POD_WARNING:
            if notice.message not in status.pod_warnings:
                status.pod_warnings = [*status.pod_warnings, notice.message][-KEPT_STARTS:]
                ctx.warn(Reason.POD_WARNING, f"{notice.pod}: {notice.message}")
        elif notice.at <= _resumed_at(status, notice.run) or notice.at < ctx.resource["metadata"]["creationTimestamp"]:
            continue
        elif notice.reason != Reason.RESUME_FAILED:
            _record_disruption(ctx, status, notice, jobs)
        elif not status.failed_resume or status.failed_resume.at < notice.at:
            status.failed_resume = notice
            ctx.measure(metrics.RESTORES, "resume", "failed")
            error = f" ({notice.error})" * bool(notice.error)
            ctx.warn(Reason.RESUME_FAILED, f"{notice.pod} could not resume: {notice.message}{error}")


def _record_disruption(ctx: ReconcileContext, status: PolicyStatus, new: Disruption, jobs: _FindJob) -> None:
    """Makes `new` its run's disruption, unless the status already has as precise a cause for the same one."""
    current = next((known for known in status.disruptions if known.run == new.run), None)
    gap = parse_time(new.at) - parse_time(current.at) if current else float("inf")

    def is_news(reason: str) -> bool:
        is_more_precise = bool(current and _VAGUENESS.get(reason, 0) < _VAGUENESS.get(current.reason, 0))
        return gap > _DISRUPTION_SECONDS or (is_more_precise and gap > -_DISRUPTION_SECONDS)

    is_given_up = False
    if isinstance(new, PodDeletion) and is_news(new.reason):
        # Only a JobSet answers a failure by deleting Jobs. Any other job is deleted by a user, who is done with it.
        follows_a_failure = current and current.reason == Reason.FAILED and gap >= 0 and not new.is_of_a_jobset
        new = _with_cause(new, jobs)
        is_given_up = bool(follows_a_failure and new.reason == Reason.JOB_DELETED)
    if is_given_up or is_news(new.reason):
        others = [known for known in status.disruptions if known is not current]
        status.disruptions = [*others, new][-_MAX_DISRUPTIONS:]
        post = ctx.event if new.reason == Reason.JOB_DELETED else ctx.warn
        post(Reason.TRAINING_DISRUPTED, f"{new.pod}: {new.reason}: {new.message}")


def _resumed_at(status: PolicyStatus, run: Run) -> str:
    """When the run last resumed. If the full list of recoveries lacks the run, the time of the oldest one there."""
    oldest = status.recoveries[0].at if len(status.recoveries) == KEPT_STARTS else ""
    return max((recovery.at for recovery in status.recoveries if recovery.run == run), default=oldest)


def record_starts(ctx: ReconcileContext, status: PolicyStatus) -> None:
    """Records each new start as a recovery, if it resumed from a checkpoint or followed a disruption."""
    for start in status.inventory.starts if status.inventory else ():
        cause = next((known for known in status.disruptions if known.run == start.run and known.at <= start.at), None)
        is_known = any(known.id == start.id for known in status.recoveries)
        is_too_old = len(status.recoveries) == KEPT_STARTS and start.at <= status.recoveries[0].at
        if is_known or is_too_old or not (start.checkpoint or cause):
            continue
        recovery = start.model_copy(update={"cause": cause})
        status.recoveries = [*status.recoveries, recovery][-KEPT_STARTS:]
        status.disruptions = [known for known in status.disruptions if known is not cause]
        if recovery.at >= ctx.resource["metadata"]["creationTimestamp"]:
            reason = Reason.ROLLED_BACK if start.rollback else Reason.FORKED if start.parent else Reason.RECOVERED
            ctx.event(reason, with_run_name(start.run, _describe(recovery)))
            ctx.measure(metrics.RESTORES, "resume", "succeeded")
            ctx.measure(metrics.RESTORE_SECONDS, "resume", amount=recovery.seconds)
            ctx.measure(metrics.LOST_STEPS, amount=recovery.steps_lost or 0)
            for warning in recovery.warnings or ():
                ctx.warn(Reason.RESUME_WARNING, with_run_name(recovery.run, warning))


def record_saves(ctx: ReconcileContext, status: PolicyStatus) -> None:
    """Takes over the saves that the watcher has found, and counts the pause of each that is new."""
    if status.inventory and status.inventory.saves:
        known = {(save.run, save.at, save.step) for save in status.saves or ()}
        oldest = status.saves[0].at if status.saves else ctx.resource["metadata"]["creationTimestamp"]
        for save in status.inventory.saves:
            if (save.run, save.at, save.step) not in known and save.at >= oldest:
                ctx.measure(metrics.SAVE_PAUSE_SECONDS, amount=save.pause_seconds)
        status.saves = status.inventory.saves


def urgent_flush(status: PolicyStatus, pending: PendingWork, now: float) -> PendingWork:
    """Narrows the planned flush to recently disrupted runs, and for a run that has resumed, to what it resumed from."""

    def is_recent(disruption: Disruption | None) -> bool:
        return disruption is not None and now - parse_time(disruption.at) < _DISRUPTION_SECONDS

    down = {disruption.run or "" for disruption in status.disruptions if is_recent(disruption)}
    resumed = {(r.run or "", r.checkpoint.id) for r in status.recoveries if r.checkpoint and is_recent(r.cause)}
    urgent = {run: id_ for run, id_ in (pending.checkpoints or {}).items() if run in down or (run, id_) in resumed}
    first = next((NextAction(id=id_, run=run or None) for run, id_ in urgent.items()), None)
    changes = {"actions": len(urgent), "checkpoints": urgent, "digest": digest(repr(urgent)), "first": first}
    return pending.model_copy(update=changes | {"next": "take the newest checkpoint to the last tier"})


def _with_cause(deletion: PodDeletion, jobs: _FindJob) -> Disruption:
    """Says so if the pod was deleted because its job was deleted or suspended."""
    kind, name = deletion.owner.get("kind", ""), deletion.owner.get("name", "")
    if kind not in _JOB_KINDS or deletion.owner["apiVersion"] != KINDS[kind][0]:
        return deletion
    try:
        job = jobs(kind, name)
    except ApiError as error:
        if not error.is_refusal:
            raise
        return deletion
    if job is None or is_terminating(job) or job["metadata"]["uid"] != deletion.owner["uid"]:
        return deletion.model_copy(update={"reason": Reason.JOB_DELETED.value, "message": f"its {kind} was deleted"})
    if job["spec"].get("runPolicy", job["spec"]).get("suspend"):
        return deletion.model_copy(update={"reason": Reason.SUSPENDED.value, "message": f"its {kind} was suspended"})
    return deletion


def _describe(recovery: Recovery) -> str:
    if parent := recovery.parent:
        whose = f"the run {parent.run} of " * bool(parent.run) + (parent.policy or parent.store)
        return f"training starts from {parent.name} of {whose}, after {recovery.seconds:.1f} s"
    place = f"restored from {recovery.tier}" if recovery.tier else "already in the source"
    origin = f"{recovery.checkpoint.name}, {place}" if recovery.checkpoint else "the beginning"
    cause = f"the rollback {recovery.rollback}" if recovery.rollback else recovery.cause and recovery.cause.reason
    aside = f"; moved aside {', '.join(recovery.moved_aside)}" if recovery.moved_aside else ""
    lost = "" if recovery.steps_lost is None else f"; steps lost: {recovery.steps_lost}"
    return f"training resumes from {origin}, after {recovery.seconds:.1f} s; cause: {cause or 'unknown'}{lost}{aside}"
