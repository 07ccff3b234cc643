"""`spec.onCheckpoint` runs its author's Jobs, and `restore.from` starts a labelled pod from another policy."""

import json
import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from support import rig
from support.cluster import RESTRICTED, TRAINER_UID, condition, labelled_pod, operator_down, save
from support.policies import policy_document
from support.training import PYTHON

pytestmark = pytest.mark.cluster
SOURCE, WORKER = {"claimName": "training", "settle": "0s"}, {"gpus": 0}
NOTE = "echo $MILEPOST_CHECKPOINT_STEP >> /notes/calls"
SCORE = 'echo "{\\"wer\\": $MILEPOST_CHECKPOINT_STEP}" > $MILEPOST_METRICS_FILE'
BEST = {"best": {"metric": "wer", "mode": "min", "wait": "0s"}}


def template(script, image="localhost/busybox:dev", **pod):
    """Its user is not the workers'. It has the claim `notes` at /notes."""
    container = {"name": "score", "image": image, "command": ["sh", "-ec", script]}
    container |= {"securityContext": RESTRICTED | {"runAsUser": 1234}}
    container |= {"volumeMounts": [{"name": "notes", "mountPath": "/notes"}]}
    volumes = [{"name": "notes", "persistentVolumeClaim": {"claimName": "notes"}}]
    spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1, **pod}
    return {"spec": {"template": {"spec": spec}}}


def notes_of(team):
    (notes := team.claim("notes")).chmod(0o777)
    (notes / "calls").touch()
    (notes / "calls").chmod(0o666)
    return notes


def calls(notes):
    return [*map(int, (notes / "calls").read_text().split())]


def hooks_of(team):
    return {c["spec"]["step"]: c["status"].get("onCheckpoint", {}) for c in team.get("checkpoints")}


def wait_for_states(team, expected, seconds=180):
    def states():
        return {step: hook.get("state") for step, hook in hooks_of(team).items()}

    rig.wait_for(lambda: states() == expected, f"the hooks to be {expected}", seconds)


def wait_for_warning(team, phrase):
    rig.wait_for(lambda: phrase in condition(team.get("checkpointpolicy/run")).get("message", ""), phrase, 120)


def test_a_checkpoint_is_kept_for_its_job_whose_score_feeds_keep_best(team):
    volume, notes = team.claim("training"), notes_of(team)
    for step in (1, 2):
        save(volume, step).chmod(0o600)
    team.secret()
    script = f'cat "$MILEPOST_CHECKPOINT_PATH" > /notes/copy; test ! -e /secrets; {NOTE}; {SCORE}'
    hook = {"jobTemplate": template(f"until test -e /notes/go; do sleep 0.2; done; {script}")}
    tier = {"name": "far", "s3": team.bucket(), "keep": {"last": 1}}
    team.policy(source=SOURCE, tiers=[tier], worker=WORKER, onCheckpoint=hook)
    wait_for_states(team, {1: "Running", 2: "Waiting"})
    assert team.places() == {1: "source,far", 2: "source,far"}
    (notes / "go").touch()
    wait_for_states(team, {1: "Succeeded", 2: "Succeeded"})
    team.wait_for_places({1: "source", 2: "source,far"})
    assert calls(notes) == [1, 2] and (notes / "copy").read_bytes() == (volume / "step-2.safetensors").read_bytes()
    rig.wait_for(lambda: not team.status()["hookJobs"], "both outcomes to be recorded")
    assert [c["spec"]["metrics"] for c in team.get("checkpoints")] == [{"wer": 1}, {"wer": 2}]
    team.event("HookSucceeded", "onCheckpoint succeeded for step-1.safetensors: wer=1")


