import argparse
import os
import pickletools
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import wait

import pytest
import torch
import torch.distributed.checkpoint as dcp

import milepost.torch as mt
from milepost.archive.read.reader import Archive
from milepost.errors import Corrupt, Invalid, Unavailable
from milepost.format.file_tree import scan
from milepost.repository.catalog import Catalog
from milepost.stores.directory import DirectoryStore
from milepost.tensorfiles.image import torch_zip
from milepost.torch.options import Options
from milepost.torch.pickling import pickled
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

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def manifests(store):
    return [copy.manifest for copy in Catalog(DirectoryStore(store)).scan().copies.values()]


def test_everything_that_torch_saves_comes_back(cli, store):
    saved = mt.save(full_state(), store, name="step-1000.pt")
    [listed] = cli("list", store)
    assert (listed["id"], listed["step"], listed["storedBytes"]) == (saved.id, 1000, saved.stored_bytes)
    assert saved.stored_bytes < 0.85 * saved.original_bytes
    found = mt.load(store)
    assert_same(found, full_state())
    assert_still_shared(found)


def test_masters_and_tied_weights_are_stored_once(cli, tmp_path):
    mt.save(mixed_state(), tmp_path, "step-1.pt")
    dcp.save(mixed_state(), storage_writer=mt.StorageWriter(tmp_path, "step-2"))
    for step in (1, 2):
        check_stored_once(cli("inspect", tmp_path, "--step", step))
    assert_same(mt.load(tmp_path, "step-1.pt"), mixed_state())
    for key, expected in mixed_state().items():  # The masters too can be loaded without their weights.
        dcp.load(found := {key: blank(expected)}, storage_reader=mt.StorageReader(tmp_path))
        assert_same(found[key], expected)


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_bare_tensors_and_states_without_any(tmp_path):
    quantized = torch.quantize_per_channel(normal(4, 500), torch.ones(4) / 100, torch.zeros(4), 0, torch.qint8)
    for state in (quantized, normal(5000), torch.empty(0)):
        mt.save(state, tmp_path, "only.pt")
        assert torch.equal(mt.load(tmp_path), state)
    mt.save(None, tmp_path, "only.pt")
    assert mt.load(tmp_path) is None


def test_restored_files_are_ordinary_and_known_again(cli, tmp_path):
    store = tmp_path / "store"
    mt.save(full_state(), store, "step-1.pt")
    dcp.save(dense_state(), storage_writer=mt.StorageWriter(store, "step-2"))
    for manifest in manifests(store):
        cli("restore", store, tmp_path, "--name", name := manifest.checkpoint.name, "--device", "cpu", "--threads", 1)
        tree = scan(tmp_path / name)
        assert tree.fingerprints == manifest.checkpoint.fingerprints
        assert cli("archive", tmp_path / name, store, "--device", "cpu")["alreadyThere"]
        indexes = Archive(DirectoryStore(store), manifest).indexes
        ours = {e.name: e[:3] for index in indexes for extents in index.extents for e in extents}
        parsed = {e.name: e[:3] for file in tree.parsed.values() for e in file.extents}
        assert all(ours[name] == parsed[name] for name in ("model.half", "dtypes.float8_e5m2", "on_cpu.moment"))
    check_without_milepost(tmp_path / "step-1.pt", tmp_path / "step-2")


def test_a_file_beyond_four_gibibytes(tmp_path):
    """The holes are left as holes of a sparse file."""
    state = [torch.empty((1 << 32) + 5, dtype=torch.uint8), torch.arange(9)]
    image, _ = torch_zip(pickled(state).data, [state[0].nbytes, state[1].numpy().tobytes()])
    with (tmp_path / "large.pt").open("wb") as file:
        for offset, position, length in image.known_ranges():
            os.pwrite(file.fileno(), image.known[position : position + length], offset)
    large, small = torch.load(tmp_path / "large.pt", mmap=True)
    assert large.shape == state[0].shape and small.tolist() == list(range(9))
    assert zipfile.ZipFile(tmp_path / "large.pt").read("archive/data/1") == state[1].numpy().tobytes()


@pytest.mark.parametrize("zipped", [True, False])
def test_what_a_worker_archived_loads(cli, tmp_path, zipped):
    state = full_state() if zipped else {"weight": normal(1200, 1000), "step": 3}
    (tmp_path / "step-3").mkdir()
    torch.save(state, tmp_path / "step-3/model.pt", _use_new_zipfile_serialization=zipped)
    for path in ("step-3/model.pt", "step-3"):
        cli("archive", tmp_path / path, tmp_path / "store", "--device", "cpu", "--threads", 1)
    assert_same(mt.load(tmp_path / "store", "model.pt"), state)
    assert_same(mt.load(tmp_path / "store", "step-3", path="model.pt"), state)
    with pytest.raises(Invalid, match=r"is a directory; give a path: model\.pt"):
        mt.load(tmp_path / "store", "step-3")


