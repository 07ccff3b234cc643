"""A checkpoint of several entries is judged, archived, restored and deleted as one."""

import io
import shutil
import tarfile

import pytest
import torch

from support import saves
from support.rig import REPOSITORY
from support.runs import LAST, archives, contents, lose_volume, pt, side_by_side, st
from support.simulation import Process, Simulation

pytestmark = pytest.mark.slow

GOLDEN = REPOSITORY / "tests/golden/v1-runs"


def with_rollout(step):
    return dict(saves.megatron(step)) | {f"rollout/data_state_{step}.pt": pt(step)}


def in_two_directories(step):
    return {f"models/net_g_{step}.pth": pt(step), f"training_states/{step}.state": pt(-step)}


@pytest.mark.parametrize("files_of", [side_by_side, with_rollout, in_two_directories])
def test_all_entries_of_a_step_are_pruned_and_come_back_together(cli, run, write, files_of):
    run.policy(keep=LAST, fast={"last": 2})
    saved = {step: write(files_of(step)) for step in (100, 200, 300)}
    assert run.sync()["warnings"] == [] and contents(run.source) == saved[300] and run.steps("fast") == [200, 300]
    lose_volume(run)
    assert run("resume")["step"] == 300 and contents(run.source) == saved[300]
    assert run("rollback", "--step=200")["warnings"] == [] and contents(run.source) == saved[200]
    cli("restore", run.root / "fast", run.root / "out", "--step=300")
    assert contents(run.root / "out") == {path: data for path, data in saved[300].items() if path != saves.TRACKER}


@pytest.mark.parametrize("files_of", [side_by_side, with_rollout, in_two_directories])
def test_a_step_that_lacks_an_entry_costs_the_last_whole_one_nothing(run, write, files_of):
    run.policy(keep=LAST, fast=LAST)
    write(files_of(100))
    whole = write(files_of(200))
    write(dict(list(files_of(300).items())[:-1]))
    assert "300" in run.sync()["warnings"][0] and archives(run, resumable=True) == archives(run, step=200)
    assert run("resume")["step"] == 200 and contents(run.source) == whole


def test_a_restore_goes_on_after_some_entries_and_overwrites_none(cli, run, write):
    run.policy(fast=None)
    saved, out = write(side_by_side(100)), run.root / "out"
    run.sync()
    for share in ("0/2", "1/2"):
        cli("restore", run.root / "fast", out, "--share", share, "--crew=a")
    assert contents(out) == saved and cli("restore", run.root / "fast", out)["alreadyThere"]
    (out / "model_000100.pt").unlink()
    assert not cli("restore", run.root / "fast", out)["alreadyThere"] and contents(out) == saved
    (out / "meta_000100.json").write_text('{"step": 999}')
    cli.attempt("restore", run.root / "fast", out).fails_with("exists and is not this checkpoint")


def test_an_entry_is_not_restored_through_a_link(run, write):
    run.policy(fast=None)
    write(in_two_directories(100))
    run.sync()
    lose_volume(run)
    (elsewhere := run.root / "elsewhere").mkdir()
    saves.write(run.source, "training_states", saves.Link(str(elsewhere)))
    run.attempt("resume").fails_with("training_states is a link")
    assert not list(elsewhere.iterdir())


def test_a_narrow_pattern_does_not_take_a_step_apart(run, write):
    custom = {"layout": "custom", "custom": {"pattern": "checkpoint_*_{step}-shard0.pt"}}
    run.policy(keep=LAST, source=custom, fast=LAST)
    whole = write({f"checkpoint_1_40-shard{shard}.pt": pt(shard) for shard in range(3)})
    write({f"checkpoint_1_80-shard{shard}.pt" + ".tmp" * (shard == 2): pt(-shard) for shard in range(3)})
    run.sync()
    lose_volume(run)
    assert run("resume")["step"] == 40 and contents(run.source) == whole


@pytest.mark.parametrize(
    "other",
    [
        *("step-{}-merged/model.safetensors", "backup/step-{}/model.pt", "exp2/step-{}/model.pt", "eval/step-{}.json"),
        *("lora_{}.safetensors", "emb_{}.npy", "replay/chunk_{}.npz", "step-{}_keep/model.pt", "notes_{}.txt"),
    ],
)
def test_what_only_shares_a_steps_number_is_neither_awaited_nor_deleted(run, write, other):
    run.policy(keep=LAST, fast=LAST)
    others = {}
    for step in (100, 200):
        write({f"step-{step}/model.pt": pt(step, optimizer=True)})
        others |= write({other.format(step): st(step) if "safetensors" in other else pt(step)}, pause=0)
        run.sync()
    newest = write({"step-300/model.pt": pt(300, optimizer=True)})
    run.sync()
    assert run("resume")["step"] == 300 and contents(run.source) == others | newest


@pytest.mark.parametrize(
    "names", [("small_step_{}.pt", "large_step_{}.pt"), ("ckpt_p0/step_{}.pt", "ckpt_p1/step_{}.pt")]
)
def test_two_runs_in_one_directory_both_keep_their_newest_save(run, write, names):
    run.policy(keep=LAST, fast=LAST)
    newest = {}
    for step in (10, 20, 30, 40):
        write({})
        for name in names[: 1 + (step <= 20)]:
            newest[name] = write({name.format(step): pt((name, step), optimizer=True)}, pause=0)
    run.sync()
    assert run("resume")["movedAside"] == []
    lose_volume(run)
    run("resume")
    assert contents(run.source) == newest[names[0]] | newest[names[1]]


