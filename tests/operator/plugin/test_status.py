"""When `kubectl milepost status` must not call a run safe."""

import json
import time

import pytest
import yaml
from click.testing import CliRunner

from milepost_operator import lease
from milepost_operator.plugin import plugin
from milepost_operator.plugin.kubectl import Kubectl
from support.rig import REPOSITORY

PENDING = {"actions": 1, "digest": "", "afterJobs": 0}


TIER = {"name": "durable", "checkpoints": 1, "originalBytes": 10, "storedBytes": 8}


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({}, None),
        ({"inventory": {"pending": {"flush": PENDING}}}, None),  # One is planned whenever the last tier skips a save.
        ({"inventory": {"pending": {"compress": PENDING}}}, "work is pending"),
        ({"inventory": {"unprotected": "a model is not archived"}}, "a model is not archived"),
        ({"inventory": {"tiers": [TIER]}}, "no checkpoint that training can resume from"),
        ({"inventory": {"tiers": [TIER | {"latest": {"id": "a", "name": "a"}, "damagedCheckpoints": 1}]}}, "damaged"),
        ({"generation": 2, "spec": {"unknownField": 1}}, "has not seen this version"),
        ({"generation": 2}, "has not seen this version"),
        ({"silence": 180}, "it was last seen 3m"),
        ({"holder": ""}, "the operator is not running"),
        ({"options": ["--run=typo"]}, "the run typo has no archive"),
    ],
)
def test_status_check_fails_unless_the_run_is_safe(monkeypatch, change, phrase):
    policy = yaml.safe_load((REPOSITORY / "tests/surface/cluster.yaml").read_text())["checkpointpolicies"]
    policy["status"]["conditions"].append(policy["status"]["conditions"][0] | {"type": "Synced"})
    policy["status"]["inventory"] |= change.get("inventory", {})
    policy["spec"] |= change.get("spec", {})
    policy["metadata"]["generation"] = change.get("generation", 1)
    held = lease.lease_for("team", {}, change.get("holder", "operator"), time.time() - change.get("silence", 0))
    monkeypatch.setattr(Kubectl, "get", lambda _, kind, name: held if name == lease.NAME else policy)
    monkeypatch.setattr(Kubectl, "items", lambda *_: [])
    arguments = ["status", "run", "-ojson", *change.get("options", ())]
    result = CliRunner().invoke(plugin, [*arguments, "--check"])
    assert (result.exit_code, json.loads(result.stdout)["safe"]) == ((1, False) if phrase else (0, True))
    assert (phrase or "") in result.stderr and CliRunner().invoke(plugin, arguments).exit_code == 0
