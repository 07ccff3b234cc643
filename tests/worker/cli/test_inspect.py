"""`milepost inspect`."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from milepost.archive.components import component_of
from support import forged, golden
from support.files import flip_bit, packs, save_weights


def by(table, key):
    return {row[key]: (row["originalBytes"], row["storedBytes"]) for row in table}


def check_adds_up(inspected):
    for table in ("components", "methods", "files"):
        assert sum(row["originalBytes"] for row in inspected[table]) == inspected["originalBytes"]
        assert sum(row["storedBytes"] for row in inspected[table]) + inspected["indexBytes"] == inspected["storedBytes"]


def save_one_block(path):
    """Two tensors that share a block. One is noise, and only the other's exponents are all alike."""
    path.parent.mkdir(exist_ok=True)
    noise = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    alike = (noise[::-1] & 0x807FFFFF | 0x3F800000).view(np.float32)
    save_file({"model.weight": alike, "optimizer.state.0.exp_avg": noise.view(np.float32)}, path)
    return path


def test_tensors_that_share_a_block_each_get_their_own_gain(cli, tmp_path, store):
    file = save_one_block(tmp_path / "step-1/state.safetensors")
    (file.parent / "notes.txt").write_text("so far, so good\n" * 1000)
    archived = cli("archive", file.parent, store)

    inspected = cli("inspect", store)
    assert inspected["storedBytes"] == archived["storedBytes"]
    check_adds_up(inspected)
    components = by(inspected["components"], "component")
    assert list(components) == ["weights", "first moment", "not tensors"]
    assert components["weights"] == (400_000, pytest.approx(300_000, rel=0.01))
    assert components["first moment"] == (400_000, pytest.approx(400_000, rel=0.01))
    assert by(inspected["files"], "path")["notes.txt"] == (16_000, pytest.approx(60, abs=30))


def test_it_picks_a_checkpoint_and_shows_the_largest_files(cli, tmp_path):
    for number in range(25):
        save_weights(tmp_path / f"step-1/{number}.safetensors", count=1000 + number, seed=number)
    for path in (tmp_path / "step-1", save_weights(tmp_path / "step-2.safetensors")):
        cli("archive", path, tmp_path / "store")

    assert [row["path"] for row in cli("inspect", tmp_path / "store")["files"]] == ["step-2.safetensors"]
    assert len(cli("inspect", tmp_path / "store", "--step=1")["files"]) == 25
    text = cli.attempt("inspect", tmp_path / "store", "--step=1").out
    assert "\n6.safetensors" in text and "\n5.safetensors" not in text and "\n6 more files" in text
    cli.attempt("inspect", tmp_path / "store", "--step=3").fails_with("step 3")


def test_a_file_that_several_workers_wrote_keeps_its_tensors(cli, run):
    run.policy(fast=None)
    run.save(1, count=2_500_000)
    for number in range(2):
        run("sync", f"--share={number}/2", "--stage=compress")
    assert len(list(run.root.glob("fast/data/*/*"))) == 2
    check_adds_up(inspected := cli("inspect", run.root / "fast"))
    assert by(inspected["components"], "component")["weights"][0] == 10_000_000


@pytest.mark.parametrize("golden_store", golden.STORES, ids=golden.name)
def test_every_archive_adds_up_even_one_that_only_a_gpu_decodes(cli, tmp_path, golden_store):
    check_adds_up(cli("inspect", shutil.copytree(golden_store, tmp_path / "store"), "--step=50"))


def test_a_checkpoint_without_bytes(cli, tmp_path):
    (tmp_path / "empty").touch()
    cli("archive", tmp_path / "empty", tmp_path / "store")
    check_adds_up(inspected := cli("inspect", tmp_path / "store"))
    assert inspected["files"] == []


def test_extents_that_overlap_are_counted_once(cli, tmp_path):
    extents = [[40, 60, "float32", "exp_avg", None], [0, 50, "float32", "weight", None], [10, 5, "int8", None, None]]
    entries = [forged.directory(""), forged.file("a", 100)]
    forged.forge(tmp_path, entries, {"a": b"x" * 100}, {"a": extents}, originalBytes=100)
    check_adds_up(inspected := cli("inspect", tmp_path))
    assert [row["originalBytes"] for row in inspected["components"]] == [50, 50]


def test_a_damaged_header_or_a_missing_pack_is_an_error(cli, tmp_path):
    cli("archive", save_one_block(tmp_path / "step-1.safetensors"), tmp_path / "store")
    [pack] = packs(tmp_path / "store")
    flip_bit(pack, 4)
    cli.attempt("inspect", tmp_path / "store").fails_with("is damaged")
    pack.unlink()
    cli.attempt("inspect", tmp_path / "store").fails_with("is damaged")


BUCKET = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0"
ZERO = "global_step5/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"


@pytest.mark.parametrize(
    ("path", "name", "component"),
    [
        ("model-00001-of-00002.safetensors", "lm_head.weight", "weights"),
        ("pytorch_model.bin", "blocks.0.mu", "weights"),
        ("optimizer.pt", "state.3.exp_avg_sq", "second moment"),
        ("optimizer.bin", "state.3.state1", "first moment"),
        ("optimizer.pt", "state.3.step", "other optimizer state"),
        ("rng_state_0.pth", "cpu", "other tensors"),
        ("global_step5/mp_rank_00_model_states.pt", "module.norm.scale", "weights"),
        (ZERO, "optimizer_state_dict.single_partition_of_fp32_groups.0", "master weights"),
        (ZERO, "optimizer_state_dict.fp32_flat_groups.0", "master weights"),
        ("__0_0.distcp", "decoder.layers.mlp.linear_fc1.layer_norm_weight", "weights"),
        ("__0_0.distcp", "optimizer.state.fp32_param.decoder.final_layernorm.weight", "master weights"),
        ("__0_0.distcp", "chained_0.optimizer.state.param.decoder.final_layernorm.weight", "master weights"),
        ("__0_0.distcp", f"{BUCKET}.param", "master weights"),
        ("__0_0.distcp", "app.optim.state.layer.weight.step", "other optimizer state"),
        ("mp_rank_00/model_optim_rng.pt", "model.embedding.word_embeddings.weight", "weights"),
        ("mp_rank_00/model_optim_rng.pt", "optimizer.fp32_from_fp16_params.0.1", "master weights"),
        ("mp_rank_00/model_optim_rng.pt", "rng_state.0.torch_rng_state", "other tensors"),
        ("mp_rank_00/distrib_optim.pt", "0.param", "master weights"),
        ("epoch=1.ckpt", "state_dict.norm.running_mean", "weights"),
        ("epoch=1.ckpt", "optimizer_states.0.state.0.momentum_buffer", "first moment"),
        ("epoch=1.ckpt", "callbacks.ModelCheckpoint.best_model_score", "other tensors"),
        ("losses.npy", "", "other tensors"),
    ],
)
def test_components_go_by_the_names_that_frameworks_use(path, name, component):
    assert component_of(path, name) == component
