"""`milepost.torch` saves with deltas."""

import zipfile

import pytest
import torch

import milepost.torch as mt
from milepost.errors import Invalid
from support.states import assert_same, mixed_state
from support.torch_deltas import WAYS_TO_SAVE, check_saves_with_deltas

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_only_what_has_changed_is_stored(cli, tmp_path, way):
    check_saves_with_deltas(cli, tmp_path, "cpu", way)


def test_the_restored_file_is_a_sound_zip(cli, tmp_path):
    state = mixed_state()
    for step in (1, 2):
        state["master"]["up"][0] += 1
        mt.save(state, tmp_path / "store", f"step-{step}.pt", deltas=True)
    cli("restore", tmp_path / "store", tmp_path / "out")
    assert zipfile.ZipFile(tmp_path / "out/step-2.pt").testzip() is None
    assert_same(torch.load(tmp_path / "out/step-2.pt"), state)


def test_deltas_must_be_true_or_false(tmp_path):
    with pytest.raises(Invalid, match="True or False"):
        mt.save({}, tmp_path, "step-1", deltas="no")


def test_each_rank_borrows_from_its_own_saves(tmp_path):
    shards = [{"weight": torch.randn(50_000)} for _ in range(2)]
    sizes = [
        mt.save(shard, tmp_path, f"step-{step}-rank{rank}.pt", deltas=True).stored_bytes
        for step in (1, 2)
        for rank, shard in enumerate(shards)
    ]
    assert [size < 10_000 for size in sizes] == [False, False, True, True]
