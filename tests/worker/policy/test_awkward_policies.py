"""Policies as people and templates really write them."""

import os
from pathlib import Path

import pytest

from milepost.errors import Invalid
from milepost.policy.loading import load_policy
from support.files import save_weights

LAST = {"last": 1}


def test_a_rule_without_a_value_stops_pruning_there_and_is_named(run):
    run.policy(LAST, near=LAST, far={"last": 1, "everySteps": None})
    for step in (1000, 1100):
        run.save(step)
        [warning] = run.sync()["warnings"]
    assert "nothing is deleted from far or the source, since spec.tiers[1].keep.everySteps has no value" in warning
    assert run.steps("far") == [1000, 1100] and run.steps("near") == [1100] and run.raw_steps() == [1000, 1100]


def test_an_undo_without_a_value_stops_pruning_too(run):
    run.policy(far={"path": "far", "keep": LAST, "undo": None})
    for step in (1, 2):
        run.save(step)
        assert "spec.tiers[0].undo has no value" in run.sync()["warnings"][0]
    assert run.steps("far") == [1, 2]


@pytest.mark.parametrize(("text", "step"), [("0001000", 1000), ("0000089", 89), ("1_000", 1000), ("00", 0)])
def test_zeros_in_front_do_not_make_a_number_octal(run, text, step):
    run.policy(spec={"restore": {"rollback": {"id": "a", "step": 777}}}, far=None)
    run.file.write_text(run.file.read_text().replace("777", text))
    assert load_policy(run.file).spec.restore.rollback.step == step


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("opening", ["[", "{a: "])
def test_deep_nesting_is_an_error(run, depth, opening):
    run.policy(far=None)
    run.file.write_text(f"{run.file.read_text()}  prune: {opening * depth}{']}'[opening != '['] * depth}\n")
    with pytest.raises(Invalid, match=r"nested too deeply|valid boolean"):
        load_policy(run.file)


def test_a_policy_from_a_pipe_gets_the_same_advice_as_a_file():
    reader, writer = os.pipe()
    os.write(writer, b"pattern: {step}.pt\n")
    os.close(writer)
    with open(reader), pytest.raises(Invalid, match="put a pattern that starts with"):
        load_policy(Path(f"/dev/fd/{reader}"))


@pytest.mark.parametrize("space", [" ", "\u3000", "\xa0", "\u202f", "\u200d"])
def test_names_may_have_any_space(run, space):
    run.policy(source={"runs": "*"}, far={"path": f"my{space}tier"})
    for name in (f"my{space}step-1.safetensors", f"final{space}model.safetensors"):
        save_weights(run.source / f"trial{space}1" / name, seed=len(name))
    result = run.sync()
    assert result["warnings"] == [] and [action["run"] for action in result["actions"]] == [f"trial{space}1"] * 2
    assert f"my{space}step-1" in run.cli.attempt("list", run.root / f"my{space}tier/trial{space}1").out
