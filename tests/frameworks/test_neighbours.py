"""Saves without a marker, which only the saves around them show to be cut short."""

import os
import time

import pytest

from milepost.inventory.source import SourceScanner
from milepost.policy.source import Source
from support import saves

pytestmark = pytest.mark.slow


def write_steps(directory, *steps):
    """Each is the letters of its files, and a `!` for one that is cut short."""
    for number, letters in enumerate(steps, 1):
        for letter in letters:
            saves.write(
                directory, f"step-{number}/{letter}.safetensors", b"" if letter == "!" else saves.tensors(number)
            )


def unfinished(directory, settle="0s"):
    spec = Source.model_validate({"path": str(directory), "settle": settle})
    return {found.step: found.reason for found in SourceScanner(directory, spec).scan([], [], time.time()).unfinished}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (("mo", "m", "mo"), {2}),
        (("m", "mo"), {1}),
        (("mo", "m", "!"), {2, 3}),
        (("mo", "!", "m"), {2, 3}),
        (("moe", "mo", "m"), {2, 3}),
        (("mo", "m", "m"), set()),  # The trainer writes fewer files from now on,
        (("m", "m", "mo", "mo"), set()),  # or more,
        (("m", "mx", "m", "m"), set()),  # or an export was added to one.
    ],
)
def test_a_numbered_directory_is_compared_with_its_neighbours(tmp_path, steps, expected):
    write_steps(tmp_path, *steps)
    assert unfinished(tmp_path).keys() == expected


def test_a_save_that_is_under_way_does_not_show_the_one_before_it_to_be_complete(tmp_path):
    write_steps(tmp_path, "mo", "m", "m")
    for path in tmp_path.glob("step-[12]/**/"):
        for entry in (*path.iterdir(), path):
            os.utime(entry, (1000, 1000))
    assert unfinished(tmp_path, "1h") == dict.fromkeys((2, 3), "it lacks o.safetensors, which step-1 has")


def test_a_cut_save_that_a_later_save_follows_stays_out_of_retention_until_it_is_archived_by_hand(run):
    write_steps(run.source, "mo", "m", "mo")
    run.policy(keep={"last": 1}, fast={"last": 2})
    assert "step-2 is not being archived: it lacks o.safetensors" in run.sync()["warnings"][0]
    assert run.steps("fast") == [1, 3] and run.raw_steps() == [2, 3]
    run.cli("archive", run.source / "step-2", run.root / "fast")
    assert run.sync()["warnings"] == [] and run.steps("fast") == [2, 3]


@pytest.mark.parametrize(
    ("ranks", "strategy", "expected"),
    [
        ((2, 1), None, {2: "it has 1 of the 2 random_states_*.pkl that checkpoint_1 has"}),
        ((2, 1, 2), None, {2: "it has 1 of the 2 random_states_*.pkl that checkpoint_1 has"}),
        ((2, 1, 1), None, {}),
        ((2, 1), "fsdp", {}),  # Its one shard shows that the job has shrunk.
    ],
)
def test_accelerate_has_as_many_ranks_as_its_neighbours(tmp_path, ranks, strategy, expected):
    for step, count in enumerate(ranks, 1):
        for path, content in saves.accelerate(step, count, strategy):
            for rank in range(count if path.endswith(".distcp") else 1):
                saves.write(tmp_path, path.replace("__0_", f"__{rank}_"), content)
    assert unfinished(tmp_path) == expected
