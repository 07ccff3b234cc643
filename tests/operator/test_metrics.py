"""The metrics that follow a policy's status."""

from typing import get_args

from prometheus_client import REGISTRY

from milepost.planner.actions import Kind
from milepost_operator import metrics
from milepost_operator.resources.status import PolicyStatus


def test_one_policys_status_cannot_spoil_the_metrics_of_another():
    for name, since in (("forged", "2026-01-01t00:00:00z"), ("sound", "2026-01-01T00:00:00Z")):
        status = PolicyStatus.model_validate({"inventory": {"generation": 1, "notDurableSince": since}})
        metrics.follow("team", name, status)
    series = "milepost_durable_checkpoint_lag_seconds", {"namespace": "team", "policy": "sound"}
    assert REGISTRY.get_sample_value(*series) > 0
    metrics.follow("team", "sound", None)
    assert REGISTRY.get_sample_value(*series) is None


def test_each_kind_of_transfer_is_counted_from_zero_until_its_policy_is_gone():
    def actions():
        samples = [sample for family in metrics.TRANSFERRED.collect() for sample in family.samples]
        return {sample.labels["action"] for sample in samples if sample.labels["policy"] == "counted"}

    metrics.follow("team", "counted", PolicyStatus())
    assert actions() == set(get_args(Kind)) - {"prune", "deleteRaw"}
    metrics.follow("team", "counted", None)
    assert actions() == set()
