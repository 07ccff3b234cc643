"""Turns one stage's pending work into Jobs, one at a time, and none when there is none."""

from milepost.planner.actions import Stage
from milepost.units import seconds
from milepost_operator import metrics
from milepost_operator.builders.jobs import Jobs, Work, gpus_of
from milepost_operator.controllers.job_state import PATIENCE_SECONDS, JobState, observe_job
from milepost_operator.controllers.reconciliation import Reconciliation
from milepost_operator.kube import Object
from milepost_operator.resources.status import Pending, Problem, WorkerStatus

# The fault may be the GPU's or its node's, so after this many failures in a row the CPUs get a turn.
_GPU_FAILURES = 2
_EVENT_REASONS = {
    "archive": "Archived",
    "strip": "Stripped",
    "copy": "Copied",
    "verify": "Verified",
    "prune": "Pruned",
    "delete": "Pruned",
}


class StageController:
    def __init__(self, run: Reconciliation, jobs: Jobs, stage: Stage, status: WorkerStatus) -> None:
        self._run, self._jobs, self._stage, self._status = run, jobs, stage, status
        self._may_use_cpus = jobs.spec.compression.device != "cuda"

    def advance(self, pending: Pending | None) -> Problem | None:
        """Returns what is keeping the work from being done, if anything."""
        stuck = self._follow(self._status.job, pending) if self._status.job else None
        # What the watcher saw before the last Job ended may be done by now.
        if not self._status.job and pending and pending.after_jobs == self._status.started:
            self._consider(pending)
        return stuck or self._status.error

    def _consider(self, pending: Pending) -> None:
        run, status = self._run, self._status
        if not pending.actions or self._jobs.spec.suspend:
            status.clear_failures()
            status.fruitless = status.waiting = None
            run.capacity.withdraw(run.owner, self._stage)
            return
        if status.fruitless == pending.digest:
            status.failed, status.fruitless = status.fruitless, None
            message = f"the watcher wants to {pending.next}, but the worker found nothing to do; see its log"
            run.record_failure(status, Problem(reason="NoProgress", message=message))
        if self._jobs.spec.runs and status.failed not in (None, pending.digest):
            status.retry_at = None  # The new work may be that of a run with nothing wrong.
        if run.may_start(status):
            more = f", and {pending.actions - 1} more" * (
                pending.actions > 1 and self._jobs.spec.worker.parallelism == 1
            )
            wants_gpus = self._stage == "compress" and self._jobs.spec.compression.device != "cpu"
            gpus = self._jobs.spec.worker.gpus * wants_gpus
            fallback = self._reason_for_cpus() if gpus and self._may_use_cpus else None
            self._start(0 if fallback else gpus, f"to {pending.next}{more}", pending, fallback)

    def _reason_for_cpus(self) -> str | None:
        run, failures = self._run, self._status.failures
        if failures >= _GPU_FAILURES and failures % 2 == 0:
            return "failed"
        waited = run.capacity.seconds_waited(run.owner, self._stage) if self._jobs.settings.max_gpus else 0
        return "waited" if waited > seconds(self._jobs.spec.worker.gpu_wait_timeout) else None

    def _start(self, gpus: int, purpose: str, pending: Pending, fallback: str | None) -> None:
        work, shares = Work([name for name in pending.checkpoints or () if name]), self._jobs.spec.worker.parallelism
        if shares > 1 and (first := pending.first):
            work = Work([first.run] if first.run else [], first.id, 1 if first.deletes else shares)
        job = self._jobs.sync(self._stage, self._status.started + 1, gpus, work)
        if self._run.start(self._status, job):
            device = f"{gpus_of(job)} GPU{'s' * (gpus_of(job) > 1)}" if gpus else "CPUs"
            device += f" in each of {work.shares} pods" * (work.shares > 1)
            self._run.event("JobStarted", f"started the Job {self._status.job} on {device} {purpose}")
            self._run.measure(metrics.JOBS, self._stage, "cuda" if gpus else "cpu")
            if fallback:
                self._run.measure(metrics.CPU_FALLBACKS, fallback)
            self._status.fruitless = pending.digest
            self._run.look_again(1)

    def _follow(self, name: str, pending: Pending | None) -> Problem | None:
        run, status = self._run, self._status
        job = run.job(name)
        state = observe_job(run.kube, job, run.now) if job else None
        status.waiting = state.waiting if state else None
        if job is None or state is None:
            status.job = status.fruitless = None
        elif state.phase in ("succeeded", "failed", "disrupted"):
            self._measure(job, state)
            self._finish(name, state)
        elif self._jobs.is_outdated(job, is_running=state.phase == "running"):
            run.stop(status)
            status.fruitless = None
            run.event(
                "JobStopped", f"stopped the Job {name}, because the policy or the operator's settings have changed"
            )
        elif state.phase != "running":
            return self._wait(job, state, pending)
        return None

    def _wait(self, job: Object, state: JobState, pending: Pending | None) -> Problem | None:
        run, name, timeout = self._run, job["metadata"]["name"], self._jobs.spec.worker.gpu_wait_timeout
        patience = PATIENCE_SECONDS
        if gpus_of(job):
            patience = max(seconds(timeout), 1 if state.phase == "unscheduled" else PATIENCE_SECONDS)
            # A pod that has its GPU and is merely pulling a large image has no reason for waiting.
            if state.age >= patience and self._may_use_cpus and (state.phase == "unscheduled" or state.waiting):
                run.stop(self._status)
                cause = state.waiting or "it has no pod"
                run.event(
                    "GpuWaitTimedOut", f"the Job {name} did not start on a GPU within {timeout}: {cause}", warning=True
                )
                self._status.fruitless = None
                if pending and pending.actions:
                    self._start(0, f"in place of {name}", pending, "waited")
                return None
        if run.is_in_the_way(state):
            problem = Problem(reason="WorkerNotRunning", message=f"the Job {name} cannot start: {state.waiting}")
            run.stop(self._status)
            self._status.fruitless = None
            run.record_failure(self._status, problem)
            run.event("JobStopped", f"stopped the Job {name}, which could not start while others were waiting")
            return problem
        run.look_again(min(patience - state.age, PATIENCE_SECONDS) if state.age < patience else PATIENCE_SECONDS)
        if state.age >= patience and state.waiting:
            return Problem(reason="WorkerNotRunning", message=f"the Job {name} cannot start: {state.waiting}")
        return None

    def _measure(self, job: Object, state: JobState) -> None:
        run, result = self._run, state.result
        for action, (size, length) in result.get("moved", {}).items():
            run.measure(metrics.TRANSFERRED, action, amount=size)
            run.measure(metrics.TRANSFER_SECONDS, action, amount=length)
        run.measure(metrics.FAILED_VERIFICATIONS, amount=result.get("damaged", 0))
        run.measure(metrics.CPU_FALLBACKS, "unusable", amount=bool(gpus_of(job)) and result.get("device") == "cpu")
        run.measure(metrics.JOB_FAILURES, self._stage, amount=state.phase == "failed")

    def _finish(self, name: str, state: JobState) -> None:
        run, status = self._run, self._status
        status.job = None
        for line in state.result.get("lines", ()):
            if reason := _EVENT_REASONS.get(line.partition(" ")[0]):
                run.event(reason, line)
        for warning in state.result.get("warnings", ()):
            run.event("WorkerWarning", warning, warning=True)
        if state.problem is None:
            if state.result.get("actions"):
                status.clear_failures()
                status.fruitless = None
            return
        status.failed, status.fruitless = status.fruitless, None
        if state.phase == "disrupted" and run.forgive(status):
            run.event("JobDisrupted", f"the Job {name} will be run again: {state.problem.message}")
        else:
            delay = run.record_failure(status, state.problem)
            run.event(
                "JobFailed", f"the Job {name} failed: {state.problem.message}; next try in {delay} s", warning=True
            )