@pytest.mark.long
@pytest.mark.alone
def test_no_job_runs_twice_across_restarts_of_the_operator_and_a_new_policy(team):
    volume, notes, _ = team.claim("training"), notes_of(team), team.claim("scratch")
    for step in (1, 2, 3):
        save(volume, step)
    hook = {"jobTemplate": template(f"{NOTE}; until test -e /notes/go; do sleep 0.2; done; {SCORE}")}
    tier = {"name": "far", "claimName": "scratch", "path": "far", "keep": BEST | {"last": 1}}
    spec = {"source": SOURCE | {"keep": {"last": 1}}, "tiers": [tier], "worker": WORKER}
    team.policy(**spec, onCheckpoint=hook | {"maxConcurrent": 2})
    wait_for_states(team, {1: "Running", 2: "Running", 3: "Waiting"})
    with operator_down():
        (notes / "go").touch()
        team.kubectl("wait", "--for=condition=Complete", "jobs", "-lapp.kubernetes.io/component=hook", "--timeout=90s")
    team.wait_for_places({1: "far", 3: "source,far"})
    rig.wait_for(lambda: calls(notes)[2:] and not team.status()["hookJobs"], "every outcome to be recorded")

    team.kubectl("delete", "checkpointpolicy/run")
    rig.wait_for(lambda: not team.get("checkpoints,jobs,deployments"), "the policy's objects to go")
    team.policy(**spec, onCheckpoint={"jobTemplate": template(NOTE)})
    save(volume, 4)
    wait_for_states(team, {1: "Succeeded", 4: "Succeeded"})
    assert sorted(calls(notes)) == [1, 2, 3, 4]


@pytest.mark.long
def test_retries_a_timeout_an_eviction_and_bad_metrics(team):
    volume, notes, _ = team.claim("training"), notes_of(team), team.claim("scratch")
    cases = {
        1: "echo no such data set; exit 3",
        2: "test $(grep -c 2 /notes/calls) = 2",
        3: "sleep 600",
        4: "seq 2000 | sed 's/.*/\"m&\": 1,/; 1s/^/{/' > $MILEPOST_METRICS_FILE",
        5: "test $(grep -c 5 /notes/calls) -gt 1 || sleep 600; test $(grep -c 5 /notes/calls) = 3",
    }
    for step in cases:
        save(volume, step)
    script = f"{NOTE}; case $MILEPOST_CHECKPOINT_STEP in {' '.join(f'{k}) {v};;' for k, v in cases.items())} esac"
    hook = {"jobTemplate": template(script), "retries": 1, "timeout": "150s", "maxConcurrent": 5}
    spec = {"source": SOURCE, "tiers": [{"name": "far", "claimName": "scratch", "path": "far"}], "worker": WORKER}
    team.policy(**spec, onCheckpoint=hook)
    rig.wait_for(lambda: 5 in calls(notes) and hooks_of(team).get(5, {}).get("job"), "step 5's Job", 180)
    team.evict(team.get("pods", f"--selector=batch.kubernetes.io/job-name={hooks_of(team)[5]['job']}")[0])
    wait_for_states(team, {1: "Failed", 2: "Succeeded", 3: "TimedOut", 4: "Failed", 5: "Succeeded"}, 240)
    hooks = hooks_of(team)
    assert [hooks[step]["attempts"] for step in cases] == [2, 2, 1, 1, 2]
    assert hooks[1]["message"] == "the container score ended with exit code 3: no such data set"
    assert "more than the 4,096 bytes" in hooks[4]["message"] and "within 150 s" in hooks[3]["message"]

    rig.wait_for(lambda: not team.status()["hookJobs"], "every outcome to be recorded")
    before = len(calls(notes))
    team.policy(**spec, onCheckpoint=hook | {"jobTemplate": template(NOTE)})
    wait_for_states(team, dict.fromkeys(cases, "Succeeded"))
    assert sorted(calls(notes)[before:]) == [1, 3, 4]
    rig.wait_for(lambda: len(team.get("jobs", "--selector=app.kubernetes.io/component=hook")) == 5, "old Jobs to go")


@pytest.mark.long
def test_a_template_that_cannot_run_is_named_and_costs_no_checkpoint_its_turn(team):
    volume, notes, _ = team.claim("training"), notes_of(team), team.claim("scratch")
    for step in (1, 2, 3):
        save(volume, step)
    tier = {"name": "far", "claimName": "scratch", "path": "far", "keep": {"last": 1}}

    def apply(job_template, check=True, **fields):
        hook = ({"jobTemplate": job_template} if job_template else {}) | fields
        return team.apply(
            policy_document({"source": SOURCE, "tiers": [tier], "worker": WORKER, "onCheckpoint": hook}), check=check
        )

    assert "a cluster runs jobTemplate" in apply(None, check=False, command=["true"]).stderr
    for job_template, phrase in (
        ({"spec": {"containers": []}}, "is not the spec of a Job"),
        (template(NOTE, nodeSelektor={}), 'unknown field "spec.template.spec.nodeSelektor"'),
        (template(NOTE, hostPID=True), "violates PodSecurity"),
        (template(NOTE, image="localhost/typo:dev"), "the container score waits"),
    ):
        if "typo" in str(job_template):
            job_template["spec"]["template"]["spec"]["containers"][0]["imagePullPolicy"] = "Never"
        apply(job_template)
        wait_for_warning(team, phrase)
        assert {*team.places().values()} == {"source,far"}
    apply(template(NOTE), newestOnly=True)
    wait_for_states(team, {1: "Skipped", 2: "Skipped", 3: "Succeeded"})
    team.wait_for_places({1: "source", 2: "source", 3: "source,far"})
    assert calls(notes) == [3]


