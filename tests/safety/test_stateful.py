"""Saves, rollbacks, ends, two workers, pins, outages, full disks, crashes and people's mistakes, against a model.

MILEPOST_OPERATIONS=1000000 is the long mode, and MILEPOST_SEED picks other sequences. MILEPOST_SHRINK=1
shortens one that fails. About half of the runs have deltas, and with MILEPOST_DELTAS=1 all do.
"""

import os
import re
from collections import Counter
from functools import cached_property

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.errors import FlakyFailure
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.stateful import run_state_machine_as_test

from milepost.errors import Corrupt
from milepost.format.checkpoint import Form
from milepost.planner import ending, inventory
from milepost.planner.desired_state import DesiredState
from milepost.planner.pruning import Pruning
from milepost.repository import cache, references
from milepost.repository.catalog import Catalog
from milepost.resume.source_preparation import SourcePreparation
from milepost.sync.deleter import Deleter
from support.simulation import Simulation
from support.state_machine import Machine

OPERATIONS, SEED = int(os.environ.get("MILEPOST_OPERATIONS", 200)), int(os.environ.get("MILEPOST_SEED", 0))


def explore(monkeypatch, tmp_path, operations, first_seed):
    """In batches, each with a seed of its own, so that a failure in a long run can be had again quickly."""
    simulation, counts, done = Simulation(monkeypatch), Counter(), 0
    for name in ("FEWEST_RECORDS", "BATCH"):  # so that these small stores have caches too
        monkeypatch.setattr(cache, name, 1)
    # It would mix in numbers from whichever modules are loaded, so that a seed would not give the same run twice.
    monkeypatch.setattr(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, raising=False)
    rules = settings(
        max_examples=min(9, operations // 30),  # From the tenth on, most would be near copies of each other.
        stateful_step_count=50,
        deadline=None,
        database=None,
        phases=[Phase.generate, *[Phase.shrink] * ("MILEPOST_SHRINK" in os.environ)],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    while done < operations:
        print(f"{done} operations done; MILEPOST_SEED={first_seed} begins here", flush=True)
        run_state_machine_as_test(seed(first_seed)(lambda: Machine(simulation, tmp_path, counts)), settings=rules)
        first_seed, done = first_seed + 1, sum(count for name, count in counts.items() if "(" not in name)
    print(f"{done} operations done: {dict(counts)}")


@pytest.mark.timeout(0 if "MILEPOST_OPERATIONS" in os.environ else None)
def test_nothing_is_lost_whatever_happens(monkeypatch, tmp_path):
    explore(monkeypatch, tmp_path, OPERATIONS, SEED)


def nothing(*_):
    return {}


@pytest.mark.parametrize(
    ("guards", "complaint"),
    [
        pytest.param([(Pruning, "why_held"), (Deleter, "confirm")], r"has left \w+(,| before)", id="unverified copies"),
        pytest.param(
            [(Catalog, "pinned"), (Catalog, "has_pin"), (inventory, "pins_in_force")],
            "the pinned .* has left|a pin has not reached",
            id="pins",
        ),
        pytest.param([(Pruning, "has_scan_errors")], "has left", id="aliased or lost tiers", marks=pytest.mark.long),
        pytest.param([(SourcePreparation, "move_later_saves_aside")], "a later step misleads", id="later steps"),
        pytest.param([(ending, "standing_ends")], "keeps too much|too many weights", id="ends", marks=pytest.mark.long),
        # Other guards make up for this one unless a copy fails, so it takes longer.
        pytest.param(
            [(DesiredState, "copies_wanted")], r"has left \w+ before", id="other tiers", marks=pytest.mark.long
        ),
    ],
)
def test_a_broken_guard_is_found_out(monkeypatch, tmp_path, guards, complaint):
    for owner, name in guards:
        monkeypatch.setattr(owner, name, None if isinstance(vars(owner)[name], cached_property) else nothing)
    with pytest.raises((AssertionError, FlakyFailure)) as raised:
        explore(monkeypatch, tmp_path, 5000, first_seed=0)
    # Hypothesis replays a failure, and wraps it if the replay goes another way.
    error = raised.value.exceptions[0] if raised.type is FlakyFailure else raised.value
    assert isinstance(error, AssertionError) and re.search(complaint, str(error)), error


@pytest.mark.long
@pytest.mark.parametrize(
    ("not_in", "complaint"),
    [
        (lambda _, packs: {*packs}, "has lost its data|without its data|is damaged"),
        (lambda *_: set(), "garbage is left"),
    ],
    ids=["too soon", "never"],
)
def test_shared_packs_that_are_freed_wrongly_are_found_out(monkeypatch, tmp_path, not_in, complaint):
    monkeypatch.setattr(references, "not_in", not_in)
    with pytest.raises((AssertionError, Corrupt, FlakyFailure)) as raised:
        explore(monkeypatch, tmp_path, 5000, first_seed=0)
    error = raised.value.exceptions[0] if raised.type is FlakyFailure else raised.value
    assert re.search(complaint, str(error)), error


@pytest.mark.parametrize(
    ("ignored", "complaint"),
    [
        (Form.WEIGHTS, "before its weights were safe|weights are lacking"),
        pytest.param(Form.COMPACT, "which wants it|before far had it|lacks what it wants", marks=pytest.mark.long),
    ],
)
def test_rules_that_are_ignored_are_found_out(monkeypatch, tmp_path, ignored, complaint):
    add = DesiredState.add_reduced
    monkeypatch.setattr(DesiredState, "add_reduced", lambda self, form: form == ignored or add(self, form))
    with pytest.raises((AssertionError, FlakyFailure)) as raised:
        explore(monkeypatch, tmp_path, 5000, first_seed=0)
    error = raised.value.exceptions[0] if raised.type is FlakyFailure else raised.value
    assert re.search(complaint, str(error)), error


@pytest.mark.long
def test_an_end_that_outlasts_the_next_start_is_found_out(monkeypatch, tmp_path):
    def for_ever(scanned):
        records = (record for record in inventory.annotations_in(scanned.tiers) if record.ending)
        return next((ending.End("", record.at, record.ending) for record in records), None)

    monkeypatch.setattr(ending, "recorded_end", for_ever)
    with pytest.raises((AssertionError, FlakyFailure)) as raised:
        explore(monkeypatch, tmp_path, 5000, first_seed=0)
    error = raised.value.exceptions[0] if raised.type is FlakyFailure else raised.value
    assert re.search("which wants it|lacks what it wants|weights are lacking", str(error)), error
