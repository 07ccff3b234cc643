"""`restore --include` and `--tensors`, of what torch itself has written."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import milepost.torch as mt
from milepost.stores.directory import DirectoryStore
from support.files import flip_bit, packs, snapshot
from support.states import normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def awkward():
    flat = normal(6000)
    views = {"first": flat[:2000].view(40, 50), "turned": flat[2000:].view(80, 50).t(), "every other": flat[1::2]}
    kinds = {str(kind): normal(300).to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool)}
    return views | kinds | {"tied": flat.view(-1), "scalar": torch.tensor(3.0), "empty": torch.empty(0, 4)}


def assert_holds(file, expected):
    def bits(tensor):
        return tensor.dtype, tensor.shape, tensor.contiguous().reshape(-1).view(torch.uint8).tolist()

    found = load_file(file)
    assert {name: bits(tensor) for name, tensor in found.items()} == {n: bits(t) for n, t in expected.items()}


@pytest.fixture
def fetched(monkeypatch):
    sizes, reading = [], DirectoryStore.reading
    monkeypatch.setattr(DirectoryStore, "reading", lambda *arguments: sizes.append(arguments[3]) or reading(*arguments))
    return sizes


@pytest.fixture
def trainer(cli, tmp_path):
    root = tmp_path / "step-1"
    (root / "tokenizer/empty").mkdir(parents=True)
    (root / "config [1].json").write_text("{}")
    (root / "tokenizer/vocabulary").touch(0o600)
    (root / "tokenizer/link").symlink_to("vocabulary")
    save_file({"model.a": normal(1_000_000), "head.b": normal(9)}, root / "model.safetensors")
    torch.save({"state": [normal(3_000_000, seed=1 + n) for n in range(8)]}, root / "optimizer.pt")
    return root, cli("archive", root, tmp_path / "store")["storedBytes"]


def test_included_files_come_back_exactly_and_nothing_else_is_fetched(cli, tmp_path, trainer, fetched):
    root, stored = trainer
    options = "--include=*.safetensors", "--include=config [1].json", "--include=./tokenizer/"
    assert not cli("restore", tmp_path / "store", tmp_path / "out", *options)["alreadyThere"]
    assert sum(fetched) < stored / 20
    assert snapshot(tmp_path / "out/step-1") == {k: v for k, v in snapshot(root).items() if k != "optimizer.pt"}
    assert cli("restore", tmp_path / "store", tmp_path / "out", *options)["alreadyThere"]
    cli.attempt("restore", tmp_path / "store", tmp_path / "out", options[0]).fails_with("is not this part")
    assert os.listdir(tmp_path / "out") == ["step-1"]


def test_tensors_and_other_files_together(cli, tmp_path, trainer, fetched):
    root, stored = trainer
    cli("restore", tmp_path / "store", tmp_path / "out", "--tensors=model.*", "--include=*.json")
    assert sorted(os.listdir(tmp_path / "out/step-1")) == ["config [1].json", "model.safetensors"]
    assert torch.equal(*(load_file(d / "model.safetensors")["model.a"] for d in (root, tmp_path / "out/step-1")))
    assert sum(fetched) < stored / 6


def test_what_cannot_be_given_is_said_and_leaves_nothing(cli, tmp_path, trainer):
    def restore(*options):
        return cli.attempt("restore", tmp_path / "store", tmp_path / "out", *options)

    restore("--include=*.bin").fails_with("no file like '*.bin'", "optimizer.pt")
    restore("--tensors=modle.*").fails_with("no tensor like", "head.*, model.*, state.*")
    for pack in packs(tmp_path / "store"):
        flip_bit(pack, 100)
    restore("--include=*").fails_with("is damaged")
    (tmp_path / "step-2").mkdir()
    for rank in range(2):
        torch.save(
            {"w": normal(5), "z": normal(5).to(torch.complex128), "c": normal(4).cfloat().conj()},
            tmp_path / f"step-2/{rank}.pt",
        )
    cli("archive", tmp_path / "step-2", tmp_path / "store")
    restore("--tensors=w").fails_with("in both 0.pt and 1.pt", "--include", code=2)
    for name in "zc":
        restore(f"--tensors={name}", "--include=0.pt").fails_with("safetensors cannot hold")
    assert os.listdir(tmp_path / "out") == []
    assert restore("--tensors=w", "--include=1.pt").code == 0


@pytest.mark.parametrize("writer", ["torch.save", "mt.save", "dcp", "dcp as safetensors", "StorageWriter"])
def test_views_and_every_kind_of_tensor(cli, tmp_path, writer):
    state, store = {"model": awkward(), "optimizer": {"moment": normal(100)}, "step": 1}, tmp_path / "store"
    if writer == "mt.save":
        mt.save(state, store, "step-1.pt")
    elif writer == "StorageWriter":
        dcp.save(state, storage_writer=mt.StorageWriter(store, "step-1"))
    elif writer == "torch.save":
        torch.save(state, path := tmp_path / "step-1.pt")
        cli("archive", path, store)
    else:
        form = SerializationFormat.TORCH_SAVE if writer == "dcp" else SerializationFormat.SAFETENSORS
        if writer != "dcp":
            state["model"] = {name: tensor.contiguous().clone() for name, tensor in state["model"].items()}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path := tmp_path / "step-1", serialization_format=form))
        cli("archive", path, store)
    cli("restore", store, tmp_path / "out", "--tensors=model.*")
    [file] = (tmp_path / "out").rglob("*.safetensors")
    assert_holds(file, {f"model.{name}": tensor for name, tensor in state["model"].items()})


class Sharding(DefaultSavePlanner):
    """Gives DCP's writer the chunks that tensor-parallel ranks would."""

    corners = {"rows": [(0, 0), (40, 0)], "tiles": [(0, 0), (0, 50), (40, 0), (40, 50)]}

    def create_local_plan(self):
        items = []
        for name, whole in self.state_dict.items():
            for corner in map(torch.Size, self.corners[name]):
                index = MetadataIndex(name, corner)
                chunk = ChunkStorageMetadata(corner, self._chunk(index).shape)
                data = TensorWriteData(chunk, TensorProperties.create_from_tensor(whole), whole.shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items, planner_data=self.mappings)

    def resolve_data(self, item):
        return self._chunk(item.index)

    def _chunk(self, index):
        row, column = index.offset
        return self.state_dict[index.fqn][row : row + 40, column : None if index.fqn == "rows" else column + 50]


