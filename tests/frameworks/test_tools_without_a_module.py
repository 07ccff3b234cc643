"""Real tools that have no module are killed in a save, lose their directory, and resume by themselves."""

import json
import shutil
from typing import NamedTuple

import pytest

from support import trainer_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("other-tools")]


class Case(NamedTuple):
    trainer: str
    """A function of `support.other_trainers`."""
    torn: str
    """A glob for the file that the save of step 6 is killed in."""
    size: int
    """The size that this file cannot pass. The save's earlier files must be smaller."""
    final: str
    numbers: tuple[int, int] = (4, 8)
    """The numbers that the tool gives to its saves of steps 4 and 8."""
    is_deterministic: bool = True


CASES = {
    "fvcore": Case("with_fvcore", "model_0000005.pth", 30_000, "model_final.pth", numbers=(3, 7)),
    "ignite": Case("with_ignite", "tmp*", 30_000, "final.pt"),
    "keras": Case("with_keras", "model-03.keras", 30_000, "final.keras", numbers=(2, 4)),
    "keras_with_a_backup": Case("keras_with_a_backup", "latest.weights.h5", 30_000, "final.keras", numbers=(2, 4)),
    # Stable-Baselines3 saves neither the game in progress nor its random generators.
    "stable_baselines_in_the_model": Case(
        "with_stable_baselines", "rl_model_6_steps.zip", 10_000, "final_model.zip", is_deterministic=False
    ),
    "stable_baselines_in_the_buffer": Case(
        "with_stable_baselines", "rl_model_replay_buffer_6_steps.pkl", 99_000, "final_model.zip", is_deterministic=False
    ),
}


class Attempt(NamedTuple):
    start: tuple[int, str]
    """The step that the tool went on from, and a digest of the state that it had loaded."""
    states: dict[int, str]
    """A digest of the state at each later step."""


@pytest.fixture(scope="module")
def other_trainers():
    with trainer_server.start("other_trainers.py") as server:
        yield server


@pytest.fixture
def train(run, other_trainers):
    """Trains in the source with a sync after each save, or with `alone` in a new directory and without Milepost."""
    run.policy(keep={"last": 1}, source={"layout": "auto"}, tier={"last": 1})

    def train(trainer, steps, die_at=None, alone=False):
        report, directory = run.root / "report", run.root / "alone" if alone else run.source
        directory.mkdir(exist_ok=True)
        request = {"directory": str(directory), "report": str(report), "steps": steps, "die_at": die_at}
        trainer_server.train(other_trainers, trainer, 1, request | ({} if alone else {"policy": str(run.file)}))
        (_, *start), *reached = map(json.loads, report.read_text().splitlines())
        report.unlink()
        return Attempt(tuple(start), {step: digest for _, step, digest in reached})

    return train


@pytest.mark.parametrize("name", CASES)
def test_a_tool_resumes_after_a_kill_and_after_losing_the_volume(cli, run, train, name):
    case = CASES[name]
    assert run("resume")["step"] is None
    killed = train(case.trainer, 8, die_at=(6, case.size))
    [torn] = run.source.glob(case.torn)
    assert 0 < torn.stat().st_size <= case.size

    run.sync()
    assert run("resume")["step"] == case.numbers[0]
    second = train(case.trainer, 8)
    assert second.start == (4, killed.states[4])
    # Ignite's temporary file stays behind, and Milepost names it as left out.
    left_out = [f"not archived: {torn.name}"] if name == "ignite" else []
    assert [warning.partition(" (")[0] for warning in run.sync()["warnings"]] == left_out
    assert [a["step"] for a in cli("list", run.root / "tier") if a["name"] != case.final] == [case.numbers[1]]

    final = (run.source / case.final).read_bytes()
    shutil.rmtree(run.source)
    assert run("resume")["step"] == case.numbers[1]
    assert (run.source / case.final).read_bytes() == final
    third = train(case.trainer, 10)
    assert third.start == (8, second.states[8])

    if case.is_deterministic:
        assert killed.states | second.states | third.states == train(case.trainer, 10, alone=True).states


@pytest.mark.parametrize("name", CASES)
def test_a_torn_save_does_not_displace_the_only_archive(run, train, name):
    case = CASES[name]
    killed = train(case.trainer, 8, die_at=(6, case.size))
    run.sync()
    shutil.rmtree(run.source)
    assert run("resume")["step"] == case.numbers[0]
    assert train(case.trainer, 6).start == (4, killed.states[4])


def test_a_kill_between_two_overwritten_files_does_not_mix_two_saves(run, train):
    """Keras has written the weights of epoch 3, but its metadata says epoch 2. From that pair it repeats an epoch."""
    killed = train("keras_with_a_backup", 8, die_at=(6, "training_metadata.json"))
    run.sync()
    run("resume")
    assert train("keras_with_a_backup", 8).start == (4, killed.states[4])
