"""Which directories and settings are recognised, refused or left alone."""

import contextlib
import os
import time
from pathlib import Path

import pytest
import torch

from milepost.inventory.source import SourceScanner
from milepost.planner.inventory import Inventory
from milepost.policy.source import Source
from support import rig, saves
from support.saves import TRACKER, Link, pickled
from support.saving import save

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"layout": "composer", "keep": {"last": 1}}, "spec.source.keep: Composer's own rotation crashes"),
        ({"layout": "accelerate", "claimName": "training", "path": "./"}, "save into a subdirectory"),
        ({"layout": "nemo", "claimName": "training", "path": "."}, "save into a subdirectory"),
        ({"layout": "custom"}, "spec.source.custom: layout: custom and the field custom go together"),
        ({"custom": {"pattern": "a{step}"}}, "go together"),
        (
            {"layout": "custom", "custom": {"pattern": "a-(\\d+)"}},
            "spec.source.custom.pattern: give a name with {step}",
        ),
        ({"layout": "custom", "custom": {"pattern": "a/{step}"}}, "no '/'"),
        ({"layout": "custom", "custom": {"pattern": "{step}", "marker": "../DONE"}}, "spec.source.custom.marker"),
    ],
)
def test_settings_that_cannot_work_are_refused(run, source, message):
    run.policy(source=source, fast=None)
    run.attempt("sync").fails_with(message, code=2)


def test_runs_at_a_volumes_root_have_room_and_each_its_own_layout(run):
    for name, writes in {"a": saves.accelerate(100), "b": saves.nemo(100)}.items():
        save(run, [(f"{name}/{path}", content) for path, content in writes])
    tier = {"claimName": "archives", "path": "fast"}
    run.policy(source={"claimName": "training", "path": ".", "runs": "*"}, fast=tier)
    run("sync", f"--mount=training={run.source}", f"--mount=archives={run.root}")
    assert [run.cli("list", run.root / "fast" / name)[0]["layout"] for name in "ab"] == ["accelerate", "nemo"]


def test_accelerate_at_a_volumes_root_is_refused_before_anything_is_written_there(run, small_disk):
    small_disk("run", "1m")
    save(run, saves.accelerate(100))
    run.policy(fast=None)
    run.attempt("sync").fails_with("(accelerate)", "save into a subdirectory", code=2)
    assert os.listdir(run.source) == ["checkpoint_100"]


@pytest.mark.parametrize("layout", ["auto", "megatron"])
def test_a_second_frameworks_save_is_archived_beside_the_checkpoints_and_never_deleted(cli, run, layout):
    save(run, saves.huggingface(100), saves.megatron(100), saves.megatron(200))
    run.policy(keep={"last": 1}, source={"layout": layout}, fast={"last": 1})
    assert run.sync()["warnings"] == [] and run("resume")["name"] == "iter_0000200"
    assert [(a["name"], a["runFile"]) for a in cli("list", run.root / "fast")] == [
        ("checkpoint-100", True),
        ("iter_0000200", False),
    ]
    assert sorted(os.listdir(run.source)) == ["checkpoint-100", "iter_0000200", TRACKER]


def test_a_custom_pattern_without_a_marker_picks_one_series_of_files(run):
    save(run, [(name, pickled(1)) for name in ("g_7_a.pt", "g_10_b.pt", "g_11_b.pt.tmp", "d_12_a.pt")])
    run.policy(source={"layout": "custom", "custom": {"pattern": "g_{step}_*"}}, fast=None)
    run.sync()
    assert [(a["step"], a["runFile"]) for a in run.cli("list", run.root / "fast")] == [
        (None, True),
        (7, False),
        (10, False),
    ]


CLUTTER = {
    "lost+found/#12": b"",
    ".nfs000000000123abcd00000001": b"open elsewhere",
    "step-900.pt": Link("step-900.pt"),
    "iter_0000900": Link("nowhere"),
    "checkpoint-900": Link("checkpoint-900"),
    "epoch=9-step=900.ckpt": Link("epoch=9-step=900.ckpt"),
    "notes [é] a=b.txt": b"",
    os.fsdecode(b"step-901\xff.pt"): b"",
}


@pytest.mark.parametrize("name", ["trainer", "megatron", "lightning-fsdp", "orbax", "custom"])
def test_clutter_changes_nothing(cli, run, name):
    framework = saves.FRAMEWORKS[name]
    save(run, framework.save(100), framework.save(200), CLUTTER.items())
    inside = run.source / next(iter(framework.save(200)))[0].partition("/")[0]
    for path, content in {"a b/[é]=1": b"", "dangling": Link("/no/such"), "loop": Link("loop")}.items():
        saves.write(inside, path, content)
    (inside / "a b/[é]=1").chmod(0o600)
    (inside / ".nfs000000000123abcd00000002").touch()
    source = {"layout": "custom", "custom": {"pattern": "modèle [a=1] {step} *"}} if name == "custom" else {}
    run.policy(keep={"last": 1}, source=source, fast=None)
    run.sync()
    assert set(run.steps("fast")) == {100, 200} and all(os.path.lexists(run.source / path) for path in CLUTTER)
    restored = run.root / "out" / cli("restore", run.root / "fast", run.root / "out", "--name", inside.name)["name"]
    assert (restored / "a b/[é]=1").stat().st_mode & 0o777 == 0o600 and os.readlink(restored / "loop") == "loop"
    assert not list(restored.glob(".nfs*")) and run("resume")["step"] == 200


@pytest.mark.parametrize("name", ["trainer", "lightning", "megatron"])
def test_files_of_another_user_stop_everything_and_say_whom_to_run_as(run, name):
    rig.require_root()
    save(run, saves.FRAMEWORKS[name].save(100))
    for path in run.source.rglob("*"):
        path.chmod(0o600 if path.is_file() else 0o755)
    scanner = SourceScanner(Path("."), Source.model_validate({"path": "."}))
    with contextlib.chdir(run.source):
        os.seteuid(65534)
        try:
            state = scanner.scan([], [], time.time())
        finally:
            os.seteuid(0)
    [error] = Inventory(state, {}).errors()
    assert "Permission denied; run as the user that owns it" in str(error) and not state.raws


@pytest.mark.parametrize(
    "file", ["random_states_0.pkl", "mp_rank_00_model_states.pt", "_CHECKPOINT_METADATA", ".metadata"]
)
def test_separate_experiments_are_not_steps(run, file):
    run.policy(keep={"last": 1}, fast={"last": 1})
    for number in (1, 2):
        (run.source / f"exp_{number}").mkdir()
        (run.source / f"exp_{number}" / file).write_text("{}")
    assert run("plan")["layout"] is None


@pytest.mark.parametrize("name", ["checkpoints/checkpoint_0/model.pt", "checkpoints/epoch=0-step=100.ckpt"])
def test_plain_saves_with_a_frameworks_names_are_resumed_from(run, name):
    run.policy(source={"path": "run/checkpoints"}, fast=None)
    (run.source / name).parent.mkdir(parents=True)
    torch.save({"weight": torch.ones(9)}, run.source / name)
    assert run("resume")["name"] == Path(name).parts[1]
