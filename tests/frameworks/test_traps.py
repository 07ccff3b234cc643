"""What is peculiar to one framework."""

import os
import shutil
import time

import pytest
import torch

from support import saves
from support.files import snapshot
from support.saves import TRACKER, Link, pickled
from support.saving import save, waiting, without

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("writes", "reason"),
    [
        (lambda: without("rank_1", saves.deepspeed(100)), "*_optim_states.pt: 1 of 2 are there"),
        (lambda: without("optim", saves.deepspeed(100)), "*_optim_states.pt: 0 of 2 are there"),
        (lambda: without("rank_1", saves.huggingface(100, "deepspeed")), "global_step100/*_optim_states.pt: 1 of 2"),
        (lambda: without("latest", saves.huggingface(100, "deepspeed")), "latest does not lead to"),
        (lambda: without("model_fsdp", saves.huggingface(100, "fsdp")), "it has no weights"),
        (lambda: without("optimizer_0/.meta", saves.huggingface(100, "fsdp")), "optimizer_0/.metadata has not been"),
        (lambda: without("mp_rank_01", saves.megatron(100, "legacy")), "it has 1 of 2 ranks"),
        (lambda: without("01/distrib", saves.megatron(100, "legacy")), "mp_rank_01/distrib_optim.pt is missing"),
        (lambda: without(TRACKER, saves.megatron(100)), f"{TRACKER} has not reached it"),
        (lambda: without("critic/optim_world_size_2_rank_1", saves.verl(100)), "critic/optim_world_size_2_*.pt: 1 of"),
        (lambda: without("critic/ckpt_contents", saves.verl(100, "megatron")), "critic/ckpt_contents.json has not"),
        (lambda: without("_rank_", saves.verl(100)), "it has no actor"),
        (lambda: without("items/", saves.orbax(100)), "items is missing or empty"),
        (lambda: without("manifest", saves.orbax(100)), "items/manifest.ocdbt is missing"),
        (lambda: without("model", saves.accelerate(100)), "it has no weights"),
        (lambda: without("states_1", saves.accelerate(100, 3)), "random_states_1.pkl has not been written"),
        (lambda: saves.accelerate(100, 1, "deepspeed"), "random_states_1.pkl has not been written"),
        (
            lambda: [*saves.accelerate(100, 1, "fsdp"), ("checkpoint_100/pytorch_model_fsdp_0/__1_0.distcp", b"")],
            "random_states_1.pkl has not been written",
        ),
        (
            lambda: [*saves.accelerate(100, 1), ("checkpoint_100/optimizer_0_rank1.bin", pickled(100))],
            "random_states_1.pkl has not been written",
        ),
    ],
)
def test_a_marker_or_a_tracker_alone_is_not_believed(run, writes, reason):
    save(run, writes())
    run.policy(fast=None)
    [found] = waiting(run).values()
    assert found.startswith(reason) and run("plan")["actions"] == []


def test_a_tracker_that_is_ahead_does_not_confirm_a_later_write(run):
    save(run, saves.megatron(300), without(TRACKER, saves.megatron(200)))
    run.policy(fast=None)
    assert f"is newer than {TRACKER}" in waiting(run)["iter_0000200"]


def test_a_kill_while_the_tracker_is_rewritten_costs_no_checkpoint(run):
    save(run, saves.megatron(100), saves.megatron(200), [(TRACKER, b"")])
    run.policy(fast=None)
    assert run("resume")["movedAside"] == [] and (run.source / TRACKER).read_text() == "200"


def test_bridges_tracker_is_enough_and_goes_with_a_checkpoint_that_has_no_train_state(run):
    save(run, saves.megatron(100), without(TRACKER, saves.megatron(200, "bridge")))
    run.policy(fast=None)
    assert run("resume")["step"] == 200
    run("rollback", "--step=100")
    assert sorted(os.listdir(run.source)) == ["iter_0000100", TRACKER]


def test_one_checkpoint_is_archived_without_its_tracker_but_not_against_it(cli, run):
    save(run, saves.megatron(100), without(TRACKER, saves.megatron(200)))
    cli.attempt("archive", run.source / "iter_0000200", run.root / "store").fails_with("has not reached it", "--force")
    (run.source / TRACKER).unlink()
    assert cli("archive", run.source / "iter_0000200", run.root / "store")["layout"] == "megatron"


def test_deepspeed_needs_no_latest_where_the_shards_can_be_counted(run):
    pipeline = [("global_step200/layer_01-model_00-model_states.pt", pickled(200)), *saves.deepspeed(200)]
    save(run, without("latest", saves.deepspeed(100)), without("latest", pipeline))
    shutil.copytree(run.source / "global_step100", run.source / "global_step100_universal")
    run.policy(fast=None)
    assert waiting(run) == {"global_step200": "latest has not reached it"}
    assert run("resume")["step"] == 100 == saves.by_latest(run.source)


