"""What is pruned or deleted in a tier with `undo` can be brought back for that long."""

import os
import shutil
import time
from contextlib import suppress

import pytest

from milepost.cli.options import open_catalog
from milepost.errors import MilepostError, NotFound
from milepost.repository import deletion
from milepost.repository.undo import deleted_in
from support.files import snapshot
from support.policies import place_of
from support.runs import Writer, contents, lose_volume, pt

LAST = {"last": 1}


def age(store, hours):
    for path in store.rglob("*"):
        os.utime(path, (time.time() - 3600 * hours,) * 2)


def deleted(run, store):
    return [archive["step"] for archive in run.cli("list", store, "--deleted")]


def prune_two(run, place):
    run.policy(LAST, far=place | {"undo": "24h"})
    original = snapshot(run.save(1))
    run.save(2, 3)
    run.sync()
    run.policy(LAST, far=place | {"keep": LAST, "undo": "24h"})
    run.sync()
    return original


@pytest.fixture
def far(run):
    prune_two(run, {"path": "far"})
    return run.root / "far"


def test_a_pruned_checkpoint_comes_back_pinned(run, store):
    original = prune_two(run, place_of(str(store)))
    assert deleted(run, store) == [1, 2] and "no rule keeps it" in run.cli("list", store, "--deleted")[0]["reason"]
    run.cli.attempt("restore", store, run.root / "out", "--step=1").fails_with("of step 1")
    assert [(one["step"], one["pinned"]) for one in run("undelete", "--step=1")] == [(1, True)]
    run.sync()
    assert deleted(run, store) == [2] and [a["verified"] for a in run.cli("list", store)] == [True, True]
    assert snapshot(run.root / "out" / run.cli("restore", store, run.root / "out", "--step=1")["name"]) == original


def test_everything_comes_back_for_corrected_rules(run, far):
    run.policy(LAST, far={"path": "far", "keep": {"last": 2}, "undo": "24h"})
    run.cli("undelete", far, "--all", "--no-pin")
    assert run.steps("far") == [1, 2, 3]
    run.sync()
    assert run.steps("far") == [2, 3] and deleted(run, far) == [1]


def test_the_data_outlasts_garbage_and_goes_when_the_time_is_over(run, far):
    run.cli("undelete", far, "--step=2")
    age(far, 23)
    run.sync()
    assert deleted(run, far) == [1] and len(os.listdir(far / "data")) == 3
    age(far, 25)
    assert "the time to undo its deletion is over" in run.sync()["deletions"][0]
    assert len(os.listdir(far / "data")) == 2 and not list(far.glob("deleted/*"))
    assert all(result["ok"] for result in run.cli("verify", far))
    run.cli.attempt("undelete", far, "--step=1").fails_with("has nothing to bring back")


def test_a_worker_whose_clock_is_ahead_frees_nothing_early(run, far, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2 * 86400)
    run.sync()
    assert deleted(run, far) == [1, 2]


def test_a_deletion_by_hand_can_be_undone_unless_it_is_a_purge(run, far):
    run.cli("delete", far, "--step=3")
    run.cli("delete", far, "--step=1", "--purge")
    assert deleted(run, far) == [2, 3] and len(os.listdir(far / "data")) == 2
    lose_volume(run)
    run.attempt("resume").fails_with("`milepost undelete` brings back")
    run.cli("undelete", far, "--step=3", "--no-pin")
    assert run("resume")["step"] == 3
    run.cli("delete", far, "--step=3", "--purge")
    assert deleted(run, far) == [2]


def test_an_undo_that_meets_a_purge_leaves_no_archive_without_data(run, far, monkeypatch):
    catalog = open_catalog(str(far))
    one, two = (found.manifest for found in deleted_in(catalog.store))
    assert deletion.purge(catalog, one)
    with pytest.raises(NotFound, match="just run out"):
        deletion.undelete(catalog, one, None)
    create = catalog.store.create
    monkeypatch.setattr(catalog.store, "create", lambda *call: deletion.purge(catalog, two) or create(*call))
    deletion.undelete(catalog, two, None)
    assert [result["ok"] for result in run.cli("verify", far)] == [True, True]


def test_a_checkpoint_whose_data_is_gone_is_not_brought_back(run, far):
    shutil.rmtree(far / "data" / run.cli("list", far, "--deleted")[0]["id"])
    run.cli.attempt("undelete", far, "--all").fails_with("some of its data is missing")
    assert run.steps("far") == [2, 3]


def test_the_shared_files_of_a_save_come_back_with_it(run):
    write, saves = Writer(run), {}
    run.policy(LAST, far={"path": "far", "keep": LAST, "undo": "1h"})
    for step in (1, 2, 3, 4):
        saves[step] = write({f"step-{step}.pt": pt(step), "recipe_state.pt": pt(-step, optimizer=True)})
        run.sync()
    assert [one["name"] for one in run("undelete", "--step=2")] == ["step-2.pt", "recipe_state.pt"]
    run.sync()
    run("rollback", "--step=2")
    assert contents(run.source) == saves[2]


@pytest.mark.parametrize("arguments", [[], ["--all", "--step=1"]])
def test_it_must_be_said_what_to_bring_back(run, arguments):
    run.cli.attempt("undelete", run.root / "far", *arguments).fails_with("say what to bring back", code=2)


def unmounted_until(store, monkeypatch, operation, count):
    """The store's volume is away from its next deletion on, and back for the `count`th `operation` after that."""
    delete, real, away, calls = store.delete, getattr(store, operation), store.root.with_name("away"), []

    def delete_while_away(keys):
        monkeypatch.setattr(store, "delete", delete)
        store.root.rename(away)
        delete(keys)

    def maybe_back(*arguments):
        if away.exists():
            calls.append(arguments)
            if len(calls) == count:
                away.rename(store.root)
        return real(*arguments)

    monkeypatch.setattr(store, "delete", delete_while_away)
    monkeypatch.setattr(store, operation, maybe_back)
    return lambda: away.exists() and away.rename(store.root)


@pytest.mark.parametrize("count", range(1, 6))
@pytest.mark.parametrize("verb", ["delete", "purge"])
def test_an_archive_keeps_its_data_if_its_volume_is_away_for_a_moment(run, far, monkeypatch, verb, count):
    catalog = open_catalog(str(far))
    manifest = deleted_in(catalog.store)[0].manifest
    deletion.undelete(catalog, manifest, None)
    mount_again = unmounted_until(catalog.store, monkeypatch, "list", count)
    with suppress(MilepostError):
        if verb == "purge":
            deletion.purge(catalog, manifest)
        else:
            deletion.delete(catalog, manifest.checkpoint.id, manifest)
    mount_again()
    assert [result["ok"] for result in run.cli("verify", far)] == [True, True]
