"""No path or link leaves its root, and names stay data."""

import json
import os
import shutil

import pytest

from support import forged, saves
from support.files import save_weights, snapshot
from support.forged import ROOT, directory, file, link
from support.saves import TRACKER, Link
from support.saving import save, save_into

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b2J\r\nerror: \u202e"
NOT_UTF8 = os.fsdecode(b"\xff\xfe")
# For each mode, the options of the one or more restore commands that it takes.
RESTORE_MODES = {
    "whole": [[]],
    "include": [["--include=*"]],
    "shares": [[f"--share={n}/2", "--crew=a"] for n in range(2)],
}


@pytest.fixture
def outside(tmp_path):
    """A directory that no test may change."""
    (path := tmp_path / "outside").mkdir()
    (path / "secret").write_text("200")
    before = snapshot(path)
    yield path
    assert snapshot(path) == before


def is_inert(text):
    return text.replace("\n", "").isprintable() and "\nerror: \u202e" not in text


@pytest.mark.parametrize("mode", RESTORE_MODES)
@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        (lambda _: [ROOT, file("../../../outside/secret")], "leaves the checkpoint"),
        (lambda _: [ROOT, directory("a"), file("a/../../../../outside/secret")], "leaves the checkpoint"),
        (lambda to: [ROOT, file(f"{to}/secret")], "leaves the checkpoint"),
        (lambda _: [ROOT, file("a\0b")], "can name no file"),
        (lambda to: [ROOT, link("a", to), file("a/secret")], "is not in a directory"),
        (lambda to: [ROOT, link("a", to), link("a/new", "b")], "is not in a directory"),
        (lambda to: [ROOT, link("a", to), directory("a"), file("a/secret")], "disagree"),
        (lambda to: [ROOT, link("a", to / "secret"), file("a")], "disagree"),
        (lambda to: [ROOT, link("é", to), directory("\udcc3\udca9"), file("\udcc3\udca9/secret")], "the same bytes"),
        (lambda to: [link("", to), file("secret")], "has no root"),
    ],
)
def test_an_index_cannot_write_outside_the_target(cli, tmp_path, outside, entries, reason, mode):
    store = forged.forge(tmp_path / "store", entries(outside))
    for options in RESTORE_MODES[mode]:
        cli.attempt("restore", store, tmp_path / "out", *options).fails_with(reason)
    assert not (tmp_path / "out/step-1").exists()


@pytest.mark.parametrize("name", ["..", "../outside/new", "/outside", "", "a\0", "\ud800"], ids=ascii)
@pytest.mark.parametrize("field", ["name", "best", "alsoBest", "pointers"])
def test_a_manifest_names_only_entries_of_one_directory(cli, tmp_path, outside, field, name):
    value = {"alsoBest": [name], "pointers": {name: "name"}}.get(field, name)
    store = forged.forge(tmp_path / "store", [ROOT], **{field: value})
    cli.attempt("restore", store, tmp_path / "out").fails_with("is not valid", field)


def test_a_manifest_names_no_object_outside_its_own_data(cli, tmp_path):
    manifest = forged.manifest_of(index := forged.index_of(forged.contents([ROOT])[0]))
    manifest["parts"][0]["key"] = f"../{forged.ID}/{forged.PART}"
    store = forged.write_store(tmp_path / "store", index, manifest=manifest)
    cli.attempt("restore", store, tmp_path / "out").fails_with("is not valid: parts.0.key")


@pytest.mark.parametrize("mode", RESTORE_MODES)
def test_links_come_back_as_links_and_are_never_followed(cli, tmp_path, outside, mode):
    root = save_weights(tmp_path / "step-1/model.safetensors", 10).parent
    for name, to in {
        "directory": outside,
        "file": outside / "secret",
        "new": outside / "new",
        "zero": "/dev/zero",
    }.items():
        (root / name).symlink_to(to)
    assert cli("archive", root, tmp_path / "store")["originalBytes"] == (root / "model.safetensors").stat().st_size
    for options in RESTORE_MODES[mode]:
        cli("restore", tmp_path / "store", tmp_path / "out", *options)
    assert snapshot(tmp_path / "out/step-1") == snapshot(root)