@pytest.mark.parametrize("zero", [True, False])
def test_a_deepspeed_tag_without_a_step_is_kept_and_latest_goes_on_naming_it(run, zero):
    plain = [("global_step100/mp_rank_00_model_states.pt", pickled(100))]
    save(run, saves.deepspeed(100) if zero else plain, saves.zero_files("final", 200), [("latest", b"final")])
    run.policy(fast=None)
    run.sync()
    before = snapshot(run.source / "final")
    shutil.rmtree(run.source)
    assert run("resume")["warnings"] == ["latest still names final, which was saved after global_step100"]
    assert (run.source / "latest").read_text() == "final" and snapshot(run.source / "final") == before
    run("rollback", "--step=100")
    assert saves.by_latest(run.source) == 100


def test_what_verls_rotation_leaves_is_not_counted_and_is_moved_aside_by_a_restore(run):
    save(run, saves.verl(100), saves.verl(200))
    run.policy(fast=None)
    run.sync()
    shutil.rmtree(run.source / "global_step_100/critic")
    assert waiting(run) == {"global_step_100": "it lacks critic, which global_step_200 has"}
    run("rollback", "--step=100")
    assert (run.source / "global_step_100/critic").is_dir() and saves.by_tracker(run.source) == 100


def test_the_archives_tell_the_layout_when_accelerate_has_deleted_all_before_it_saves(run):
    save(run, saves.accelerate(100))
    run.policy(fast=None)
    run.sync()
    save(run, [("checkpoint_100", None), next(saves.accelerate(200))])
    assert waiting(run) == {"checkpoint_200": "random_states_0.pkl has not been written"}


def test_a_last_ckpt_alone_has_a_history(run):
    run.policy(keep={"last": 1}, fast={"last": 2})
    for step in (100, 200, 300):
        save(run, without("step=", saves.lightning(step)))
        run.sync()
    assert run.steps("fast") == [200, 300]
    os.truncate(run.source / "last.ckpt", 500)
    assert run("resume")["step"] == 300 == saves.by_last(run.source)


@pytest.mark.parametrize(
    "writes",
    [lambda: [("last.ckpt", b"")], lambda: [("last.ckpt", pickled(1)[:500])], lambda: saves.shards("last.ckpt", 1)[:1]],
)
def test_a_first_save_that_is_half_a_last_ckpt_is_moved_aside(run, writes):
    save(run, writes())
    run.policy(fast=None)
    assert run("resume")["step"] is None and os.listdir(run.source) == []


@pytest.mark.parametrize(
    "writes",
    [
        lambda: [("last.ckpt", pickled(1))],
        lambda: saves.shards("last.ckpt", 1),
        lambda: [("step-1.pt", pickled(1)), ("last.ckpt", b"")],
    ],
)
def test_another_trainers_last_ckpt_is_left_alone(run, writes):
    save(run, writes())
    run.policy(fast=None)
    assert run("resume")["movedAside"] == [] and run("plan")["layout"] != "lightning"


def test_a_last_ckpt_that_lags_stays_and_is_replaced_by_a_copy_and_never_by_a_link(run):
    save(run, saves.lightning(100), without("last", saves.lightning(200)))
    run.policy(keep={"last": 1}, fast={"last": 1})
    run.sync()
    assert run.reasons(100) == ["Lightning resumes from it"] and run.steps("fast") == [200]
    run("resume")
    assert saves.by_last(run.source) == 200 and not (run.source / "last.ckpt").is_symlink()
    run.sync()
    assert {archive["timeline"] for archive in run.cli("list", run.root / "fast")} == {1}


def test_a_last_ckpt_that_is_written_after_the_same_save_was_archived_starts_no_timeline(run):
    run.policy(fast=None)
    for writes in (without("last", saves.lightning(100)), without("step=", saves.lightning(100))):
        save(run, writes)
        run.sync()
    assert [archive["timeline"] for archive in run.cli("list", run.root / "fast")] == [1, 1]


def test_the_best_and_a_links_target_are_the_newest_save_under_that_name(run):
    run.policy(fast={"last": 1})
    for step in (100, 200):
        state = saves.lightning_state(step, "best.ckpt")
        state["callbacks"]["ModelCheckpoint"]["best_model_path"] = "/in/the/pod/best.ckpt"
        save(run, [("best.ckpt", pickled(step, **state)), ("last.ckpt", Link("best.ckpt"))])
        run.sync()
    assert run.steps("fast") == [200]


def test_lightning_killed_before_its_first_last_gets_a_link_until_it_has_a_file(run):
    save(run, without("last", saves.lightning(100)))
    run.policy(fast=None)
    run("resume")
    assert os.readlink(run.source / "last.ckpt") == "epoch=0-step=100.ckpt"
    save(run, [("last-v1.ckpt", pickled(200, **saves.lightning_state(200, "", last="/pod/last-v1.ckpt")))])
    assert run("resume")["step"] == 200 == saves.by_last(run.source)
    assert sorted(os.listdir(run.source)) == ["epoch=0-step=100.ckpt", "last-v1.ckpt"]


