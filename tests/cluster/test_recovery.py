"""Restarts in place, rollbacks, a new cluster, and volumes that only one node can have."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import rig
from support.cluster import TRAINER_UID, Team, condition, inside, labelled_pod, save
from support.files import snapshot
from support.policies import policy_document

pytestmark = pytest.mark.cluster
SOURCE, WORKER = {"claimName": "training", "settle": "0s"}, {"gpus": 0}
POLICY = "checkpointpolicy/run"


def owned(directory):
    directory.mkdir()
    os.chown(directory, TRAINER_UID, TRAINER_UID)
    return directory


def run_to_its_end(team, name):
    """A labelled pod that says what it finds."""
    team.apply(labelled_pod(name, "sh", "-c", "echo /checkpoints/*", restartPolicy="Never"))

    def phase():
        return team.get(f"pod/{name}")["status"]["phase"]

    rig.wait_for(lambda: phase() in ("Succeeded", "Failed"), "the pod to end")
    return team.kubectl("logs", name).stdout.replace("/checkpoints/", "").split() if phase() == "Succeeded" else None


def test_exec_is_injected_into_an_image_with_neither_python_nor_a_c_library(team):
    volume = team.claim("training")
    original = snapshot(save(volume, 1, count=6_000_000))  # enough for several lanes
    team.secret()
    team.policy(source=SOURCE, tiers=[{"name": "durable", "s3": team.bucket()}], worker=WORKER)
    team.wait_for_places({1: "source,durable"})
    script = """
        echo "$$$$ $MILEPOST_RESUME_PATH ${OPENBLAS_NUM_THREADS:-unset}" >> /checkpoints/.starts
        if [ ! -e /checkpoints/.crashed ]; then
            touch /checkpoints/.crashed /checkpoints/step-2.safetensors; rm $MILEPOST_RESUME_PATH; exit 7
        fi
        trap 'echo TERM >> /checkpoints/.starts; exit 0' TERM
        echo /checkpoints/* >> /checkpoints/.starts
        while sleep 0.2; do :; done
    """
    options = {"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 30}
    team.apply(labelled_pod("trainer", "sh", "-c", script, annotations={"milepost.dev/exec": "true"}, **options))
    starts = volume / ".starts"
    rig.wait_for(lambda: starts.exists() and len(starts.read_text().splitlines()) == 3, "a restart in place")
    [state] = team.get("pod/trainer")["status"]["containerStatuses"]
    assert state["lastState"]["terminated"]["exitCode"] == 7
    assert snapshot(volume / "step-1.safetensors") == original
    rig.wait_for(lambda: len(team.status()["recoveries"]) == 2, "both starts to show")
    again = team.status()["recoveries"][1]
    assert (again["tier"], again["movedAside"]) == ("durable", ["step-2.safetensors"])
    team.kubectl("delete", "pod/trainer")
    start = "1 /checkpoints/step-1.safetensors unset"
    assert starts.read_text().splitlines() == [start, start, "/checkpoints/step-1.safetensors", "TERM"]


def test_a_typo_in_the_path_shows_and_a_rollback_in_the_policy_is_carried_out_once(team):
    volume, _ = team.claim("training"), team.claim("scratch")
    spec = {"source": SOURCE, "tiers": [{"name": "fast", "claimName": "scratch", "path": "fast"}], "worker": WORKER}
    team.policy(**spec | {"source": SOURCE | {"path": ".typo"}})
    assert run_to_its_end(team, "misled")
    for step in (1, 2, 3):
        save(volume, step)
    reason = team.wait_until_not_protected()
    assert "misled has saved nothing to .typo" in reason and "saved to the volume's root" in reason
    team.policy(**spec)
    team.wait_for_places(dict.fromkeys((1, 2, 3), "source,fast"))
    team.policy(**spec, restore={"rollback": {"id": "spike-1", "step": 1}})
    rig.wait_for(lambda: "when the job next starts" in condition(team.get(POLICY))["message"], "the rollback to show")
    assert run_to_its_end(team, "first") == ["step-1.safetensors"]
    assert "the rollback spike-1" in team.event("RolledBack")

    save(volume, 2, count=10_000)
    assert run_to_its_end(team, "second") == ["step-1.safetensors", "step-2.safetensors"]

    def history():
        return {(c["spec"]["timeline"], c["spec"]["step"]): c["status"]["abandoned"] for c in team.get("checkpoints")}

    rig.wait_for(lambda: history() == {(1, 1): False, (1, 2): True, (1, 3): True, (2, 2): False}, "the timelines")
    assert team.status()["inventory"]["latest"]["step"] == 2


def test_a_new_cluster_with_only_the_bucket_lists_everything_and_resumes(team):
    """A namespace of another name stands for the new cluster, so the store must be adopted as well."""
    old = Team(f"{team.name}-old")
    volume, _ = old.claim("training"), old.claim("scratch")
    originals = [snapshot(save(volume, step)) for step in (1, 2)]
    tiers = [{"name": "fast", "claimName": "scratch", "path": "fast"}, {"name": "durable", "s3": old.bucket()}]
    spec = {"source": SOURCE, "tiers": tiers, "worker": WORKER}
    old.secret()
    old.policy(**spec)
    old.wait_for_places({1: "source,fast,durable", 2: "source,fast,durable"})
    old.kubectl("delete", POLICY)

    volume, scratch = team.claim("training"), team.claim("scratch")
    team.secret()
    team.policy(**spec, restore={"required": True}, suspend=True)
    team.wait_for_failure(POLICY, "hand it over with `milepost adopt`")
    inside(sys.executable, "-m", "milepost", "adopt", f"s3://{old.name}/run")
    rig.wait_for(lambda: team.places() == {1: "durable", 2: "durable"}, "the checkpoints to be listed")

    assert run_to_its_end(team, "cautious") is None
    [failure] = rig.wait_for(lambda: team.events("ResumeFailed"), "the event")
    assert "tier fast" in failure and "UseAvailable" in failure
    team.policy(**spec, restore={"required": True, "onUnreachableTier": "UseAvailable"}, suspend=True)
    assert run_to_its_end(team, "trainer") == ["step-2.safetensors"]
    assert snapshot(volume / "step-2.safetensors") == originals[1]
    assert (volume / "step-2.safetensors").stat().st_uid == TRAINER_UID and os.listdir(scratch) == []

    tiers[0]["name"] = "near"
    team.policy(**spec, prune=False)
    team.wait_for_places({1: "near,durable", 2: "source,near,durable"})


def test_all_of_a_run_comes_back_and_a_model_that_is_left_out_shows(team):
    volume = team.claim("training")
    rollout = owned(volume / "rollout")
    for step in (1, 2):
        save(volume, step)
        (rollout / f"dataloader_{step}.json").write_text("{}")
    save(owned(volume / "final"), 3).rename(volume / "final/model.safetensors")
    (volume / "config.json").write_text("{}")
    names = ["config.json", "final/model.safetensors", "rollout/dataloader_2.json", "step-2.safetensors"]
    originals = [(volume / name).read_bytes() for name in names]
    save(owned(owned(volume / "another") / "step-5"), 5).rename(volume / "another/step-5/model.safetensors")
    team.secret()
    spec = {"tiers": [{"name": "durable", "s3": team.bucket(), "keep": {"last": 1}}], "worker": WORKER}
    team.policy(source=SOURCE, **spec)
    assert "another (80.1 kB; the checkpoints of another run" in team.wait_until_not_protected()
    assert [one["path"] for one in team.status()["inventory"]["leftOut"]] == ["another"]
    team.policy(source=SOURCE | {"ignore": ["another"]}, **spec)
    team.wait(POLICY, "Synced")

    team.kubectl("delete", "persistentvolumeclaim/training", "--timeout=90s")  # Milepost's pods must let go of it.
    shutil.rmtree(volume)
    team.claim("training")
    assert run_to_its_end(team, "trainer") == ["config.json", "final", "rollout", "step-2.safetensors"]
    assert [(volume / name).read_bytes() for name in names] == originals


def test_access_modes_that_cannot_work_are_refused(team):
    team.claim("training")
    for mode in ("ReadWriteOncePod", "ReadOnlyMany", "ReadWriteOnce"):
        team.claim(mode.lower(), mode=mode)
        team.policy(source=SOURCE, tiers=[{"name": "fast", "claimName": mode.lower(), "path": "fast"}])
        reason = f"spec.tiers[0].claimName: the claim {mode.lower()} is {mode}, "
        assert team.wait_for_failure(POLICY, reason)["reason"] == "Invalid"
        assert reason in team.apply(labelled_pod("trainer", "true"), check=False).stderr
    assert team.get("deployments,jobs,pods") == []


def test_a_read_write_once_claim_with_no_volume_yet_is_left_for_the_trainer(team):
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "zonal",
        "resources": {"requests": {"storage": "1Gi"}},
    }
    team.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "training"}, "spec": claim})
    team.policy(source=SOURCE | {"path": "run"}, tiers=[{"name": "fast", "claimName": "training", "path": "fast"}])
    team.wait(POLICY)
    assert condition(team.get(POLICY))["reason"] == "WaitingForTrainer" and team.get("deployments,jobs") == []
    team.apply(labelled_pod("first", "true"), labelled_pod("second", "true"))
    [warning] = rig.wait_for(lambda: team.events("PodWarning"), "the event")
    assert "restarts in place" in warning


def test_one_watcher_looks_after_forty_runs_of_which_one_is_broken(team):
    volume, target = team.claim("training"), team.claim("target")
    for number in range(40):
        save(owned(volume / f"ft-{number}"), 1, count=1000)
    os.chown(volume / "ft-0/step-1.safetensors", 0, 0)  # Its mode is 0600, so the workers cannot read it.
    team.secret()
    team.policy(source=SOURCE | {"runs": "ft-*"}, tiers=[{"name": "durable", "s3": team.bucket()}], worker=WORKER)

    def stored():
        return {(c["spec"]["run"], c["spec"]["step"]) for c in team.get("checkpoints") if c["status"]["copies"]}

    rig.wait_for(lambda: len(stored()) == 39, "the runs to be archived", 240)
    team.wait_for_failure(POLICY, "run ft-0: ")
    original = snapshot(save(volume / "ft-7", 2))
    rig.wait_for(lambda: ("ft-7", 2) in stored(), "a new save to be archived")
    assert len(team.get("deployments")) == 1

    assert (
        "name one with the annotation milepost.dev/run" in team.apply(labelled_pod("pod", "true"), check=False).stderr
    )
    shutil.rmtree(volume / "ft-7")
    team.apply(labelled_pod("pod", "true", annotations={"milepost.dev/run": "ft-7"}, restartPolicy="Never"))
    team.apply(labelled_pod("misled", "true", annotations={"milepost.dev/run": "ft-4O"}, restartPolicy="Never"))
    team.restore("weights", run="ft-3", tensors=["weig*"], target={"claimName": "target"})
    [event] = rig.wait_for(lambda: team.events("Recovered"), "the event")
    assert event.startswith("run ft-7: training resumes from step-2")
    assert snapshot(volume / "ft-7/step-2.safetensors") == original
    team.wait("checkpointrestore/weights")
    assert load_file(target / team.get("checkpointrestore/weights")["status"]["path"])["weight"].shape == (1000,)

    shutil.rmtree(volume / "ft-0")
    rig.wait_for(lambda: "no archive yet: ft-4O" in condition(team.get(POLICY), "Synced")["message"], "the empty run")
    save(owned(volume / "ft-40"), 1, count=1000)
    reason = team.wait_until_not_protected()
    assert "run ft-4O: misled has saved nothing to ft-4O" in reason and "saved to ft-40" in reason


@pytest.mark.long
def test_a_compact_checkpoint_is_made_shown_restored_and_rolled_back_to(team):
    volume, scratch = team.claim("training"), team.claim("scratch")
    tier = {"name": "fast", "claimName": "scratch", "path": "fast", "keep": {"last": 1}, "keepCompact": {"last": 2}}
    spec = {"source": SOURCE | {"keep": {"last": 1}}, "worker": WORKER}
    unkept = {field: value for field, value in tier.items() if field != "keep"}
    for bad, why in ((unkept, "keepCompact does nothing"), (tier | {"compact": {"momentBits": 23}}, "rounds nothing")):
        document = json.dumps(policy_document(spec | {"tiers": [bad]}))
        assert why in team.kubectl("apply", "-f", "-", input=document, check=False).stderr
    team.policy(**spec, tiers=[tier | {"compact": {"momentBits": 3}}])
    for step in (1, 2):
        tensors = dict.fromkeys(("model.w", "exp_avg.w"), np.full(20_000, step + 0.01, np.float32))
        save_file(tensors, volume / f"step-{step}.safetensors")
        (volume / f"step-{step}.safetensors").chmod(0o644)
        team.wait_for_places({1: "source,fast"} if step == 1 else {1: "fast", 2: "source,fast"})
    team.event("Compacted", "compact step-1.safetensors by rounding its optimizer state, for fast")
    rig.wait_for(lambda: [c["spec"]["exact"] for c in team.get("checkpoints")] == [False, True], "the whole one to go")
    assert "step-1.safetensors (compact, not exact)" in team.plugin("status", "run").stdout

    team.restore("back", checkpoint={"step": 1}, target={"claimName": "scratch", "path": "back"})
    team.wait("checkpointrestore/back")
    status = team.get("checkpointrestore/back")["status"]
    assert (status["resumable"], status["exact"], status["checkpoint"]["exact"]) == (True, False, False)
    restored = load_file(scratch / "back/step-1.safetensors")
    assert (restored["model.w"][0], restored["exp_avg.w"][0]) == (np.float32(1.01), 1)

    assert "step 1 is compact, not exact" in team.plugin("rollback", "run", "--step=1").stdout
    rig.wait_for(lambda: "is compact, not exact" in condition(team.get(POLICY))["message"], "the rollback to show")
    assert run_to_its_end(team, "first") == ["step-1.safetensors"]
    team.event("ResumeWarning", "step-1.safetensors is compact, not exact")
    assert team.status()["recoveries"][-1]["checkpoint"]["exact"] is False