@pytest.mark.parametrize(
    "plant",
    [
        lambda staged, to: staged.symlink_to(to),
        lambda staged, to: (staged.mkdir(), (staged / "a").symlink_to(to)),
        lambda staged, to: ((staged / "a").mkdir(parents=True), (staged / "a/secret").symlink_to(to / "secret")),
        lambda staged, to: ((staged / "a").mkdir(parents=True), (staged / "a/secret").hardlink_to(to / "secret")),
        lambda staged, to: (staged.parent.rmdir(), staged.parent.symlink_to(to)),
    ],
    ids=["root", "directory", "file", "hard link", "staging"],
)
def test_a_link_in_what_an_earlier_restore_staged_is_not_written_through(cli, tmp_path, outside, plant):
    store = forged.forge(tmp_path / "store", [ROOT, directory("a"), file("a/secret", 4)], {"a/secret": b"mine"})
    (staging := tmp_path / ".out.milepost/staging").mkdir(parents=True)
    plant(staging / forged.ID, outside)
    cli.attempt("restore", store, tmp_path / "out").fails_with("is a link")


def test_an_archive_with_the_name_of_the_workspace_cannot_redirect_the_next_restore(cli, tmp_path, outside):
    first = forged.forge(tmp_path / "first", [ROOT, link("staging", outside)], name=".milepost")
    cli.attempt("restore", first, tmp_path / "out")
    cli.attempt("restore", forged.forge(tmp_path / "second", [ROOT]), tmp_path / "out").fails_with("is a link")


def test_pruning_removes_a_link_and_not_its_target(run, outside):
    run.policy(keep={"last": 1}, fast={"last": 1})
    save(run, saves.huggingface(100), [("checkpoint-100/data", Link(outside))], saves.huggingface(200))
    (run.source / "checkpoint-50").symlink_to(outside)
    run.sync()
    assert sorted(os.listdir(run.source)) == ["checkpoint-200", "checkpoint-50"]


def test_a_tracker_that_is_a_link_out_of_the_source_is_neither_read_nor_written(run, outside):
    run.policy(fast=None)
    save(run, saves.megatron(100))
    run.sync()
    save(run, saves.megatron(200), [(TRACKER, Link(outside / "secret"))])
    run.sync()
    assert run.steps("fast") == [100]
    run("resume")
    assert not (run.source / TRACKER).is_symlink() and (run.source / TRACKER).read_text() == "100"


@pytest.mark.parametrize("pointer", [b"../outside", Link("../outside"), Link("../outside/global_step100")])
def test_resume_points_a_pointer_out_of_the_source_back_at_the_checkpoint(run, outside, pointer):
    run.policy(fast=None)
    save(run, saves.deepspeed(100))
    run.sync()
    save(run, [("latest", pointer)])
    run("resume")
    assert not (run.source / "latest").is_symlink() and (run.source / "latest").read_text() == "global_step100"


def test_a_tracker_that_is_a_pipe_hangs_nothing(run):
    run.policy(fast=None)
    save(run, saves.megatron(100), [(TRACKER, None)])
    os.mkfifo(run.source / TRACKER)
    assert "has not reached it" in run("plan")["waiting"][0]["reason"]


def test_a_manifest_cannot_have_another_file_of_the_run_replaced(run):
    run.policy(fast=None)
    run.save(1)
    run.sync()
    [manifest] = (run.root / "fast/manifests").iterdir()
    fields = json.loads(manifest.read_bytes().partition(b"\n")[0])
    fields["checkpoint"]["pointers"] = {"train.sh": "name", "latest": "name"}
    manifest.write_bytes(forged.seal(fields))
    (run.source / "train.sh").write_text("mine")
    run("resume")
    assert [(run.source / name).read_text() for name in ("train.sh", "latest")] == ["mine", "step-1.safetensors"]


def test_a_state_behind_a_link_does_not_make_a_directory_a_checkpoint_of_lightnings(cli, tmp_path):
    save_into(tmp_path, [("elsewhere/common.pt", saves.pickled(100, **saves.lightning_state(100, "last.ckpt")))])
    save_into(tmp_path, [("last.ckpt/weights", Link("../elsewhere"))])
    assert cli("archive", tmp_path / "last.ckpt", tmp_path / "store")["step"] is None