@pytest.mark.long
def test_an_author_needs_the_right_to_jobs_also_with_a_class_and_to_the_parents_secret(team):
    def grant(name, group, resources, verbs):
        rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
        binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": [{"kind": "User", "name": "author"}]}
        rules = [{"apiGroups": [group], "resources": resources, "verbs": verbs}]
        team.apply(rbac | {"kind": "Role", "rules": rules}, rbac | {"kind": "RoleBinding", **binding})

    def comes_to(spec, phrase):
        def answer():
            text = json.dumps(policy_document({"source": SOURCE, **spec}))
            result = team.kubectl("create", "--as=author", "--dry-run=server", "-f-", input=text, check=False)
            return result.stdout + result.stderr

        rig.wait_for(lambda: phrase in answer(), f"the answer {phrase!r}")

    own, hook = {"tiers": [{"name": "far", "s3": {"bucket": "b"}}]}, {"onCheckpoint": {"jobTemplate": template(NOTE)}}
    fork = {"restore": {"from": {"s3": {"bucket": "other", "secretName": "theirs"}}}}
    grant("milepost", "milepost.dev", ["*"], ["*"])
    comes_to({"className": "standard"} | hook, "must be allowed to create pods")
    grant("pods", "", ["pods"], ["create", "list"])
    comes_to(own, "created")
    for spec in (own, {"className": "standard"}):
        comes_to(spec | hook, "must be allowed to create Jobs")
        comes_to(spec | fork, "must be allowed to read the Secret theirs")
    grant("jobs", "batch", ["jobs"], ["create"])
    grant("secret", "", ["secrets"], ["get"])
    comes_to(own | hook | fork, "created")
    comes_to(own | {"restore": {"from": {"policyName": "a", "s3": {"bucket": "b"}}}}, "exactly one of policyName")
    comes_to(own | {"restore": {"from": {"path": "a"}}}, "set claimName")


@pytest.mark.long
def test_a_labelled_pod_starts_from_another_policys_checkpoint(team):
    volume, base, _ = team.claim("training"), team.claim("base"), team.claim("scratch")
    team.secret()
    for step in (1, 2):
        save(base, step)
    near = {"name": "near", "claimName": "scratch", "path": "base", "keep": {"last": 1}}
    spec = {"source": SOURCE | {"claimName": "base"}, "tiers": [near, {"name": "far", "s3": team.bucket()}]}
    team.apply(policy_document(spec | {"worker": WORKER}, "base"))
    team.claim("own")
    tiers, restore = [{"name": "own", "claimName": "own", "path": "run"}], {"from": {"policyName": "base", "step": 1}}
    team.policy(source=SOURCE | {"path": "run"}, tiers=tiers, worker=WORKER, restore=restore)
    rig.wait_for(lambda: team.places() == {1: "source,far", 2: "source,near,far"}, "the parent's archives", 180)

    def start(name):
        pod = labelled_pod(name, "ls", "/checkpoints/run", restartPolicy="Never")
        team.apply(pod)
        team.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}", "--timeout=120s")
        assert team.kubectl("logs", name).stdout.split() == ["step-1.safetensors"]
        return {v.get("persistentVolumeClaim", {}).get("claimName") for v in team.get(f"pod/{name}")["spec"]["volumes"]}

    assert "scratch" in start("first")
    assert (volume / "run/step-1.safetensors").read_bytes() == (base / "step-1.safetensors").read_bytes()
    team.event("Forked", f"training starts from step-1.safetensors of {team.name}/base")
    team.kubectl("delete", "checkpointpolicy/base")
    team.wait_for_places({1: "source,own"})
    [checkpoint] = team.get("checkpoints")
    assert checkpoint["spec"]["parent"] == team.status()["recoveries"][0]["parent"]
    assert checkpoint["spec"]["parent"]["store"] == f"s3://{team.name}/run"
    assert "scratch" not in start("second")


