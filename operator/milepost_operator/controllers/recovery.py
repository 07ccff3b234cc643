"""Tells the story of each recovery in a policy's status and events, and says when a flush is called for."""

import hashlib

from milepost.inventory.runs import Run, with_run_name
from milepost.units import parse_time
from milepost.workspace.journal import KEPT_STARTS
from milepost_operator import metrics
from milepost_operator.controllers.disruptions import ADMITTED_WITH_WARNING, DELETED, FAILED, RESUME_FAILED
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.resources.status import Disruption, NextAction, Pending, PolicyStatus, Recovery

# Signs this close together are one disruption, and a save that follows a sign this soon is flushed.
_EPISODE_SECONDS = 15 * 60
_MAX_DISRUPTIONS = 100
# When one rank is preempted, the others are deleted or fail. That is not the cause.
_TELLS_LESS = {DELETED: 1, FAILED: 2}


def note_signs(run: Reconciliation, status: PolicyStatus, signs: list[Disruption]) -> None:
    for sign in sorted(signs, key=lambda sign: sign.at):
        if sign.reason == ADMITTED_WITH_WARNING:
            if sign.message not in status.pod_warnings:
                status.pod_warnings = [*status.pod_warnings, sign.message][-KEPT_STARTS:]
                run.event(sign.reason, f"{sign.pod}: {sign.message}", warning=True)
        elif sign.at <= _resumed_at(status, sign.run) or sign.at < run.resource["metadata"]["creationTimestamp"]:
            continue
        elif sign.reason != RESUME_FAILED:
            _note_disruption(run, status, sign)
        elif not status.failed_resume or status.failed_resume.at < sign.at:
            status.failed_resume = sign
            run.measure(metrics.RESTORES, "resume", "failed")
            run.event(RESUME_FAILED, f"{sign.pod} could not resume: {sign.message}", warning=True)


def _note_disruption(run: Reconciliation, status: PolicyStatus, sign: Disruption) -> None:
    current = next((known for known in status.disruptions if known.run == sign.run), None)
    gap = parse_time(sign.at) - parse_time(current.at) if current else float("inf")
    tells_more = current and _TELLS_LESS.get(sign.reason, 0) < _TELLS_LESS.get(current.reason, 0)
    if gap > _EPISODE_SECONDS or (tells_more and gap > -_EPISODE_SECONDS):
        if sign.reason == DELETED and _is_suspended(run, sign):
            sign = sign.model_copy(update={"reason": "Suspended", "message": "its Job was suspended"})
        status.disruptions = [*(known for known in status.disruptions if known is not current), sign][
            -_MAX_DISRUPTIONS:
        ]
        run.event("TrainingDisrupted", f"{sign.pod}: {sign.reason}: {sign.message}", warning=True)


def _resumed_at(status: PolicyStatus, name: Run) -> str:
    """Where that has been forgotten, the latest that it can have been."""
    horizon = status.recoveries[0].at if len(status.recoveries) == KEPT_STARTS else ""
    return max((recovery.at for recovery in status.recoveries if recovery.run == name), default=horizon)


def note_starts(run: Reconciliation, status: PolicyStatus) -> None:
    for start in status.inventory.starts if status.inventory else ():
        cause = next((known for known in status.disruptions if known.run == start.run and known.at <= start.at), None)
        is_known = any(known.id == start.id for known in status.recoveries)
        is_forgotten = len(status.recoveries) == KEPT_STARTS and start.at <= status.recoveries[0].at
        if is_known or is_forgotten or not (start.checkpoint or cause):
            continue
        recovery = start.model_copy(update={"cause": cause})
        status.recoveries = [*status.recoveries, recovery][-KEPT_STARTS:]
        status.disruptions = [known for known in status.disruptions if known is not cause]
        if recovery.at >= run.resource["metadata"]["creationTimestamp"]:
            run.event(
                "RolledBack" if recovery.rollback else "Recovered", with_run_name(recovery.run, _describe(recovery))
            )
            run.measure(metrics.RESTORES, "resume", "succeeded")
            run.measure(metrics.RESTORE_SECONDS, "resume", amount=recovery.seconds)
            for warning in recovery.warnings or ():
                run.event("ResumeWarning", with_run_name(recovery.run, warning), warning=True)


def flush_wanted(run: Reconciliation, status: PolicyStatus, pending: Pending) -> Pending:
    """What is left of it for disrupted runs. Once one is back, only the checkpoint that it came back from is urgent."""

    def is_recent(sign: Disruption | None) -> bool:
        return sign is not None and run.now - parse_time(sign.at) < _EPISODE_SECONDS

    down = {sign.run or "" for sign in status.disruptions if is_recent(sign)}
    back = {(r.run or "", r.checkpoint.id) for r in status.recoveries if r.checkpoint and is_recent(r.cause)}
    urgent = {name: id_ for name, id_ in (pending.checkpoints or {}).items() if name in down or (name, id_) in back}
    digest = hashlib.sha256(repr(urgent).encode()).hexdigest()[:16]
    first = next((NextAction(id=id_, run=name or None) for name, id_ in urgent.items()), None)
    changes = {"actions": len(urgent), "checkpoints": urgent, "digest": digest, "first": first}
    return pending.model_copy(update=changes | {"next": "take the newest checkpoint to the last tier"})


def _is_suspended(run: Reconciliation, sign: Disruption) -> bool:
    pod = run.kube.get("Pod", run.namespace, sign.pod)
    name = pod and pod["metadata"].get("labels", {}).get("batch.kubernetes.io/job-name")
    job = run.kube.get("Job", run.namespace, name) if name else None
    return bool(job and job["spec"].get("suspend"))


def _describe(recovery: Recovery) -> str:
    place = f"restored from {recovery.tier}" if recovery.tier else "already in the source"
    origin = f"{recovery.checkpoint.name}, {place}" if recovery.checkpoint else "the beginning"
    cause = f"the rollback {recovery.rollback}" if recovery.rollback else recovery.cause and recovery.cause.reason
    aside = f"; moved aside {', '.join(recovery.moved_aside)}" if recovery.moved_aside else ""
    return f"training resumes from {origin}, after {recovery.seconds:.1f} s; cause: {cause or 'unknown'}{aside}"