def test_metadata_that_names_a_shard_outside_is_a_flaw_and_is_not_followed(cli, tmp_path):
    [(_, shard), (_, metadata)] = saves.shards("", 100)
    save_into(
        tmp_path, [("step-1/.metadata", metadata.replace(b"__0_0.distcp", b"../00.distcp")), ("00.distcp", shard)]
    )
    assert (
        "../00.distcp, which is missing" in cli.attempt("archive", tmp_path / "step-1", tmp_path / "s", "--force").err
    )
    cli.attempt("restore", tmp_path / "s", tmp_path / "out", "--tensors", "*").fails_with("cannot be found")


def test_nothing_in_a_store_drives_the_terminal(cli, tmp_path):
    entries, extents = [ROOT, file(ESCAPES, 4)], {ESCAPES: [[0, 4, ESCAPES, ESCAPES, [1]]]}
    facts = {"name": ESCAPES, "layout": ESCAPES, "flaw": ESCAPES, "metrics": {ESCAPES: 1}}
    store = forged.forge(tmp_path / "store", entries, {ESCAPES: b"four"}, extents, **facts)
    for command, *arguments in (
        ["list"],
        ["list", "--json"],
        ["verify"],
        ["restore", tmp_path / "a", "--step", 1],
        ["restore", tmp_path / "b", "--step", 1, "--include", "other"],
        ["restore", tmp_path / "c", "--step", 1, "--tensors", "*"],
        ["pin", "--step", 1],
        ["unpin", "--step", 1],
        ["delete", "--step", 1],
    ):
        result = cli.attempt(command, store, *arguments)
        assert is_inert(result.out + result.err) and "title" in result.out + result.err, result
    assert (tmp_path / "a" / ESCAPES / ESCAPES).read_bytes() == b"four"


@pytest.mark.parametrize("odd", [ESCAPES, NOT_UTF8], ids=["escapes", "not UTF-8"])
def test_a_run_with_odd_names_everywhere_comes_back_exactly(run, odd, monkeypatch):
    monkeypatch.setenv("MILEPOST_RESULT_FILE", str(run.root / "result"))
    run.policy(fast=None)
    state = saves.as_json(global_step=100, best_model_checkpoint=odd, log_history=[{"step": 100, odd: 1.0}])
    extra = {f"{odd}/{odd}.safetensors": saves.tensors(1), "link": Link(odd), "trainer_state.json": state}
    save(run, saves.huggingface(100), [(f"checkpoint-100/{path}", content) for path, content in extra.items()])
    save(run, saves.huggingface(200), [(f"checkpoint-200/{odd}.pt", b"PK")])
    pointer = "latest-" + odd.replace("\n", "")
    save(run, [(pointer, b"checkpoint-100"), (f"{odd}-5.pt", saves.pickled(5))])
    before = snapshot(run.source / "checkpoint-100")
    results = [run.attempt("plan"), run.attempt("sync"), run.attempt("plan", "--json")]
    shutil.rmtree(run.source / "checkpoint-100")
    (run.source / pointer).unlink()
    results += [run.attempt("resume"), run.cli.attempt("list", run.root / "fast")]
    results.append(run.cli.attempt("report", "-f", run.file, "-o", run.root / "report.html"))
    assert all(result.code == 0 and is_inert(result.out + result.err) for result in results), results
    assert snapshot(run.source / "checkpoint-100") == before and json.loads((run.root / "result").read_bytes())
    assert (run.source / pointer).read_text() == "checkpoint-100"


@pytest.mark.parametrize("odd", [ESCAPES, NOT_UTF8], ids=["escapes", "not UTF-8"])
def test_a_broken_file_with_an_odd_name_is_archived_and_named_safely(cli, tmp_path, odd):
    save_into(tmp_path / odd, [(f"{odd}.pt", b"PK")])
    cli.attempt("archive", tmp_path / odd, tmp_path / "store").fails_with("choose another with --name", code=2)
    result = cli.attempt("archive", tmp_path / odd, tmp_path / "store", "--name", "plain")
    assert result.code == 0 and "it is empty" in result.err and is_inert(result.out + result.err)
    cli("restore", tmp_path / "store", tmp_path / "out", "--name", "plain")
    assert snapshot(tmp_path / "out/plain") == snapshot(tmp_path / odd)