def test_a_step_that_is_saved_again_in_part_is_not_mixed_with_its_archive(run, write):
    run.policy(fast=LAST)
    whole = write({f"{name}_2333333.pth": pt(name, optimizer=True) for name in "GD"})
    run.sync()
    write({"G_2333333.pth": pt(0, optimizer=True)})
    assert "some of its files have been saved again" in run.sync()["warnings"][0]
    assert run("resume")["tier"] == "fast" and contents(run.source) == whole


def moments(step):
    torch.save({"state": {0: {"exp_avg": torch.full((9,), float(step))}}}, buffer := io.BytesIO())
    return buffer.getvalue()


def test_optimizer_files_go_from_what_keep_weights_keeps(run, write):
    run.policy(keep=LAST, fast={"path": "fast", "keep": LAST, "keepWeights": {"last": 2}})
    for step in (100, 200):
        saved = write({f"model_{step}.pt": pt(step), f"optim_{step}.pt": moments(step)})
    run.sync()
    run("restore", run.root / "out", "--step=100")
    assert list(contents(run.root / "out")) == ["model_100.pt"] and contents(run.source) == saved


@pytest.mark.parametrize("command", ["sync", "resume"])
def test_a_kill_while_entries_are_moved_leaves_no_step_in_pieces(run, write, monkeypatch, command):
    run.policy(fast=None)
    old, new = write(in_two_directories(100)), write(in_two_directories(200))
    run.sync()
    run.policy(keep=LAST, fast=None)
    if command == "resume":
        lose_volume(run)
    shutil.copytree(run.root, before := run.root.with_name(f"{run.root.name}-before"))
    simulation = Simulation(monkeypatch)
    operations = Process(simulation, lambda: run(command)).run_or_die().operations
    moves = [number for number, operation in enumerate(operations) if operation.startswith("rename")]
    assert len(moves) >= 2
    for moment in moves:
        shutil.rmtree(run.root)
        shutil.copytree(before, run.root)
        assert Process(simulation, lambda: run(command)).run_in_a_child(moment)
        assert run("resume")["step"] == 200 and contents(run.source) in (new, old | new)


@pytest.fixture
def golden_run(run):
    """A run, and the store that a policy with the keep rule `last: 2` made of it."""

    def unpack(name):
        shutil.copytree(GOLDEN / name / "store", run.root / "fast")
        with tarfile.open(GOLDEN / "source.tar") as source:
            source.extractall(run.source, filter="fully_trusted")
        run.policy(fast={"last": 2})
        return contents(run.source)

    return unpack


def test_a_store_of_the_first_release_gains_only_what_it_lacked(cli, run, golden_run):
    files = golden_run("single-entries")
    done = {(action["name"], *action["entries"]) for action in run.sync()["actions"]}
    assert done == {
        *((f"model_{s:06}.pt", f"meta_{s:06}.json", *(f"optim_{s:06}_rank{r}.pt" for r in (0, 1))) for s in (100, 200)),
        ("config.json", "config.json"),
        ("final", "final"),
        ("best.pt", "best.pt"),
    }
    lose_volume(run)
    assert run("resume")["step"] == 200 and contents(run.source) == files
    cli("restore", run.root / "fast", run.root / "out", "--step=100")
    assert contents(run.root / "out") == {path: data for path, data in files.items() if "000100" in path}
    (run.source / "best.pt").unlink()
    run.policy(keep=LAST, fast=LAST)
    run("adopt", run.root / "fast")  # The golden store comes without its source's workspace.
    run.sync()
    assert not [path for path in contents(run.source) if "000100" in path] and archives(run, step=100) == []


def test_a_critic_that_lacks_a_rank_is_not_complete(run, write):
    def save(role, step, ranks):
        names = ["mp_rank_00_model_states", *(f"zero_pp_rank_{n}_mp_rank_00_optim_states" for n in range(ranks))]
        files = {f"{role}/global_step{step}/{name}.pt": pt((role, step, name)) for name in names}
        return files | ({f"{role}/latest": b"global_step%d" % step} if ranks == 2 else {})

    run.policy(keep=LAST, fast=LAST)
    write(save("_actor", 20, 2) | save("_critic", 20, 2))
    run.sync()
    write(save("_actor", 40, 2) | save("_critic", 40, 1))
    assert "it has 1 of the 2" in run.sync()["warnings"][0] and run("resume")["step"] == 20


def test_golden_entry_sets_and_run_files_open(run, golden_run):
    files = golden_run("entry-sets")
    assert run.sync()["actions"] == []
    lose_volume(run)
    assert run("resume")["step"] == 200 and contents(run.source) == files


@pytest.mark.parametrize("why", ["it is pinned", "its first entry has been pruned from the source"])
def test_an_old_checkpoint_of_the_first_release_gets_its_other_entries(cli, run, golden_run, why):
    files = golden_run("single-entries")
    (run.source / "best.pt").unlink()
    if why == "it is pinned":
        cli("pin", run.root / "fast", "--step=100")
        run.policy(fast=LAST)
    else:
        (run.source / "model_000100.pt").unlink()
    run.sync()
    cli("restore", run.root / "fast", run.root / "out", "--step=100")
    assert contents(run.root / "out") == {path: data for path, data in files.items() if "000100" in path}


def test_the_best_checkpoint_of_the_first_release_comes_back_with_all_its_later_entries(run, write, golden_run):
    golden_run("single-entries")
    run.sync()
    for rank in (2, 3, 4):
        write({f"optim_000100_rank{rank}.pt": pt(rank)})
        run.sync()
        files = contents(run.source)
        lose_volume(run)
        assert run("resume")["step"] == 200 and contents(run.source) == files
