"""`spec.onCheckpoint.command`, run by a sync as real processes."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time

import pytest

from milepost.errors import Invalid, Unavailable
from milepost.hooks import command_run, fetching
from milepost.planner.hooks.results import parse_metrics
from support import rig

LAST = {"last": 1}
NOTE = "echo $MILEPOST_CHECKPOINT_STEP >> calls"
# Steps 2 and 4 are the best.
SCORE = 'echo "{\\"wer\\": $((MILEPOST_CHECKPOINT_STEP % 2)).$MILEPOST_CHECKPOINT_STEP}" > $MILEPOST_METRICS_FILE'
BEST = {"best": {"metric": "wer", "mode": "min", "count": 2, "wait": "0s"}}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setattr(command_run, "FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(fetching, "RETRY_SECONDS", 0.05)
    return directory


def hook(script, **fields):
    return {"onCheckpoint": {"command": ["sh", "-c", script], **fields}}


def calls(run):
    return [*map(int, (run.root / "calls").read_text().split())] if (run.root / "calls").exists() else []


def outcomes(result):
    return [(one["name"].partition(".")[0], one["state"], one["attempts"]) for one in result.get("onCheckpoint", ())]


def test_each_checkpoint_is_scored_once_and_the_best_stay(run, scratch):
    same = "cmp $(MILEPOST_CHECKPOINT_PATH) originals/$MILEPOST_CHECKPOINT_NAME"
    run.policy(keep=LAST, spec=hook(f"{same} && {NOTE} && {SCORE}", maxConcurrent=2), near=LAST, far=BEST)
    (run.root / "originals").mkdir()
    for step in range(1, 6):
        os.link(path := run.save(step), run.root / "originals" / path.name)
    [warning] = run.sync()["warnings"]
    assert "kept until onCheckpoint is run" in warning and (run.raw_steps(), calls(run)) == ([5], [])

    result = run("sync", "--wait")
    assert sorted(calls(run)) == [1, 2, 3, 4, 5] and result["warnings"] == []
    assert sorted(one["metrics"]["wer"] for one in result["onCheckpoint"]) == [0.2, 0.4, 1.1, 1.3, 1.5]
    assert (run.steps("near"), run.steps("far")) == ([5], [2, 4, 5])
    assert "onCheckpoint" not in run("sync", "--wait") and len(calls(run)) == 5
    assert [*scratch.glob("*/*")] == [] and [*run.root.glob("*/leases/*")] == []


def test_a_checkpoint_that_no_rule_keeps_is_archived_for_its_turn_whatever_is_scored_after_it(run):
    run.policy(spec=hook(f"{NOTE}; {SCORE}"), far=BEST)
    run.save(2, 3, 4, 5)
    run.sync()
    for step in (3, 4, 5):
        run("annotate", f"--step={step}", "--metric=wer=1")
    run.sync()
    assert run.reasons(2, "far") == ["awaits onCheckpoint"]
    run.path(2).unlink()  # as the trainer's rotation does
    run("sync", "--wait")
    assert calls(run) == [2, 3, 4, 5] and run.steps("far") == [2, 4, 5]


def test_a_value_that_the_hook_will_replace_displaces_no_scored_checkpoint(run):
    run.policy(keep=LAST, spec=hook(SCORE), far={"best": BEST["best"] | {"count": 1}})
    run.save(2)
    run("sync", "--wait")
    run.save(3)
    run.sync()
    run("annotate", "--step=3", "--metric=wer=0")
    run.sync()
    run("sync", "--wait")
    assert run.reasons(2, "far") == ["best wer (0.2)"]


def test_an_outage_uses_up_no_retries_and_a_timeout_ends_a_slow_restore(run, monkeypatch):
    def away_once(*_):
        monkeypatch.setattr(fetching, "find_in_tiers", find)
        raise Unavailable("the tier is away")

    find = fetching.find_in_tiers
    monkeypatch.setattr(fetching, "find_in_tiers", away_once)
    run.policy(spec=hook(NOTE, retries=0), far=None)
    run.save(1)
    assert outcomes(run("sync", "--wait")) == [("step-1", "Succeeded", 1)]
    run.save(2, count=400_000)
    run.sync()
    run.policy(spec=hook(NOTE, timeout="1s"), far={"path": "far", "maxBandwidth": "800kB/s"})
    assert outcomes(run("sync", "--wait")) == [("step-2", "TimedOut", 1)] and calls(run) == [1]


@pytest.mark.slow
def test_the_command_can_get_an_export(run):
    script = "cd $MILEPOST_CHECKPOINT_PATH; head -c 400 model.safetensors > $OLDPWD/header"
    run.policy(spec=hook(script, export={"dtype": "float16", "rename": ["^=renamed."]}), far=None)
    run.save(1)
    assert "onCheckpoint.export.config supplies it" in run.attempt("sync", "--wait").err
    header = (run.root / "header").read_bytes()
    assert b'"renamed.' in header and b'"F16"' in header


def test_a_save_does_not_inherit_the_turn_of_a_pruned_one(run):
    run.policy(keep=LAST, spec=hook(NOTE, everySteps=100), far=LAST)
    for step in (60, 120, 180, 200, 240, 430):
        run.save(step)
        run("sync", "--wait")
        run("sync", "--wait")
    assert calls(run) == [120, 200, 430]


def test_newest_only_skips_what_has_been_overtaken(run):
    run.policy(spec=hook(NOTE, newestOnly=True), far=LAST)
    run.save(1, 2, 3)
    run("sync", "--wait")
    assert (calls(run), run.steps("far")) == ([3], [3])
    for step in (4, 5):
        run.save(step)
        run.sync()
    assert run.steps("far") == [4, 5]  # Another process may have started the hook for step 4.
    run("sync", "--wait")
    assert (calls(run), run.steps("far")) == ([3, 5], [5])


def test_within_leaves_an_old_history_alone(run):
    run.policy(spec=hook(NOTE, within="1h", timeout="10m"), far=LAST)
    os.utime(run.save(1), (time.time() - 7200,) * 2)
    run.save(2, 3)
    run("sync", "--wait")
    assert (calls(run), run.steps("far")) == ([2, 3], [3])


def test_failures_are_retried_and_an_edit_runs_only_those_again(run):
    script = f"{NOTE}; case $MILEPOST_CHECKPOINT_STEP in 1) exit 3;; 2) test $(grep -c 2 calls) = 2;; "
    script += "3) echo loss=1 > $MILEPOST_METRICS_FILE;; esac"
    run.policy(spec=hook(script, retries=1), far=None)
    run.save(1, 2, 3)
    result = run("sync", "--wait")
    assert outcomes(result) == [("step-1", "Failed", 2), ("step-2", "Succeeded", 2), ("step-3", "Failed", 1)]
    assert result["onCheckpoint"][0]["message"] == "the command ended with exit code 3"
    assert "did not succeed for step 3: its metrics file is not JSON" in result["warnings"][0]
    assert outcomes(run("sync", "--wait")) == []
    run.policy(spec=hook("true"), far=None)
    assert outcomes(run("sync", "--wait")) == [("step-1", "Succeeded", 1), ("step-3", "Succeeded", 1)]


def test_a_timeout_ends_the_command_with_its_children_and_releases_the_checkpoint(run):
    script = "test $MILEPOST_CHECKPOINT_STEP = 2 || { sleep 600 & echo $! > child; wait; }"
    run.policy(spec=hook(script, timeout="2s"), far=LAST)
    run.save(1, 2)
    assert outcomes(run("sync", "--wait")) == [("step-1", "TimedOut", 1), ("step-2", "Succeeded", 1)]
    assert run.steps("far") == [2]
    stat = f"/proc/{(run.root / 'child').read_text().strip()}/stat"
    assert not os.path.exists(stat) or ") Z " in open(stat).read()  # noqa: SIM115


def test_a_new_rerun_scores_what_is_left_again_and_loses_none_meanwhile(run):
    spec = hook(f'{NOTE}; echo "{{\\"wer\\": $(cat sign)$MILEPOST_CHECKPOINT_STEP}}" > $MILEPOST_METRICS_FILE')
    (run.root / "sign").touch()
    run.policy(keep=LAST, spec=spec, far=BEST)
    run.save(1, 2, 3, 4)
    run("sync", "--wait")
    (run.root / "sign").write_text("-")
    run.policy(keep=LAST, spec={"onCheckpoint": spec["onCheckpoint"] | {"rerun": "2"}}, far=BEST)
    for _ in range(2):
        run("sync", "--wait")
    assert calls(run) == [1, 2, 3, 4, 1, 2, 4] and run.steps("far") == [2, 4]
    run.policy(keep=LAST, spec=spec, far=BEST)
    assert outcomes(run("sync", "--wait")) == []


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        (["./evalute.py"], "./evalute.py is not found"),
        (["python evaluate.py"], "write each word by itself"),
        (["touch", "${MILEPOST_METRICS_FILE}"], "write $(MILEPOST_METRICS_FILE)"),
        (["sh", "-c", "touch $(MILEPOST_METRIC_FILE)"], "there is no variable MILEPOST_METRIC_FILE"),
    ],
)
def test_a_mistyped_command_costs_no_checkpoint_its_turn(run, command, phrase):
    run.policy(spec={"onCheckpoint": {"command": command}}, far=LAST)
    run.save(1, 2)
    result = run.attempt("sync", "--wait")
    assert result.code == 2 and phrase in result.err and run.steps("far") == [1, 2]


def test_the_cap_holds_for_all_runs_together(run):
    script = "mkdir lock && echo $MILEPOST_RUN >> runs && sleep 0.1 && rmdir lock"
    run.policy(source={"runs": "*"}, spec=hook(script, retries=0), far=LAST)
    for name in "ab":
        (run.source / name).mkdir()
        run.save(1).rename(run.source / name / "step-1.safetensors")
    assert outcomes(run("sync", "--wait")) == [("step-1", "Succeeded", 1)] * 2
    assert (run.root / "runs").read_text().split() == ["a", "b"]


@pytest.mark.slow
def test_a_watch_that_is_stopped_repeats_only_what_it_had_not_finished(run, scratch):
    script = f"{NOTE}; test $MILEPOST_CHECKPOINT_STEP = 1 || test -e go || {{ echo $$ > pid; exec sleep 600; }}"
    run.policy(spec=hook(script), far=LAST)
    run.save(1, 2, 3)
    command = [sys.executable, "-m", "milepost", "sync", "--watch", "--json", "-f", run.file]
    watch = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, stdout=subprocess.PIPE, text=True)
    try:
        pid = rig.wait_for(lambda: (run.root / "pid").exists() and (run.root / "pid").read_text(), "step 2's command")
        assert "another sync on this machine" in run("sync", "--wait")["warnings"][0]
        watch.terminate()
        lines = [*map(json.loads, watch.communicate()[0].splitlines())]
        assert watch.wait() == 0 and not os.path.exists(f"/proc/{int(pid)}")
    finally:
        watch.kill()
    assert [one for line in lines for one in outcomes(line)] == [("step-1", "Succeeded", 1)]
    assert run.steps("far") == [2, 3]
    (run.root / "go").touch()
    run("sync", "--wait")
    assert calls(run) == [1, 2, 2, 3] and run.steps("far") == [3]


@pytest.mark.slow
@pytest.mark.parametrize("trap", ["", pytest.param("trap '' TERM;", marks=pytest.mark.long)])
def test_the_command_does_not_outlive_a_sync_that_is_killed(run, scratch, trap):
    run.policy(spec=hook(f"{trap} sleep 60 & sleep 0.5; echo $! > pid; wait"), far=LAST)
    run.save(1)
    command = [sys.executable, "-m", "milepost", "sync", "--wait", "-f", run.file]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE) as sync:
        try:
            rig.wait_for(lambda: (run.root / "pid").exists(), "the command")
        finally:
            sync.kill()
        sync.communicate(timeout=30)  # The command and its child have this pipe too.


@pytest.mark.parametrize(
    ("text", "metrics"),
    [
        (b" \n", {}),
        (b"{}", {}),
        ('\ufeff{"loss": 1, "ok": true, "model": "a"}'.encode(), {"loss": 1}),
        (b'{"results": {"arc": {"acc,none": 0.5, "all": [1]}}}', {"results.arc.acc,none": 0.5}),
        (b'{"a": NaN, "b": 1e999, "c": %d}' % 10**400, {"a": None, "b": None, "c": None}),
    ],
)
def test_metrics_are_the_numbers_in_a_json_object(text, metrics):
    assert parse_metrics(text) == metrics and all(v is None or math.isfinite(v) for v in metrics.values())


@pytest.mark.parametrize(
    "text", [b"1.25", b"loss: 1", b'{"loss": "1.25"}', b'{"a": 1}\n{"a": 2}', b"[" * 10**5, b"\xff"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(Invalid, match="write one JSON object"):
        parse_metrics(text)
