"""`milepost.numpy`, `mt.load` of safetensors, and picking by the metrics that `mt.save` records."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import milepost.numpy as mn
import milepost.torch as mt
from milepost.errors import Corrupt, Invalid
from milepost.stores.directory import DirectoryStore
from support.exports import EMBEDDING, bits, exported, llama, save_zero_3
from support.files import flip_bit, packs
from support.states import normal

pytestmark = pytest.mark.slow
INDICES = [
    ...,
    (),
    2,
    -1,
    np.int64(3),
    slice(1, 4),
    slice(None, None, -2),
    slice(3, 1),
    (slice(2, 99), 1),
    (..., 0),
    [3, 0],
    None,
]


def test_slices_are_those_of_the_whole_tensor(cli, tmp_path):
    state = {
        "plain": normal(7, 5),
        "turned": normal(5, 7).t(),
        "short": normal(6, 3).bfloat16(),
        "mask": normal(5, 2) > 0,
    }
    mt.save(
        {"model": state, "scalar": torch.tensor(3), "empty": torch.empty(0, 2)}, store := tmp_path / "store", step=1
    )
    save_zero_3(tmp_path / "step-2", llama(), ranks=3)
    cli("archive", tmp_path / "step-2", store, "--force")
    with mn.open(store, step=1) as first, mn.open(store) as latest:
        assert [(t.name, t.dtype, t.shape) for t in first.values()][2] == ("model.short", "bfloat16", (6, 3))
        assert (first["scalar"][...], first["empty"][:].shape, [*latest]) == (3, (0, 2), [*llama()])
        pairs = [(first[f"model.{name}"], tensor) for name, tensor in state.items()]
        for lazy, tensor in [*pairs, (latest[EMBEDDING], llama()[EMBEDDING])]:
            assert np.asarray(lazy).dtype.name == str(tensor.dtype)[6:]
            for index in INDICES:
                assert np.array_equal(lazy[index].astype("f4"), tensor.float().numpy()[index]), index
        with pytest.raises(IndexError):
            first["model.plain"][7]
        cli.attempt("delete", store, "--step=1").fails_with("being read")
    with pytest.raises(Invalid, match="has been closed"):
        first["scalar"][...]
    cli("delete", store, "--step=1")


def test_a_slice_fetches_only_its_blocks_and_damage_is_found(cli, tmp_path, monkeypatch):
    (root := tmp_path / "step-1").mkdir()
    save_file({"w": (weight := normal(4096, 1024))}, root / "model.safetensors")
    torch.save({"state": {0: {"exp_avg": normal(4)}}}, root / "optimizer.pt")
    stored, sizes, reading = (
        cli("archive", root, store := tmp_path / "store")["storedBytes"],
        [],
        DirectoryStore.reading,
    )
    with mn.open(store, path="optimizer.pt") as checkpoint:
        assert [*checkpoint] == ["state.0.exp_avg"] and checkpoint.paths == ["model.safetensors", "optimizer.pt"]
    with pytest.raises(mn.NotFound, match=r"'optimizer\.pt'"):
        mn.open(store, path="nothing")
    with pytest.raises(Corrupt), mn.open(store) as checkpoint:
        monkeypatch.setattr(DirectoryStore, "reading", lambda *call: sizes.append(call[3]) or reading(*call))
        assert np.array_equal(checkpoint["w"][2500:2510], weight[2500:2510].numpy()) and 0 < sum(sizes) < stored / 3
        for pack in packs(store):
            flip_bit(pack, 100)
        checkpoint["w"][...]
    assert cli("list", store)[0]["damaged"]


def test_load_takes_safetensors(cli, tmp_path):
    state = {
        str(kind): normal(3, 5).to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64)
    }
    state |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 3), "large": normal(1_500_000)}
    (root := tmp_path / "step-1").mkdir()
    save_file(state, root / "model.safetensors")
    save_file(state, single := tmp_path / "step-2.safetensors")
    for path in (root, single):
        cli("archive", path, store := tmp_path / "store")
    assert bits(mt.load(store)) == bits(mt.load(store, "step-1", path="model.safetensors")) == bits(state)
    assert bits(mt.load(store, map_location=lambda storage, _: storage)) == bits(state)
    assert all(t.is_meta for place in ("meta", {"cpu": "meta"}) for t in mt.load(store, map_location=place).values())


@pytest.fixture
def scored(tmp_path):
    """Steps 1 to 5 under one name. The fourth has diverged, and the fifth's loss is not a number."""
    for step, loss in enumerate((3, torch.tensor(1.0, requires_grad=True), np.float32(2), 0.5, math.nan), 1):
        state = {"model": {name: tensor * (math.nan if step == 4 else 1) for name, tensor in llama(step).items()}}
        save = mt.save if step % 2 else lambda *given, **options: mt.async_save(*given, **options).result()
        assert save(state, tmp_path / "store", "model.pt", step=step, metrics={"loss": loss, "odd": step}).step == step
    return tmp_path / "store"


