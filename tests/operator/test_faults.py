"""What the watcher and the operator make of storage or an API server that fails, and of a forged status."""

from typing import get_args

import pytest
import yaml
from prometheus_client import REGISTRY

from milepost.planner.actions import Kind
from milepost_operator import metrics
from milepost_operator.controllers.disruptions import Signs
from milepost_operator.kube import ApiError, Kube
from milepost_operator.resources.status import PolicyStatus
from milepost_operator.watcher import loop
from support.files import save_weights
from support.policy_server import PolicyServer


def watch(run, monkeypatch, **tiers):
    monkeypatch.setattr(loop, "VOLUMES", run.root)
    for name in ("_TIER_SCAN_SECONDS", "_URGENT_TIER_SCAN_SECONDS"):
        monkeypatch.setattr(loop, name, 0)
    run.policy(**tiers)
    return PolicyServer(yaml.safe_load(run.file.read_text()))


def test_only_a_save_that_the_last_tier_wants_is_behind(run, monkeypatch):
    watched = watch(run, monkeypatch, fast=None, durable={"everySteps": 10})
    run.save(10, 11)
    assert watched.scan().not_durable_since
    run.sync()
    assert run.steps("durable") == [10] and watched.scan().not_durable_since is None


def test_storage_that_cannot_be_read_neither_begins_nor_ends_a_lag(run, monkeypatch):
    watched = watch(run, monkeypatch, fast=None, durable=None)
    run.save(1)
    run.sync()
    watched.scan()
    (run.root / "durable").rename(run.root / "unmounted")
    assert (inventory := watched.scan()).errors and inventory.not_durable_since is None
    run.save(2)
    assert (since := watched.scan().not_durable_since)
    run.source.rename(run.root / "away")
    assert watched.scan().not_durable_since == since
    (run.root / "unmounted").rename(run.root / "durable")
    (run.root / "away").rename(run.source)
    run.sync()
    assert watched.scan().not_durable_since is None


def test_a_missed_save_is_reported_once_the_api_server_is_back(run, monkeypatch):
    watched = watch(run, monkeypatch, fast=None)
    run.save(1, 2)
    watched.scan()
    run.path(1).unlink()
    watched.is_down = True
    with pytest.raises(ApiError):
        watched.scan()
    watched.is_down = False
    assert [watched.scan().missed for _ in range(2)] == [1, 1]


def test_a_sign_of_disruption_outlasts_a_failed_try():
    signs = Signs()
    signs.add("team", "run", "evicted")
    with pytest.raises(ApiError), signs.taken("team", "run"):
        raise ApiError(0, "the API server does not answer")
    with signs.taken("team", "run") as first, signs.taken("team", "run") as second:
        assert (first, second) == (["evicted"], [])


def test_a_name_from_a_status_stays_a_name(monkeypatch):
    monkeypatch.setattr(Kube, "_request", lambda _, method, path, **options: path)
    assert Kube.__new__(Kube).get("Job", "team", "../?watch=true").endswith("/team/jobs/..%2F%3Fwatch%3Dtrue")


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


def test_the_status_names_what_is_left_out_and_a_model_there_means_not_synced(run, monkeypatch):
    watched = watch(run, monkeypatch, fast=None)
    run.save(1)
    (run.source / "step-2.tmp").write_bytes(bytes(10))
    (run.source / "config.json").write_text("{}")
    run.sync()
    inventory = watched.scan()
    assert [(one.path, one.bytes) for one in inventory.left_out] == [("step-2.tmp", 10)]
    assert (inventory.unprotected, inventory.checkpoints, inventory.tiers[0].checkpoints) == (None, 1, 1)
    save_weights(run.source / "another/step-5/model.safetensors")
    assert watched.scan().unprotected.startswith("another (80.1 kB; the checkpoints of another run")