def test_the_pickle_names_the_same_things_as_torchs_own(tmp_path):
    state = full_state() | {"tracked": normal(3).requires_grad_(), "annotated": normal(3)}
    state["annotated"].note = 1
    torch.save(state, tmp_path / "own.pt")
    own = zipfile.ZipFile(tmp_path / "own.pt").read("own/data.pkl")
    assert values_in(pickled(state).data) == values_in(own)


def values_in(data):
    """A pickle's opcodes and their arguments, whichever of its strings and classes it refers back to."""
    memo, values = {}, []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT"):
            memo[argument] = values[-1]
        else:
            values.append(memo[argument] if opcode.name.endswith("GET") else (opcode.name, argument))
    return values


def test_map_location(tmp_path):
    mt.save({"weight": normal(500)}, tmp_path, "step-1.pt")
    for location in ("meta", torch.device("meta"), {"cpu": "meta"}):
        assert mt.load(tmp_path, map_location=location)["weight"].is_meta
    seen = []
    assert_same(mt.load(tmp_path, None, lambda storage, where: seen.append(where) or storage), {"weight": normal(500)})
    assert seen == ["cpu"]


def test_only_weights_are_loaded_unless_the_caller_says_so(tmp_path):
    mt.save({"arguments": argparse.Namespace(lr=1)}, tmp_path, "step-1.pt")
    with pytest.raises(Invalid, match=r"^step-1.pt holds more than weights: [^\n]*argparse.Namespace[^\n]*$"):
        mt.load(tmp_path)
    assert mt.load(tmp_path, weights_only=False)["arguments"].lr == 1
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert mt.load(tmp_path)["arguments"].lr == 1