def test_every_command_that_picks_takes_best(cli, tmp_path, scored):
    for command in (["restore", scored, tmp_path / "a"], ["export", scored, tmp_path / "b"], ["inspect", scored]):
        assert cli(*command, "--best=loss")["step"] == 2
    assert bits(exported(tmp_path / "b")) == bits(llama(2))
    assert cli("diff", scored, "--best=loss")["after"]["step"] == cli("verify", scored, "--best=loss")[0]["step"] == 2
    assert cli("annotate", scored, "--best=loss=max", "--metric=loss=0")["step"] == 1
    with mn.open(scored, best="loss") as checkpoint:
        assert (checkpoint.step, checkpoint.metrics) == (1, {"loss": 0, "odd": 1})
    assert cli("pin", scored, "--best=odd=min")["step"] == cli("unpin", scored, "--best=odd=min")["step"] == 1
    assert cli("delete", scored, "--best=loss=max")["step"] == 3
    cli.attempt("pin", scored, "--best=odd").fails_with("which way is better", code=2)
    cli.attempt("pin", scored, "--best=accuracy").fails_with("reports accuracy (reported: loss, odd)")


def test_a_rollback_goes_to_the_best_and_what_it_abandons_is_no_longer_picked(cli, run):
    run.policy(near=None)
    for step, loss in enumerate((3, 2, 1), 1):
        torch.save(llama(step), run.source / f"step-{step}.pt")
        run.sync()
        cli("annotate", "-f", run.file, f"--metric=loss={loss}", f"--metric=reward={step % 3}")
    assert cli("rollback", "-f", run.file, "--best=reward")["step"] == 2
    assert cli("export", "-f", run.file, "--best=loss", run.root / "out")["step"] == 2


def test_list_shows_metrics(cli, scored):
    def columns(*options):
        header, *rows = (line.split() for line in cli.attempt("list", scored, *options).out.splitlines()[:6])
        return header[header.index("ALGORITHM") + 1 : -2], [row[row.index("zstd") + 1] for row in rows]

    assert columns("--metrics") == (["loss", "odd"], ["3", "1", "2", "0.5", "-"])
    assert columns("--metric=o*", "--best=loss") == (["odd", "loss"], [*"12345"]) and columns()[0] == []
    assert "reported: loss, odd" in cli.attempt("list", scored, "--metric=lost").err


def test_saved_metrics_feed_keep_best(cli, run, scored):
    run.policy(source=None, store={"path": "store", "keep": {"best": {"metric": "loss", "mode": "min", "wait": "0s"}}})
    run.sync()
    steps = [archive["step"] for archive in cli("list", scored)]
    assert {2, 5} <= {*steps} and 1 not in steps


@pytest.mark.parametrize(
    "options",
    [{}, {"step": -1}, {"step": 1.0}, {"step": True}]
    + [{"step": 1, "metrics": bad} for bad in ([1], {"a": "1"}, {"a": torch.ones(2)}, {1: 1}, {"a\n": 1}, {"a": None})],
)
def test_a_wrong_step_or_metric_saves_nothing(tmp_path, options):
    with pytest.raises(Invalid):
        mt.save({}, tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_an_archive_of_deltas_is_exported_and_read_like_any_other(cli, tmp_path):
    first = {"frozen.weight": normal(700, 800, seed=1), "trained.weight": normal(700, 800).bfloat16()}
    second = first | {"trained.weight": first["trained.weight"] + normal(700, 800, seed=2).bfloat16() / 1000}
    saved = [mt.save(state, tmp_path / "store", step=n, deltas=True) for n, state in enumerate((first, second))]
    cli("delete", tmp_path / "store", "--step=0")
    cli("export", tmp_path / "store", tmp_path / "out")
    assert bits(exported(tmp_path / "out")) == bits(second) and saved[1].stored_bytes < saved[0].stored_bytes / 3
    with mn.open(tmp_path / "store") as checkpoint:
        assert np.array_equal(checkpoint["frozen.weight"][600:], first["frozen.weight"][600:].numpy())
