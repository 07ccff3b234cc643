"""Which of a trainer's own saves is the latest, and which ones it has left behind."""

import pytest
import torch

import milepost.torch as mt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("names", "latest", "abandoned"),
    [
        ("ckpt_200 best_step100", "ckpt_200", ""),
        ("last best", "last", ""),
        ("step-300 export-step-100", "step-300", ""),
        ("step-300 final", "final", ""),
        ("model-step-3 optim-step-3 model-step-4", "model-step-4", ""),
        ("step-3-rank0 step-4-rank0 step-3-rank1", "step-4-rank0", ""),
        ("step-3-rank0 step-3-rank1 step-4-rank1 step-4-rank0", "step-4-rank0", ""),
        ("step-100 step-300 step-200", "step-200", "step-300"),
        ("pretrain-step-2000 sft-step-100 sft-step-200", "sft-step-200", "pretrain-step-2000"),
        ("step-100-a3f step-300-77d step-200-e01", "step-200-e01", "step-300-77d"),
    ],
)
def test_only_training_that_goes_back_abandons_a_save(cli, tmp_path, names, latest, abandoned):
    for number, name in enumerate(names.split()):
        mt.save({"w": torch.full([4], float(number))}, tmp_path, f"{name}.pt")
    assert mt.latest(tmp_path) == f"{latest}.pt"
    assert [a["name"].removesuffix(".pt") for a in cli("list", tmp_path) if a["abandoned"]] == abandoned.split()