def test_copies_and_exports_beside_lightnings_checkpoints_are_left_alone(run):
    save(run, saves.lightning(100, "link"), saves.lightning(200, "link"))
    shutil.copy(run.source / "epoch=0-step=100.ckpt", run.source / "for the paper.ckpt")
    torch.save({"pytorch-lightning_version": "2.6.6", "global_step": 300}, run.source / "weights-step=300.ckpt")
    run.policy(keep={"last": 1}, fast=None)
    run.sync()
    assert run("resume")["step"] == 200
    assert sorted(os.listdir(run.source)) == [
        "epoch=0-step=200.ckpt",
        "for the paper.ckpt",
        "last.ckpt",
        "weights-step=300.ckpt",
    ]


@pytest.mark.parametrize("sharded", [False, True])
def test_nemo_is_left_exactly_one_last_wherever_it_is_killed(run, sharded):
    writes = list(saves.nemo(200, sharded))
    run.policy(fast=None)
    for count in range(1, len(writes)):
        shutil.rmtree(run.source)
        save(run, saves.nemo(100, sharded), writes[:count])
        assert run("resume")["step"] == saves.by_the_only_last(run.source)


@pytest.mark.parametrize("layout", ["auto", "torchtitan"])
def test_torchtitans_export_is_archived_and_stays_until_a_rollback(cli, run, layout):
    export = {"step-200/model-1-of-1.safetensors": saves.tensors(1), "step-200/model.safetensors.index.json": b"{}"}
    save(run, saves.shards("step-100", 100), export.items())
    run.policy(keep={"last": 1}, source={"layout": layout}, fast=None)
    assert run.sync()["warnings"] == [] and cli.names(run.root / "fast") == ["step-200", "step-100"]
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 100 and sorted(os.listdir(run.source)) == ["step-100", "step-200"]
    run("rollback", "--step=100")
    assert os.listdir(run.source) == ["step-100"]
    shutil.rmtree(run.source)
    assert run("resume")["step"] == 100 and os.listdir(run.source) == ["step-100"]


def test_composer_never_loses_a_raw_checkpoint_that_its_rotation_would_miss(run):
    save(run, saves.composer(100), saves.composer(200))
    run.policy(keep={"last": 1}, fast=None)
    assert "remove source.keep" in run.sync()["warnings"][0]
    assert run.steps("fast") == [100, 200] and (run.source / "ep0-ba100-rank0.pt").exists()


def test_a_whole_checkpoint_whose_tracker_was_copied_first_is_not_a_new_run(run):
    run.policy(fast=None)
    (run.source / TRACKER).write_text("100")
    os.utime(run.source / TRACKER, (1000, 1000))
    (rank := run.source / "iter_0000100/mp_rank_00").mkdir(parents=True)
    torch.save({"weight": torch.ones(9)}, rank / "model_optim_rng.pt")
    run.attempt("resume").fails_with("this is not a new run", f"touch {TRACKER}")


def test_deepspeed_ranks_may_end_after_latest(run):
    run.policy(fast=None)
    (tag := run.source / "global_step2").mkdir()
    torch.save({"dp_world_size": 1, "weight": torch.ones(9)}, tag / "mp_rank_00_model_states.pt")
    (run.source / "latest").write_text(tag.name)
    time.sleep(0.02)
    torch.save({"weight": torch.ones(9)}, tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    assert run("resume")["step"] == 2


def test_lightnings_every_best_comes_back_and_a_save_on_exception_does_not_undo_a_rollback(run):
    def save_as(name, step):
        callbacks = {m: {"monitor": m, "best_model_path": f"/x/step={n}.ckpt"} for m, n in (("a", 1), ("b", 2))}
        state = {"pytorch-lightning_version": "2", "global_step": step, "lr_schedulers": [], "callbacks": callbacks}
        torch.save(state | {"weight": torch.rand(9)}, run.source / name)

    run.policy(keep={"last": 1}, fast={"last": 2})
    for step in (1, 2, 3, 4):
        save_as(f"step={step}.ckpt", step)
        if step == 2:
            run.sync()
    save_as("on_exception.ckpt", 5)
    run.sync()
    assert sorted(os.listdir(run.source)) == ["on_exception.ckpt", "step=1.ckpt", "step=2.ckpt"]
    shutil.rmtree(run.source)
    run("resume")
    assert sorted(os.listdir(run.source)) == ["on_exception.ckpt", "step=1.ckpt", "step=2.ckpt"]
    run("rollback", "--step=4")
    assert not (run.source / "on_exception.ckpt").exists()
