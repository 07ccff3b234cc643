"""What the plugin makes of Jobs and manifests as people write them. tests/cluster has the plugin at work."""

import click
import pytest

from milepost.errors import Invalid
from milepost_operator.plugin import plugin
from milepost_operator.plugin.initial import policy_for
from milepost_operator.plugin.plan import read_manifest

BUCKET = {"bucket": "checkpoints"}


def job(*command, mount=None, volume=None, **container):
    mounts = [{"name": "data", "mountPath": "/data", **(mount or {})}, {"name": "shm", "mountPath": "/dev/shm"}]
    volumes = [{"name": "data", **(volume or {"persistentVolumeClaim": {"claimName": "training"}})}]
    trainer = {"command": command, "volumeMounts": mounts, **container}
    pod = {"containers": [{"name": "proxy"}, trainer], "volumes": [*volumes, {"name": "shm", "emptyDir": {}}]}
    return {"metadata": {"name": "llama", "namespace": "team"}, "spec": {"template": {"spec": pod}}}


@pytest.mark.parametrize(
    "found",
    [
        job("train.py", "--output_dir", "/data/runs/a"),
        job("train.py", "--load=/data/base", "--resume-from-checkpoint", "/data/old", "--save", "/data/runs/a/"),
        job("train.py", "--output-dir=/data", "--checkpoint.folder=/data/runs/a"),
        job("sh", "-c", 'train.py trainer.default_root_dir="$RUN/a"', env=[{"name": "RUN", "value": "/data/runs"}]),
        job("train.py", env=[{"name": "CHECKPOINT_DIR", "value": "/data/a"}], mount={"subPath": "runs"}),
        job("train.py", "--out", "a", workingDir="/data/runs"),
    ],
)
def test_the_source_is_where_the_trainer_saves(found):
    assert policy_for(found, None, BUCKET)[0]["spec"]["source"] == {"claimName": "training", "path": "runs/a"}


def test_the_rest_follows_the_pod():
    options = {"securityContext": {"runAsUser": 7}, "resources": {"limits": {"nvidia.com/gpu": 8}}}
    policy, notes = policy_for(job("train.py", **options), "/data/run", {})
    assert policy["spec"]["worker"] == {"runAsUser": 7} and policy["spec"]["tiers"][0]["path"] == "run-archives"
    assert "would be lost with it" in str(notes) and "restartPolicy: Never" in str(notes)
    policy, notes = policy_for(job("train.py", volume={"emptyDir": {}}), "/data/run", BUCKET)
    assert policy["spec"]["source"]["podVolume"] == "data" and policy["spec"]["worker"] == {"gpus": 0}
    assert "names no user" in str(notes) and policy["spec"]["tiers"][-1]["undo"] == "24h"


@pytest.mark.parametrize(
    ("found", "path", "phrase"),
    [
        (job("train.py", "--output_dir=/tmp/a"), None, "mounts /data, /dev/shm, but its arguments do not show"),
        (job("train.py", "--output_dir=/data/$UNKNOWN"), None, "give that directory with --path"),
        (job("train.py", mount={"readOnly": True}), "/data/a", "on no volume that it can write"),
        (job("train.py"), "/data", "give a bucket"),
    ],
)
def test_what_cannot_be_told_is_asked_for(found, path, phrase):
    with pytest.raises(Invalid, match=phrase):
        policy_for(found, path, {})


MANIFEST = """\
kind: Secret
defaultMode: 0400
---
apiVersion: milepost.dev/v1alpha1
kind: CheckpointPolicy
metadata: {name: run}
spec:
  source: {claimName: training, path: "0001000"}
  tiers: [{name: fast, claimName: scratch, path: fast, keep: {last: 07, everySteps: 1000}}]
"""


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (" 1000", " 0001000", "p.yaml, line 9: kubectl reads 0001000 as octal, 512; write 1000"),
        ("claimName: scratch, ", "", "p.yaml: spec.tiers.0.: set claimName"),
        ("last", "lats", "p.yaml: spec.tiers.0..keep.lats: unknown field"),
    ],
)
def test_plan_refuses_a_manifest_that_the_cluster_would_read_differently(old, new, phrase):
    assert read_manifest(MANIFEST.encode(), "p.yaml").spec.tiers[0].keep.every_steps == 1000
    with pytest.raises(Invalid, match=phrase):
        read_manifest(MANIFEST.replace(old, new).encode(), "p.yaml")


def test_a_step_with_leading_zeros_is_decimal_in_every_option():
    steps = [option for command in plugin.commands.values() for option in command.params if option.name == "step"]
    assert [option.type_cast_value(click.Context(plugin), "0001000") for option in steps] == [1000] * 4
