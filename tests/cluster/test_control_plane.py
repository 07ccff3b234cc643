"""The operator, the watcher and the API server are killed, and the chart is upgraded, while checkpoints keep coming.

A run draws two of the four. MILEPOST_LONG=1 does each five times.
"""

import itertools
import json
import os
import random
import sys
import time

import pytest

from support import lifetime
from support.cluster import INSTALL, inside, operator_down, save
from support.files import snapshot

pytestmark = pytest.mark.cluster
IS_LONG = bool(os.environ.get("MILEPOST_LONG"))


@pytest.mark.alone
def test_nothing_is_lost_repeated_or_left_stuck(team, cli, tmp_path):
    def kill(namespace, component):
        pods = f"--selector=app.kubernetes.io/component={component}"
        inside("kubectl", "delete", "pods", f"-n{namespace}", pods, "--grace-period=0", "--force")

    def versions():
        return {o["metadata"]["uid"]: o["metadata"]["resourceVersion"] for o in team.get("milepost,jobs,deployments")}

    volume, scratch, steps = team.claim("training"), team.claim("scratch"), itertools.count(1)
    team.secret()
    tiers = [{"name": "fast", "claimName": "scratch", "path": "fast", "keep": {"last": 2}}]
    tiers.append({"name": "durable", "s3": team.bucket()})
    team.policy(source={"claimName": "training", "settle": "0s", "keep": {"last": 1}}, tiers=tiers, worker={"gpus": 0})
    team.wait("checkpointpolicy/run")
    disturbances = [
        lambda: kill("milepost-system", "operator"),
        lambda: kill(team.name, "watcher"),
        lambda: lifetime.script("api-server.sh"),
        lambda: inside("helm", *INSTALL, f"--set=worker.resources.limits.memory={5000 + step}Mi"),
    ] * (5 if IS_LONG else 1)
    random.shuffle(disturbances)
    for disturb in disturbances if IS_LONG else disturbances[:2]:
        original = snapshot(last := save(volume, step := next(steps)))
        time.sleep(random.uniform(0, 8))  # from before the watcher has seen it until its Job has ended
        disturb()
    expected = dict.fromkeys(range(1, step + 1), "durable") | {step - 1: "fast,durable", step: "source,fast,durable"}
    team.wait_for_places(expected)

    stored = json.loads(inside(sys.executable, "-m", "milepost", "list", f"s3://{team.name}/run", "--json").stdout)
    assert [(found["step"], found["verified"], found["timeline"]) for found in stored] == [
        (n, True, 1) for n in expected
    ]
    cli("restore", scratch / "fast", tmp_path)
    assert snapshot(tmp_path / last.name) == original
    started = [worker["started"] for worker in team.status()["workers"].values()]
    assert max(started) <= 3 * step and not team.events("JobFailed")

    # Idle, nothing is written and no Job is started, even by an operator that has just come up.
    before = versions()
    with operator_down():
        pass
    time.sleep(5)
    assert versions() == before
