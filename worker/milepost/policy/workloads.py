"""What Kubernetes shows of the jobs of a policy's runs. The operator passes it on in the policy's status."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from milepost.units import parse_time

EVERY_RUN = ""
"""In place of a run's name: the only run of a policy, or a job whose pods may belong to any."""


class HookJob(BaseModel):
    """One run of spec.onCheckpoint, from its start until the tiers have its outcome."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    id: str
    """The id of its checkpoint."""
    name: str
    """That checkpoint's name."""
    run: str | None = None
    """That checkpoint's run, if the policy has source.runs."""
    job: str | None = None
    """The Job's name."""
    revision: str
    """Identifies the edit of spec.onCheckpoint that it was started with."""
    state: Literal["Running", "Succeeded", "Failed", "TimedOut"] = "Running"
    """How it has ended, if it has."""
    attempts: int = 1
    """How often it has been tried."""
    message: str | None = None
    """Why it is not running yet, or has failed."""
    metrics: dict[str, float] = {}
    """What it wrote to its metrics file."""
    non_finite_metrics: list[str] = []
    """The names of the metrics there that were NaN or infinite."""

    def with_metrics(self, metrics: Mapping[str, float | None]) -> "HookJob":
        finite = {name: value for name, value in metrics.items() if value is not None}
        return self.model_copy(update={"metrics": finite, "non_finite_metrics": sorted(metrics.keys() - finite)})

    def describe(self) -> str:
        """One line about a run that has ended."""
        scores = [*(f"{k}={v:g}" for k, v in self.metrics.items()), *(f"{k}=nan" for k in self.non_finite_metrics)]
        detail = self.message or ", ".join(scores[:8] + ["..."] * (len(scores) > 8)) or "it wrote no metrics"
        how = {"Succeeded": "succeeded", "TimedOut": "timed out"}.get(self.state, "failed")
        return f"onCheckpoint {how} for {self.name}{f' after {self.attempts} attempts' * (self.attempts > 1)}: {detail}"


class Workload(NamedTuple):
    """The state of one run's job. Without Kubernetes, nothing is known of it."""

    is_unfinished: bool = False
    """Whether a job of the run is running, or waits to."""
    completed_at: float | None = None
    hook_jobs: tuple[HookJob, ...] = ()


def workload_of(status: Mapping[str, Any] | None, run: str | None) -> Workload:
    """Reads `status.workloads` and `hookJobs`. If malformed, the run counts as unfinished, so nothing is deleted."""
    try:
        found = (status or {}).get("workloads") or {}
        completed_at = found.get("completed", {}).get(run or EVERY_RUN)
        is_unfinished = not {run, EVERY_RUN}.isdisjoint(found.get("unfinished", ()))
        jobs = (HookJob.model_validate(job) for job in (status or {}).get("hookJobs") or () if job.get("run") == run)
        return Workload(is_unfinished, parse_time(completed_at) if completed_at else None, tuple(jobs))
    except (AttributeError, TypeError, ValueError):
        return Workload(is_unfinished=True)