@pytest.mark.long
def test_a_finished_sweep_with_a_class_and_a_read_write_once_volume_sleeps_only_once_it_is_scored(team):
    volume, notes = team.claim("training", mode="ReadWriteOnce"), notes_of(team)
    for run, step in (("a", 1), ("b", 2)):
        (volume / "runs" / run).mkdir(parents=True)
        save(volume / "runs" / run, step)
    for directory in (volume / "runs", *volume.glob("runs/*")):
        os.chown(directory, TRAINER_UID, TRAINER_UID)
    tiers = [{"name": "near", "claimName": "training", "path": "archives"}]
    standard = policy_document({"tiers": tiers, "worker": WORKER}, team.name) | {"kind": "CheckpointClass"}
    team.apply(standard)
    script = f"until test -e /notes/go; do sleep 0.2; done; echo $MILEPOST_RUN >> /notes/calls; {SCORE}"
    source, hook = SOURCE | {"path": "runs", "runs": "*"}, {"jobTemplate": template(script)}
    team.policy(className=team.name, source=source, onCheckpoint=hook)
    wait_for_states(team, {1: "Running", 2: "Waiting"})
    team.plugin("finish", "--all")
    rig.wait_for(lambda: "endedAt" in team.status()["inventory"], "the runs to have ended")
    assert "nextLookAt" not in team.status()["inventory"]
    (notes / "go").touch()
    rig.wait_for(lambda: condition(team.get("checkpointpolicy/run"))["reason"] == "Finished", "it to sleep", 180)
    assert (notes / "calls").read_text().split() == ["a", "b"]
    assert {c["spec"]["run"]: c["spec"]["metrics"] for c in team.get("checkpoints")} == {
        "a": {"wer": 1},
        "b": {"wer": 2},
    }
    team.kubectl("delete", f"checkpointclass/{team.name}")


