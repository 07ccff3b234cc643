"""helm install, kubectl apply, and a real Trainer's checkpoints are compressed, tiered, pruned and restored."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import rig
from support.cluster import TRAINER_UID, argo_cd_health, condition, inside
from support.files import snapshot

pytestmark = pytest.mark.cluster


def train_as_the_trainers_user(directory, home, steps, stop_at):
    # It may read anything, so that it can run a Python that is installed under root's home.
    user = [f"--reuid={TRAINER_UID}", f"--regid={TRAINER_UID}", "--clear-groups"]
    rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    script = [
        sys.executable,
        rig.REPOSITORY / "tests/support/train_with_trainer.py",
        directory,
        str(steps),
        str(stop_at),
    ]
    environment = os.environ | {"HOME": str(home), "USER": "trainer", "TORCHINDUCTOR_CACHE_DIR": str(home / ".torch")}
    subprocess.run(["setpriv", *user, *rights, *script], check=True, env=environment)


@pytest.mark.counts_gpus
def test_trainer_checkpoints_are_tiered_pruned_and_restored(team, cli, tmp_path):
    from support.train_with_trainer import same_weights, train

    training, scratch, recovery = (team.claim(name) for name in ("training", "scratch", "recovery"))
    run = training / "runs/llama"
    team.secret()
    source = {"claimName": "training", "path": "runs/llama", "settle": "2s"}
    fast = {"name": "fast", "claimName": "scratch", "path": "milepost/llama"}
    durable = {"name": "durable", "s3": team.bucket(), "keep": {"last": 1, "everySteps": 10}}
    worker = {"gpuWaitTimeout": "2s"}

    team.policy(source=source, tiers=[fast, durable], worker=worker)
    team.wait("checkpointpolicy/run")
    assert team.get("jobs") == [] and "does not exist" in team.event("NeedsAttention")

    train_as_the_trainers_user(run, training, steps=40, stop_at=25)
    original, older = snapshot(run / "checkpoint-20"), snapshot(run / "checkpoint-15")
    everywhere, near = "source,fast,durable", "source,fast"
    team.wait_for_places({5: near, 10: everywhere, 15: near, 20: everywhere, 25: everywhere})
    team.event("GpuWaitTimedOut", "Insufficient nvidia.com/gpu")
    team.event("Archived", "archive checkpoint-25 to fast")

    durable |= {"keepWeights": {"everySteps": 15}}
    team.policy(source=source | {"keep": {"last": 1}}, tiers=[fast | {"keep": {"last": 2}}, durable], worker=worker)
    team.wait_for_places({10: "durable", 15: "durable", 20: "fast,durable", 25: everywhere})
    assert os.listdir(run) == ["checkpoint-25"]
    assert cli.names(scratch / "milepost/llama") == ["checkpoint-20", "checkpoint-25"]
    in_bucket = json.loads(inside(sys.executable, "-m", "milepost", "list", f"s3://{team.name}/run", "--json").stdout)
    assert [(archive["step"], archive["verified"]) for archive in in_bucket] == [(n, True) for n in (10, 15, 20, 25)]
    assert all(archive["storedBytes"] < 0.87 * archive["originalBytes"] for archive in in_bucket)
    team.event("Pruned", "prune checkpoint-10 from fast: no rule keeps it here; it is verified in durable")
    team.event("Stripped", "strip checkpoint-15 of its optimizer state, for durable")
    assert [c["spec"]["step"] for c in team.get("checkpoints") if not c["spec"]["resumable"]] == [15]
    header, row = (line.split() for line in team.kubectl("get", "checkpointpolicies").stdout.splitlines())
    assert dict(zip(header[:5], row, strict=False)) == {
        "NAME": "run",
        "READY": "True",
        "SYNCED": "True",
        "LATEST": "25",
        "CHECKPOINTS": "4",
    }

    assert argo_cd_health(team.get("checkpointpolicy/run")) == "Healthy"

    shutil.rmtree(run)
    team.restore("back", checkpoint={"step": 20}, tier="durable", target={"claimName": "recovery", "path": "llama"})
    team.restore("weights", checkpoint={"step": 15}, target={"claimName": "scratch", "path": "weights"})
    team.wait("checkpointrestore/weights")
    assert team.get("checkpointrestore/weights")["status"]["resumable"] is False
    del older["optimizer.pt"]
    assert snapshot(scratch / "weights/checkpoint-15") == older
    team.wait("checkpointrestore/back")
    status = team.get("checkpointrestore/back")["status"]
    assert (status["checkpoint"]["name"], status["tier"], status["path"]) == (
        "checkpoint-20",
        "durable",
        "llama/checkpoint-20",
    )
    assert snapshot(recovery / "llama/checkpoint-20") == original
    assert os.listdir(recovery) == ["llama"] and os.listdir(recovery / "llama") == ["checkpoint-20"]
    assert [c["type"] for c in status["conditions"]] == ["Ready"]
    assert argo_cd_health(team.get("checkpointrestore/back")) == "Healthy"

    started_from, resumed = train(recovery / "llama", steps=40, resume=True)
    assert started_from == 20
    assert same_weights(resumed, train(tmp_path / "uninterrupted", steps=40)[1])

    # Storage is the truth: the objects go with their policy, and come back with it.
    team.kubectl("delete", "checkpointpolicy/run")
    rig.wait_for(lambda: not team.get("checkpoints,deployments"), "the policy's objects to go")
    team.policy(source=source, tiers=[fast | {"keep": {"last": 2}}, durable])
    assert condition(team.get("checkpointpolicy/run")).get("status") != "True"
    assert team.wait_for_failure("checkpointpolicy/run", "runs/llama does not exist")["reason"] == "NotFound"
    assert argo_cd_health(team.get("checkpointpolicy/run")) == "Progressing"
    assert team.places() == {10: "durable", 15: "durable", 20: "fast,durable", 25: "fast,durable"}
