"""Every tool in tools/ is protected with `layout: auto`, wherever its save is killed."""

import json
import os
import shutil

import pytest

from corpus.player import TOOLS, Player
from support.policies import Run
from support.runs import LAST, lose_volume

pytestmark = pytest.mark.slow

KILLED = 2
"""The index of the save that is killed."""


@pytest.fixture(params=TOOLS)
def player(request, run):
    run.policy(keep=LAST, spec={"compression": {"algorithm": "none", "device": "cpu"}}, fast=LAST)
    return Player(TOOLS[request.param], run.source)


def train(player, run, saves, expected):
    player.play("start", 0)
    for index in saves:
        player.play("save", index)
        expected[index] = player.needed(index)
        result = run("sync")
    return result


def differences(found, expected):
    """Of a pointer that Milepost rewrote, only the part that names the checkpoint must be as the tool wrote it."""

    def is_same(path):
        if path.endswith(("_tracker.json", "_status.json")) and found.get(path):
            ours, theirs = json.loads(found[path]), json.loads(expected[path])
            return all(ours[key] == theirs[key] for key in theirs if "last" in key and "step" in key)
        if path == "checkpoint" and found.get(path):
            return found[path].splitlines()[0] == expected[path].splitlines()[0]
        return found.get(path) == expected[path]

    return [path for path in expected if not is_same(path)]


def resumed_save(player, run, expected):
    """The index of the save that the tool would go on from, if it finds all of it as it was written."""
    resumed = run("resume")
    candidates = player.candidates(resumed["path"])
    wrong = {index: differences(player.needed(index), expected[index]) for index in candidates}
    if all(wrong.values()):
        pytest.fail(f"these are missing or differ after a resume from {resumed['name']}: {wrong}")
    return max(index for index in candidates if not wrong[index])


def test_the_corpus_is_large_and_names_its_sources():
    assert len(TOOLS) >= 40 and all(tool["source"]["files"] for tool in TOOLS.values())


def test_a_save_that_is_killed_at_any_write_costs_at_most_that_save(player, run, tmp_path_factory):
    expected, before = {}, tmp_path_factory.mktemp("before") / "root"
    train(player, run, range(KILLED), expected)
    shutil.copytree(run.root, before, symlinks=True)
    operations, began = list(player.operations("save", KILLED)), player.now
    player.play("save", KILLED)
    expected[KILLED] = player.needed(KILLED)
    for count, is_cut in ((count, is_cut) for count in range(len(operations)) for is_cut in (True, False)):
        if not os.environ.get("MILEPOST_LONG") and (count + is_cut) % 2:
            continue
        shutil.rmtree(run.root)
        shutil.copytree(before, run.root, symlinks=True)
        player.now = began
        player.play("save", KILLED, operations[:count])
        if not (last := player.cut(*operations[count]) if is_cut else operations[count]):
            continue
        player.do(*last)
        print("killed", "in" if is_cut else "after", *last[:2])
        run("sync")
        assert resumed_save(player, run, expected) >= KILLED - 1
        lose_volume(run)
        assert resumed_save(player, run, expected) >= KILLED - 1


def test_a_whole_run_is_pruned_to_one_checkpoint_and_comes_back_with_its_final_model(player, run):
    expected = {}
    synced = train(player, run, range(3), expected)
    assert synced["waiting"] == [] and not [one for one in synced["leftOut"] if not one["path"].endswith(".png")]
    assert run("plan")["actions"] == [] and resumed_save(player, run, expected) == 2
    latest_step = run("resume")["step"]
    for checkpoint in run("plan")["checkpoints"]:
        is_older = not checkpoint["runFile"] and checkpoint["step"] != latest_step
        reasons = {reason for place in checkpoint["places"] if place["tier"] for reason in place["reasons"]}
        assert not is_older or all(" points to it" in reason for reason in reasons), checkpoint
    lose_volume(run)
    assert resumed_save(player, run, expected) == 2

    ending = list(player.operations("end", 2))
    player.play("end", 2)
    run("sync")
    paths = [run.source / path for kind, path, _ in ending if kind != "append"]
    final = {path: path.read_bytes() for path in paths if path.is_file()}
    lose_volume(run)
    # A last save without optimizer state would mislead the tool's resume, so it comes back only when it is asked for.
    passed_over = [archive for archive in run.cli("list", run.root / "fast") if archive["lacks"]]
    run("resume")
    for archive in passed_over:
        for entry in (run.source / path for path in archive["entries"]):
            assert not entry.exists() or archive["name"] == "last.pt"
            entry.unlink(missing_ok=True)
        run("restore", run.source, "--id", archive["id"])
    assert [path for path, data in final.items() if not path.exists() or path.read_bytes() != data] == []


def test_a_kill_in_the_first_save_does_not_keep_the_job_from_starting(player, run):
    operations = list(player.operations("save", 0))
    for count in range(len(operations)):
        lose_volume(run)
        run.source.mkdir()
        player.play("start", 0)
        player.play("save", 0, operations[:count])
        player.do(*(player.cut(*operations[count]) or operations[count]))
        print("killed in", *operations[count][:2])
        run("resume")


@pytest.mark.long
def test_a_fork_from_an_earlier_save_gets_all_that_the_tool_reads(player, run):
    expected, plain = {}, {"compression": {"algorithm": "none", "device": "cpu"}}
    run.policy(spec=plain, parent=None)
    train(player, run, range(2), expected)
    step = run("resume")["step"]
    train(player, run, [2], expected)
    lose_volume(run)  # The new run has the same path, since some tools write that into their files.
    run.policy(name="fork", spec=plain | {"restore": {"from": {"path": "parent", "step": step}}}, own=None)
    if "wandb_id.txt" in expected[1]:
        expected[1]["wandb_id.txt"] = None
    assert resumed_save(player, run, expected) == 1


def test_a_pointer_with_an_absolute_path_leads_into_the_fork(run):
    run.policy(parent=None)
    train(Player(TOOLS["mmengine"], run.source), run, range(3), {})
    (run.root / "fork").mkdir()
    fork = Run(run.root / "fork", run.cli)
    fork.policy(name="fork", spec={"restore": {"from": {"path": "../parent", "step": 2}}}, own=None)
    assert fork("resume")["path"] == (fork.source / "last_checkpoint").read_text() == str(fork.source / "epoch_2.pth")
