import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt

pytestmark = pytest.mark.slow


def state(step):
    return {"weight": torch.randn(50_000, generator=torch.Generator().manual_seed(step))}


def test_a_policy_with_no_source_tiers_and_prunes_what_a_trainer_saves(run, bucket):
    durable = {"s3": {"bucket": bucket}, "keep": {"last": 1, "everySteps": 20}}
    run.policy(spec={"source": None}, fast={"last": 2}, durable=durable)
    run.source.rmdir()
    for step in (10, 20, 30):
        mt.save(state(step), run.root / "fast", f"step-{step}.pt")
    dcp.save(state(50), storage_writer=mt.StorageWriter(run.root / "fast", "step-50"), no_dist=True)
    assert run.sync()["warnings"] == []
    assert run.steps("fast") == [30, 50] and run.cli.names(f"s3://{bucket}") == ["step-20.pt", "step-50"]
    assert sorted(os.listdir(run.root)) == ["fast", "policy.yaml"]
    assert torch.equal(mt.load(f"s3://{bucket}", "step-20.pt")["weight"], state(20)["weight"])
    run.attempt("resume").fails_with("no spec.source", code=2)


def test_a_trainers_saves_and_loads_follow_a_rollback(run):
    run.policy(fast=None)
    for step in (10, 20):
        mt.save(state(step), run.root / "fast", f"step-{step}.pt")
    run("rollback", "--step=10")
    shutil.rmtree(run.source)
    assert mt.latest(run.root / "fast") == "step-10.pt"
    mt.save(state(20), run.root / "fast", "step-20.pt")
    assert mt.latest(run.root / "fast") == "step-20.pt"
    assert [archive["timeline"] for archive in run.cli("list", run.root / "fast")] == [1, 1, 2]