def test_the_chunks_of_a_sharded_checkpoint_are_joined(cli, tmp_path):
    state = {"rows": normal(70, 90), "tiles": normal(70, 90).bfloat16()}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "step-1", thread_count=3), planner=Sharding())
    cli("archive", tmp_path / "step-1", tmp_path / "store")
    cli("restore", tmp_path / "store", tmp_path / "out", "--tensors=*")
    assert_holds(tmp_path / "out/step-1/model.safetensors", state)


def test_no_tensor_is_left_out_without_a_word(cli, tmp_path):
    shared, marked = normal(5), normal(6)
    marked.is_special = True
    state = {"ema": {"frozen": shared}, "model": {"frozen": shared, "marked": marked}}
    state["itself"] = state
    torch.save(state, tmp_path / "step-1.pt")
    cli("archive", tmp_path / "step-1.pt", tmp_path / "store")
    cli("restore", tmp_path / "store", tmp_path / "out", "--tensors=model.*")
    assert_holds(tmp_path / "out/step-1.safetensors", {"model.frozen": shared, "model.marked": marked})

    torch.save(state, tmp_path / "step-2.pt", _use_new_zipfile_serialization=False)
    cli("archive", tmp_path / "step-2.pt", tmp_path / "store")
    cli.attempt("restore", tmp_path / "store", tmp_path / "out", "--tensors=*").fails_with("legacy")