def test_saving_a_step_again_starts_a_timeline_and_loses_nothing(cli, tmp_path):
    assert mt.latest(tmp_path / "new") is None
    weights = normal(100_000)
    for step in (10, 20, 30):
        mt.async_save(weights, tmp_path, f"step-{step}.pt")
    assert mt.latest(tmp_path) == "step-30.pt"
    weights[77_777] += 1
    again = mt.save(weights, tmp_path, "step-20.pt")
    listed = cli("list", tmp_path)
    assert [(a["step"], a["timeline"]) for a in listed] == [(10, 1), (20, 1), (30, 1), (20, 2)]
    assert mt.latest(tmp_path) == "step-20.pt" and listed[-1]["id"] == again.id
    assert torch.equal(mt.load(tmp_path, "step-20.pt"), weights)
    twenties = [m.checkpoint for m in manifests(tmp_path) if m.checkpoint.step == 20]
    assert all(getattr(twenties[0], fact) != getattr(twenties[1], fact) for fact in ("id", "sample", "inode_digest"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a/b"}, "cannot be the name of a file"),
        ({"name": 7}, "cannot be the name of a file"),
        ({"store": "ftp://bucket"}, "a store is a directory or s3://"),
        ({"store": None}, "a store is a directory or s3://"),
        ({"state": {"f": lambda: 0}}, "cannot be pickled"),
        ({"state": [t := torch.ones(2), t.view(torch.int32)]}, "one storage as both"),
        ({"threads": 0}, "threads must be"),
        ({"gpu_memory": "8GB"}, "whole number of bytes"),
        ({"optimizer": torch.nn.Linear(1, 1)}, "must be a torch optimizer"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(Invalid, match=message):
        mt.async_save(**{"state": {}, "store": tmp_path / "store", "name": "step-1.pt"} | arguments)
    assert not os.listdir(tmp_path)


def test_what_cannot_be_loaded_says_why(cli, tmp_path):
    store = tmp_path / "store"
    with pytest.raises(mt.NotFound, match="no Milepost store"):
        mt.load(store)
    mt.save(normal(100_000), store, "step-1.pt")
    with pytest.raises(mt.NotFound, match=r"named step-2\.pt; its newest are step-1\.pt"):
        mt.load(store, "step-2.pt")
    flip_bit(max(packs(store), key=os.path.getsize))
    with pytest.raises(Corrupt, match=r"step-1\.pt in .* is damaged"):
        mt.load(store)
    assert cli("list", store)[0]["damaged"]
    (tmp_path / "step-5.txt").write_text("no tensors")
    cli("archive", tmp_path / "step-5.txt", store, "--device", "cpu")
    with pytest.raises(Invalid, match=r"not written by torch\.save"):
        mt.load(store)
    torch.save(normal(5000), tmp_path / "cut.pt")
    os.truncate(tmp_path / "cut.pt", 10_000)
    cli("archive", tmp_path / "cut.pt", store, "--device", "cpu")
    with pytest.raises(Corrupt, match=r"cut\.pt is not whole"):
        mt.load(store, "cut.pt")
    assert [archive["name"] for archive in cli("list", store) if archive["damaged"]] == ["step-1.pt"]


def test_the_state_may_change_once_async_save_returns(tmp_path, gate):
    state = full_state()
    optimizer = torch.optim.SGD([state["parameter"]], 1.0)
    saving = mt.async_save(state, tmp_path, "step-1.pt", optimizer=optimizer)
    state["model"]["weight"].zero_()
    state["on_cpu"]["step"] += 1
    state["settings"]["lr"] = 0
    state["parameter"].sum().backward()
    optimizer.step()
    assert not saving.done() and not saving.cancel()
    gate.opened.set()
    assert saving.result().step == 1
    assert_same(mt.load(tmp_path), full_state())


@pytest.mark.parametrize("width", [10, 2200])
def test_tensors_inside_other_objects_are_copied_too(tmp_path, gate, width):
    state = {"layer": torch.nn.Linear(width, width), "in_sight": normal(5000)}
    expected = {"weight": state["layer"].weight.detach().clone(), "in_sight": normal(5000)}
    mt.async_save(state, tmp_path, "step-1.pt")
    state["layer"].weight.detach().zero_()
    state["in_sight"].zero_()
    gate.opened.set()
    found = mt.load(tmp_path, weights_only=False)
    assert_same({"weight": found["layer"].weight.detach(), "in_sight": found["in_sight"]}, expected)


def test_a_save_waits_for_the_one_before(tmp_path, gate):
    first, was_done = mt.async_save(normal(5000), tmp_path, "step-1.pt"), []

    def save_again():
        second = mt.async_save(normal(5000), tmp_path, "step-2.pt")
        was_done.append(bool(manifests(tmp_path)))
        second.result()

    (thread := threading.Thread(target=save_again)).start()
    thread.join(0.2)
    gate.opened.set()
    thread.join()
    assert was_done == [True] and first.result().name == "step-1.pt"


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_failure_reaches_the_caller_once_and_leaves_nothing(tmp_path, gate, is_seen):
    gate.error = Unavailable("the disk is full")
    gate.opened.set()
    saving = mt.async_save(normal(5000), tmp_path, "step-1.pt")
    wait([saving])
    gate.error = None
    with pytest.raises(Unavailable, match="the disk is full" if is_seen else r"the save of step-1\.pt failed.*is full"):
        saving.result() if is_seen else mt.save(normal(5000), tmp_path, "step-2.pt")
    assert not packs(tmp_path) and mt.latest(tmp_path) is None
    assert mt.save(normal(5000), tmp_path, "step-3.pt").step == 3


def test_exit_waits_and_fails_if_the_save_does(cli, tmp_path):
    script = f"""
import multiprocessing, time, torch, torch.distributed.checkpoint as dcp, milepost.torch as mt
from milepost.stores.directory import DirectoryStore

state, store, writing = {{"weight": torch.ones(5000)}}, "{tmp_path}/store", DirectoryStore.writing
DirectoryStore.writing = lambda *arguments: time.sleep(0.1) or writing(*arguments)
mt.save(state, store, "step-1.pt")
for start in (
    lambda: mt.async_save(state, store, "step-2.pt"),
    lambda: dcp.async_save(state, storage_writer=mt.StorageWriter(store, "step-3")),
):
    (child := multiprocessing.get_context("fork").Process(target=start)).start()
    child.join()
mt.async_save(state, "{tmp_path}/file/store", "step-4.pt")
"""
    (tmp_path / "file").touch()
    ended = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True)
    assert cli.names(tmp_path / "store") == ["step-1.pt", "step-2.pt", "step-3"]
    assert ended.returncode == 1 and ended.stderr.count("\n") == 1
    assert ended.stderr.startswith("error: the save of step-4.pt failed in the background: cannot")


def test_a_number_in_a_name_is_a_step_only_if_it_says_so(tmp_path):
    steps = {"model_fp16.pt": None, "val_loss=0.23.ckpt": None, "last-v1.ckpt": None, "100.pt": 100, "iter_200.pt": 200}
    assert {name: mt.save(name, tmp_path, name).step for name in steps} == steps


def test_a_step_that_a_cuda_graph_may_replay_is_not_overlapped_with():
    hooked, replayed = (torch.optim.AdamW([torch.ones(1)], capturable=flag) for flag in (False, True))
    assert Options(optimizer=[hooked, replayed]).optimizers == [hooked]


def test_saves_outlast_a_forked_child_and_the_start_of_exit(cli, tmp_path):
    script = f"""
import atexit, multiprocessing, os, sys, torch, milepost.torch as mt

state, store = torch.rand(6_000_000), "{tmp_path}/store"
mt.save(state, store, "step-1.pt", threads=2)
if not os.fork():
    sys.exit()
os.wait()
mt.save(state, store, "step-2.pt", threads=2)
child = multiprocessing.get_context("fork").Process(target=mt.async_save, args=(1, "/dev/null/store", "step-4.pt"))
child.start()
child.join()
assert child.exitcode == 1
atexit.register(mt.async_save, state, store, "step-5.pt")
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=300)
    assert cli.names(tmp_path / "store") == [f"step-{step}.pt" for step in (1, 2, 5)]
