"""What every layout must do. A new framework passes this with one entry in `support.saves.FRAMEWORKS`."""

import os
import shutil
import time
from typing import get_args

import pytest

from milepost.inventory.source import SourceScanner
from milepost.layouts import LAYOUTS
from milepost.policy.source import LayoutName, Source
from support.files import snapshot
from support.saves import FRAMEWORKS, TRACKER, write
from support.saving import save, save_into

pytestmark = pytest.mark.slow

CUSTOM = {"layout": "custom", "custom": {"pattern": "modèle [a=1] {step} *", "marker": "state/DONE"}}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


def settings(framework):
    return CUSTOM if framework.layout == "custom" else {}


def test_every_layout_is_tested_and_can_be_named():
    tested = {framework.layout for framework in FRAMEWORKS.values()}
    assert tested == {*LAYOUTS, "custom"} == set(get_args(LayoutName)) - {"auto", "torchtitan"}


def test_a_save_that_is_killed_anywhere_is_never_counted(tmp_path, framework):
    """Before each write, and halfway through it, whatever counts already has all that it will ever have."""
    save_into(tmp_path, framework.save(100))
    spec = {"path": str(tmp_path), "settle": "0s"}
    scanners = [
        SourceScanner(tmp_path, Source.model_validate(spec | layout))
        for layout in (settings(framework), settings(framework) or {"layout": framework.layout})
    ]

    def counted():
        states = [scanner.scan([], [], time.time()) for scanner in scanners]
        assert [(state.error, state.layout) for state in states] == [(None, framework.layout)] * 2
        assert all(state.raws for state in states)
        return {(raw.checkpoint.name, raw.checkpoint.step, raw.tree.size) for state in states for raw in state.raws}

    before, during = counted(), set()
    time.sleep(0.01)
    for path, content in framework.save(200):
        if isinstance(content, bytes):
            for part in (b"", content[: len(content) // 2]) if path != TRACKER else [b""]:  # Digits land at once.
                write(tmp_path, path, part)
                during |= counted()
        write(tmp_path, path, content)
        during |= counted()
    after = counted()
    assert during <= before | after and max(step for _, step, _ in after) == 200


def test_a_frameworks_own_auto_resume_finds_what_milepost_picks(cli, run, framework):
    best = {"last": 1, "best": {"metric": "eval_loss", "mode": "min"}} if framework.has_metrics else {"last": 1}
    keep = None if framework.layout == "composer" else {"last": 1}
    run.policy(keep=keep, source=settings(framework), everything=None, best=best)
    for step in (100, 200):
        save(run, framework.save(step))
        assert run("sync")["warnings"] == [] and framework.resumes_from(run.source) == step
    shutil.rmtree(run.source)
    assert (resumed := run("resume"))["step"] == 200 == framework.resumes_from(run.source)

    # A kill leaves only half of the first file of step 300.
    for path, content in framework.save(300):
        write(run.source, path, content[: len(content) // 2])
        if content:
            break
    assert run("resume")["movedAside"] and framework.resumes_from(run.source) == 200
    before = snapshot(run.source)
    assert run("resume")["name"] == resumed["name"] and snapshot(run.source) == before

    save(run, framework.save(300))
    originals = {path.name: snapshot(path) for path in run.source.iterdir()}
    run.sync()
    assert {(a["step"], a["timeline"]) for a in cli("list", run.root / "everything")} == {(100, 1), (200, 1), (300, 1)}
    assert set(run.steps("best")) == ({200, 300} if framework.has_metrics else {300})  # Step 300 has NaN.
    shutil.rmtree(run.source)
    name = run("resume")["name"]
    assert framework.resumes_from(run.source) == 300 and snapshot(run.source / name) == originals[name]

    assert run("rollback", "--step=100")["warnings"] == [] and framework.resumes_from(run.source) == 100
    assert not [name for name in os.listdir(run.source) if name.startswith(".") or "300" in name]