def with_torch(pod, *arguments):
    """Runs the pod's Python from this machine's, since no image here has torch."""
    [container] = pod["containers"]
    variables = {"PYTHONPATH": "/packages", "LD_LIBRARY_PATH": "/python/lib", "HF_HUB_OFFLINE": "1"}
    container |= {"image": "localhost/python-base:dev", "command": [PYTHON, *arguments], "resources": {}}
    container["env"] = [*container.get("env", ()), *({"name": k, "value": v} for k, v in variables.items())]
    for claim in ("packages", "python"):
        pod["volumes"].append({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
        container["volumeMounts"].append({"name": claim, "mountPath": f"/{claim}", "readOnly": True})


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_example_scores_each_checkpoint_of_a_trainer_job_and_the_best_three_stay(team):
    volume, data = team.claim("training"), team.claim("data")
    team.claim("packages", Path(sysconfig.get_path("purelib")), mode="ReadOnlyMany")
    team.claim("python", Path(sys.base_prefix), mode="ReadOnlyMany")
    team.secret()
    policy, script = yaml.safe_load_all((rig.REPOSITORY / "examples/kubernetes-evaluation.yaml").read_text())
    policy["metadata"]["name"], policy["spec"]["tiers"][0]["s3"] = "run", team.bucket()
    evaluator = policy["spec"]["onCheckpoint"]["jobTemplate"]["spec"]["template"]["spec"]
    with_torch(evaluator, *evaluator["containers"][0]["command"][1:])
    team.apply(script, policy)

    (data / "train.py").write_bytes((rig.REPOSITORY / "tests/support/train_and_get_worse.py").read_bytes())
    pod = labelled_pod("", restartPolicy="Never")
    [trainer] = pod["spec"]["containers"]
    pod["spec"]["volumes"].append({"name": "texts", "persistentVolumeClaim": {"claimName": "data"}})
    trainer["volumeMounts"].append({"name": "texts", "mountPath": "/data"})
    trainer["env"] = [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "trainer"}]
    with_torch(pod["spec"], "/data/train.py", "/checkpoints/runs/fine-tune", "/data")
    job = {"backoffLimit": 0, "template": {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}}
    team.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": job})
    team.kubectl("wait", "--for=condition=Complete", "job/train", "--timeout=280s")

    truth = {int(step): value for step, value in json.loads((data / "truth.json").read_text()).items()}
    best = sorted(truth, key=truth.get)[:3]
    assert len(truth) == 8 and 80 not in best
    rig.wait_for(lambda: len(team.events("HookSucceeded") + team.events("HookFailed")) >= 8, "eight scores", 600)
    team.wait_for_places(dict.fromkeys(best, "durable") | {80: "source,durable"})
    scores = [re.search(r"checkpoint-(\d+): perplexity=(\S+)", line).groups() for line in team.events("HookSucceeded")]
    print(f"{truth=}\n{scores=}\n{best=}")
    assert {int(step): float(value) for step, value in scores} == pytest.approx(truth, rel=1e-4)
    assert len(team.events("HookStarted")) == 8 and os.listdir(volume / "runs/fine-tune") == ["checkpoint-80"]
    assert {hook["state"] for hook in hooks_of(team).values()} == {"Succeeded"}
    assert condition(team.get("checkpointpolicy/run"))["reason"] in ("Watching", "Finished")


@pytest.mark.long
def test_a_job_of_several_pods_and_containers_gets_an_export_with_a_config_map_and_can_be_rerun(team):
    volume, notes, _ = team.claim("training"), notes_of(team), team.claim("scratch")
    save(volume, 1)
    team.apply(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "base"},
            "data": {"config.json": '{"model_type": "mine"}'},
        }
    )
    shard = 'echo "{\\"shard$JOB_COMPLETION_INDEX\\": $(cat /notes/score)}" > $MILEPOST_METRICS_FILE'
    job = template(f"test -f $MILEPOST_CHECKPOINT_PATH/config.json; {NOTE}; {shard}")
    pod = job["spec"]["template"]["spec"]
    [first] = pod["containers"]
    second = first | {"name": "second", "command": ["cp", "/notes/other", "$MILEPOST_METRICS_FILE"]}
    pod["containers"] = [
        first | {"volumeMounts": [*first["volumeMounts"], {"name": "base", "mountPath": "/base"}]},
        second,
    ]
    pod["initContainers"] = [first | {"name": "server", "command": ["sleep", "600"], "restartPolicy": "Always"}]
    pod["volumes"].append({"name": "base", "configMap": {"name": "base"}})
    job["spec"] |= {"completions": 2, "parallelism": 2, "completionMode": "Indexed"}
    spec = {"source": SOURCE, "tiers": [{"name": "far", "claimName": "scratch", "path": "far"}], "worker": WORKER}
    hook = {"jobTemplate": job, "export": {"config": "/base"}, "retries": 0}
    team.policy(**spec, onCheckpoint=hook)
    wait_for_warning(team, "write $(MILEPOST_METRICS_FILE)")

    second["command"] = ["sh", "-c", "cat /notes/other > $(MILEPOST_METRICS_FILE)"]
    (notes / "other").write_text('{"other": 7}')
    for score, fields in ((1, {}), (2, {"rerun": "new questions"})):
        (notes / "score").write_text(str(score))
        team.policy(**spec, onCheckpoint=hook | fields)
        expected = [{"shard0": score, "shard1": score, "other": 7}]
        rig.wait_for(lambda: [c["spec"].get("metrics") for c in team.get("checkpoints")] == expected, "scores", 150)  # noqa: B023
    wait_for_states(team, {1: "Succeeded"})
    assert calls(notes) == [1] * 4


@pytest.mark.long
def test_a_labelled_pod_starts_from_a_bucket_whose_policy_is_gone_and_its_hook_scores_that(team):
    volume, base, _, _ = team.claim("training"), team.claim("base"), team.claim("own"), notes_of(team)
    team.secret()
    save(base, 1)
    spec = {"source": SOURCE | {"claimName": "base"}, "tiers": [{"name": "far", "s3": (bucket := team.bucket())}]}
    team.apply(policy_document(spec | {"worker": WORKER}, "base"))
    rig.wait_for(lambda: team.places() == {1: "source,far"}, "the parent's archive", 180)
    team.kubectl("delete", "checkpointpolicy/base")
    rig.wait_for(lambda: not team.get("checkpoints"), "the parent's objects to go")
    spec = {"source": SOURCE | {"path": "run"}, "tiers": [{"name": "own", "claimName": "own", "path": "run"}]}
    spec |= {"restore": {"from": {"s3": bucket}}, "onCheckpoint": {"jobTemplate": template(SCORE)}}
    team.policy(**spec, worker=WORKER)
    team.apply(labelled_pod("first", "ls", "/checkpoints/run", restartPolicy="Never"))
    team.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/first", "--timeout=120s")
    assert (volume / "run/step-1.safetensors").read_bytes() == (base / "step-1.safetensors").read_bytes()
    wait_for_states(team, {1: "Succeeded"})
