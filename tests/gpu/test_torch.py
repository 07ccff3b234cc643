import copy
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from milepost.errors import Unavailable
from milepost.stores.directory import DirectoryStore
from support.files import flip_bit, packs
from support.states import (
    assert_same,
    assert_still_shared,
    blank,
    check_stored_once,
    check_without_milepost,
    dense_state,
    full_state,
    mixed_state,
    normal,
)
from support.torch_deltas import WAYS_TO_SAVE, check_saves_with_deltas

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
GIB = 1 << 30
# With this many threads, a background save is coded on that device.
CODED_ON = pytest.mark.parametrize("threads", [2, 4], ids=["gpu", "cpus"])


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available() and not os.environ.get("MILEPOST_REQUIRE_GPU"):
        pytest.skip("needs a GPU")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def large_state(count=8):
    """128 MiB a tensor."""
    return {f"t{number}": torch.randn(1 << 25, device="cuda") for number in range(count)}


def equal(found, expected):
    return list(found) == list(expected) and all(torch.equal(found[key], expected[key]) for key in expected)


def peak_of(work):
    """The GPU memory that it takes from torch, beyond what is there."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    assert torch.cuda.memory_allocated() == before
    return torch.cuda.max_memory_allocated() - before


def start_saving(kind, state, store, **options):
    if kind == "file":
        return mt.async_save(state, store, "step-1.pt", **options)
    return dcp.async_save(state, storage_writer=mt.StorageWriter(store, "step-1", **options))


def loaded(kind, like, store):
    if kind == "file":
        return mt.load(store)
    dcp.load(found := blank(like), storage_reader=mt.StorageReader(store))
    return found


def test_what_the_gpu_saves_is_read_by_it_by_cpus_and_by_plain_torch(cli, tmp_path):
    store = tmp_path / "store"
    mt.save(full_state("cuda"), store, "step-1.pt")
    dcp.save(dense_state("cuda"), storage_writer=mt.StorageWriter(store, "step-2"))
    assert [(a["device"], a["algorithm"]) for a in cli("list", store)] == [("cuda", "deflate")] * 2
    found = mt.load(store, "step-1.pt")
    assert_same(found, full_state("cuda"))
    assert_still_shared(found)
    assert_same(mt.load(store, "step-1.pt", "cpu"), full_state("cpu"), devices=False)
    assert mt.load(store, "step-1.pt", {"cuda:0": "cpu"})["model"]["weight"].is_cpu
    assert mt.load(store, "step-1.pt", "cuda")["on_cpu"]["moment"].is_cuda
    assert_same(loaded("dcp", dense_state("cuda"), store), dense_state("cuda"))
    for name, device in (("step-1.pt", "cpu"), ("step-2", "cuda")):
        cli("restore", store, tmp_path, "--name", name, "--device", device)
    check_without_milepost(tmp_path / "step-1.pt", tmp_path / "step-2", "cuda")


@pytest.mark.parametrize(("device", "algorithm"), [("cpu", "zstd"), ("cuda", "deflate"), ("cuda", "ans")])
def test_what_a_worker_archived_loads_into_the_gpu(cli, tmp_path, device, algorithm):
    torch.save(full_state("cuda"), tmp_path / "step-1.pt")
    dcp.save(dense_state("cuda"), checkpoint_id=tmp_path / "step-2")
    for name in ("step-1.pt", "step-2"):
        cli(
            "archive", tmp_path / name, tmp_path / "store", "--device", device, "--algorithm", algorithm, "--threads", 2
        )
    assert_same(mt.load(tmp_path / "store", "step-1.pt"), full_state("cuda"))
    assert_same(mt.load(tmp_path / "store", "step-1.pt", "cpu"), full_state("cpu"), devices=False)
    assert_same(loaded("dcp", dense_state("cuda"), tmp_path / "store"), dense_state("cuda"))


@pytest.mark.parametrize("kind", ["file", "dcp"])
@pytest.mark.parametrize("gpu_memory", [None, 0])
@CODED_ON
def test_an_awkward_state_may_change_once_async_save_returns(tmp_path, kind, gpu_memory, threads):
    state = dense_state("cuda")
    saving = start_saving(kind, state, tmp_path, gpu_memory=gpu_memory, threads=threads)
    for tensor in (state["model"]["weight"], state["scalar"], state["on_cpu"]["moment"]):
        tensor.zero_()
    saving.result()
    assert_same(loaded(kind, state, tmp_path), dense_state("cuda"))


@pytest.mark.parametrize("kind", ["file", "dcp"])
@pytest.mark.parametrize("budget", [0, GIB // 2, GIB, 4 * GIB])
@CODED_ON
def test_the_budget_is_kept_and_used(tmp_path, kind, budget, threads):
    state = large_state()
    expected = copy.deepcopy(state)

    def save():
        saving = start_saving(kind, state, tmp_path, gpu_memory=budget, threads=threads)
        for tensor in state.values():
            tensor.zero_()
        saving.result()
        mt.latest(tmp_path)  # waits until the snapshot is released

    assert min(budget, 2 * GIB) // 2 <= peak_of(save) <= budget
    assert equal(loaded(kind, state, tmp_path), expected)


@pytest.mark.parametrize("width", [10, 2200])
def test_tensors_inside_other_objects_are_copied_too(tmp_path, width):
    state = {"layer": torch.nn.Linear(width, width, device="cuda"), **large_state(1)}
    expected = copy.deepcopy(state)
    mt.async_save(state, tmp_path, "step-1.pt")
    state["layer"].weight.detach().zero_()
    found = mt.load(tmp_path, weights_only=False)
    assert torch.equal(found["layer"].weight, expected["layer"].weight) and torch.equal(found["t0"], expected["t0"])


@pytest.mark.parametrize(("kind", "budget"), [("file", 16 * GIB), ("dcp", 16 * GIB), ("file", 5 * GIB // 2)])
def test_a_large_state_is_coded_in_large_batches_and_stored_in_ordinary_packs(tmp_path, kind, budget):
    state = large_state(24) | {f"s{n}": torch.randn(1 + 999 * n, device="cuda").half() for n in range(300)}
    options = {"gpu_memory": budget, "threads": 3}
    peak = peak_of(lambda: (start_saving(kind, state, tmp_path, **options).result(), mt.latest(tmp_path)))
    assert 2 * GIB < peak <= budget and max(map(os.path.getsize, packs(tmp_path))) <= 64 << 20
    assert equal(loaded(kind, state, tmp_path), state)


def test_a_blocking_save_of_a_large_state_ends_when_a_pack_fails_and_then_works_again(tmp_path, monkeypatch):
    state, writing = large_state(24), DirectoryStore.writing

    def failing(store, key):
        if key.endswith("/21.pack"):
            raise Unavailable("the disk is full")
        return writing(store, key)

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="the disk is full"):
        patch.setattr(DirectoryStore, "writing", failing)
        mt.save(state, tmp_path, "step-1.pt", threads=4)
    assert 2 * GIB < peak_of(lambda: mt.save(state, tmp_path, "step-1.pt", threads=4)) < 4 * GIB
    assert equal(mt.load(tmp_path), state)


@pytest.mark.parametrize(("threads", "device"), [(3, "cuda"), (4, "cpu")])
def test_cpus_code_a_background_save_if_there_are_enough(cli, tmp_path, threads, device):
    mt.async_save(state := large_state(1), tmp_path, "step-1.pt", threads=threads).result()
    assert [a["device"] for a in cli("list", tmp_path)] == [device]
    assert equal(mt.load(tmp_path), state)


def test_a_save_waits_for_the_kernels_that_are_queued(tmp_path):
    state = large_state(1)
    for number, save in enumerate((mt.save, lambda *arguments: mt.async_save(*arguments).result())):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
            state["t0"].fill_(number)
            save(state, tmp_path, f"step-{number}.pt")
        assert mt.load(tmp_path)["t0"].eq(number).all()


@pytest.mark.parametrize("kind", ["file", "dcp"])
@pytest.mark.parametrize("gpu_memory", [None, 0])
def test_with_an_optimizer_only_its_step_waits(tmp_path, kind, gpu_memory):
    state = large_state() | {"running_mean": normal(1000, device="cuda")}
    parameters = [torch.nn.Parameter(tensor) for tensor in list(state.values())[:-1]]
    optimizer, expected = torch.optim.SGD(parameters, 1.0), copy.deepcopy(state)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.param_groups[0]["params"].reverse()  # The step begins with what is copied last.
    torch.cuda._sleep(200_000_000)
    saving = start_saving(kind, state, tmp_path, gpu_memory=gpu_memory, optimizer=optimizer)
    state["running_mean"].zero_()
    optimizer.step()
    saving.result()
    assert equal(loaded(kind, state, tmp_path), expected) and not torch.equal(state["t7"], expected["t7"])


def test_a_step_that_is_replayed_from_a_graph_does_not_spoil_the_save(tmp_path):
    state = large_state()
    parameters = [torch.nn.Parameter(tensor) for tensor in reversed(state.values())]
    optimizer, graph = torch.optim.Adam(parameters, 1.0, capturable=True, fused=True), torch.cuda.CUDAGraph()
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    expected = copy.deepcopy(state)
    saving = start_saving("file", state, tmp_path, gpu_memory=0, optimizer=optimizer)
    graph.replay()
    saving.result()
    assert equal(mt.load(tmp_path), expected) and not torch.equal(state["t7"], expected["t7"])


@pytest.mark.parametrize("kind", ["file", "dcp"])
@pytest.mark.parametrize("gpu_memory", [None, 0])
@CODED_ON
def test_masters_and_tied_weights_are_stored_once(cli, tmp_path, kind, gpu_memory, threads):
    state = mixed_state("cuda")
    start_saving(kind, state, tmp_path, gpu_memory=gpu_memory, threads=threads).result()
    check_stored_once(cli("inspect", tmp_path))
    assert_same(loaded(kind, state, tmp_path), state)
    if kind == "dcp":
        assert_same(loaded(kind, masters := {"master": state["master"]}, tmp_path), masters)
    assert cli("verify", tmp_path, "--device=cpu")[0]["ok"]


def test_memory_that_training_has_needed_is_left_to_it(tmp_path):
    state = large_state()
    activations = torch.cuda.mem_get_info()[0] - GIB // 2
    torch.empty(activations, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    saving = mt.async_save(state, tmp_path, "step-1.pt", gpu_memory=8 * GIB)
    torch.empty(activations, dtype=torch.uint8, device="cuda")
    saving.result()
    assert equal(mt.load(tmp_path), state)


def test_a_full_gpu_is_still_saved_and_loaded(cli, tmp_path):
    state = large_state(1)
    found = blank(state)
    mt.save(state, tmp_path, "step-1.pt")
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
    mt.async_save(state, tmp_path, "step-2.pt").result()
    dcp.save(state, storage_writer=mt.StorageWriter(tmp_path, "step-3"))
    dcp.load(found, storage_reader=mt.StorageReader(tmp_path))
    del ballast
    assert [a["device"] for a in cli("list", tmp_path)] == ["cuda", "cpu", "cpu"]
    assert equal(found, state) and equal(mt.load(tmp_path, "step-2.pt"), state)


def test_damaged_bytes_never_reach_a_tensor(tmp_path):
    state = {"weight": normal(1000, 1000, device="cuda")}
    dcp.save(state, storage_writer=mt.StorageWriter(tmp_path, "step-1"))
    flip_bit(max(packs(tmp_path), key=os.path.getsize))
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load(found := blank(state), storage_reader=mt.StorageReader(tmp_path))
    assert_same(found, blank(state))


def test_mantissas_are_coded_where_they_gain(tmp_path):
    weights = normal(4000, 1000, device="cuda")
    full = mt.save(weights, tmp_path, "step-1.pt")
    widened = mt.save(weights.bfloat16().float(), tmp_path, "step-2.pt")
    assert 1.19 < full.original_bytes / full.stored_bytes < 1.22
    assert widened.original_bytes / widened.stored_bytes > 2.3


@CODED_ON
def test_thousands_of_small_tensors(tmp_path, threads):
    state = {f"t{n}": torch.randn(1 + 37 * n % 20_000, device="cuda").bfloat16() for n in range(2000)}
    mt.async_save(state, tmp_path, "step-1.pt", threads=threads).result()
    assert equal(mt.load(tmp_path), state)


@pytest.mark.filterwarnings("ignore")
def test_lightning_loads_what_its_plug_in_saved_from_the_gpu(cli, tmp_path):
    lightning = pytest.importorskip("lightning")
    from milepost.torch.lightning import CheckpointIO

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2000, 2000)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-2, momentum=0.5)

    saves = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "raw", monitor="loss")
    options = {"logger": False, "enable_progress_bar": False, "plugins": CheckpointIO(tmp_path / "store")}
    trainer = lightning.Trainer(accelerator="gpu", devices=1, max_epochs=3, callbacks=[saves], **options)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(normal(4, 2000), 4))
    assert Model.load_from_checkpoint(saves.best_model_path).layer.weight.cpu().equal(model.layer.weight.cpu())
    [archive] = cli("list", tmp_path / "store")
    assert (archive["step"], archive["verified"]) == (3, True) and archive["metrics"]["loss"]


def test_the_fsdp2_example_trains_and_resumes(cli, tmp_path):
    script = f"""
import torch.distributed as dist, fsdp2
dist.init_process_group("nccl", "file://{tmp_path}/rendezvous", rank=0, world_size=1)
fsdp2.train("{tmp_path}/store", 4, 2, "cuda")
resumed, straight = (fsdp2.train("{tmp_path}/" + store, 6, 2, "cuda")[0] for store in ("store", "other"))
assert all(a.to_local().equal(b.to_local()) for a, b in zip(resumed.parameters(), straight.parameters()))
dist.destroy_process_group()
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=Path(__file__).parents[2] / "examples", check=True)
    assert [a["step"] for a in cli("list", tmp_path / "store")] == [2, 4, 6]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_deltas_store_only_what_has_changed(cli, tmp_path, way):
    check_saves_with_deltas(cli, tmp_path, "cuda", way)
