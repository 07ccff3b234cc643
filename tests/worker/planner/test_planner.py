"""The rules and the timelines, without storage."""

import pytest

from milepost.format.checkpoint import Checkpoint
from milepost.planner import history, placement
from milepost.planner.retention import select
from milepost.policy.keep import Keep
from milepost.units import parse_time

HOUR, START = 3600, parse_time("2026-01-30T00:00:00Z")


def saved(step, at=None, **facts):
    at = step if at is None else at
    identity = f"{abs(hash((step, at))):016x}"
    plain = {"name": f"step-{step}", "original_bytes": 1, "fingerprints": [], "witness": "", "sample": identity}
    return Checkpoint(id=identity, step=step, saved_at=at, seen_until=at, **(plain | facts))


def kept(rules, checkpoints, now=0):
    reasons = select(Keep.model_validate(rules), checkpoints, now)
    return {c.step: reasons[c.id] for c in checkpoints if c.id in reasons}


EVERY_NINE_HOURS = [saved(100 * n, START + 9 * n * HOUR) for n in range(1, 11)]  # Friday 09:00 to Monday 18:00


@pytest.mark.parametrize(
    ("rules", "steps"),
    [
        ({"last": 3}, [800, 900, 1000]),
        ({"last": 99}, list(range(100, 1001, 100))),
        ({"within": "18h"}, [800, 900, 1000]),
        ({"everySteps": 500}, [500, 1000]),
        ({"everySteps": 450}, [500, 900]),
        ({"hourly": 2}, [900, 1000]),
        ({"daily": 3}, [500, 700, 1000]),
        ({"weekly": 5}, [700, 1000]),
        ({"monthly": 2}, [500, 1000]),
    ],
)
def test_each_rule_selects_the_same_again_after_pruning(rules, steps):
    now = START + 90 * HOUR
    assert list(kept(rules, EVERY_NINE_HOURS, now)) == steps
    assert list(kept(rules, [c for c in EVERY_NINE_HOURS if c.step in steps], now)) == steps


def test_rules_form_a_union_and_each_gives_its_reason():
    losses = {1: 0.5, 2: 0.2, 3: 0.2, 4: None, 5: 0.9}
    saves = [saved(step, metrics={} if loss is None else {"loss": loss}) for step, loss in losses.items()]
    assert kept({"last": 1, "everySteps": 3, "daily": 1, "best": {"metric": "loss", "mode": "min"}}, saves) == {
        3: ["every 3 steps", "best loss (0.2)"],
        5: ["last 1", "daily (1970-01-01)"],
    }
    assert list(kept({"best": {"metric": "loss", "mode": "max", "count": 2}}, saves)) == [1, 5]
    assert len(kept({"best": {"metric": "los", "mode": "min"}}, saves)) == 5


def place(new, archived):
    return placement.place(new, archived, [], {c.id: {c.saved_at} for c in new}, archived)


def timelines(new, archived=()):
    return {c.step: c.timeline for c in place(new, archived)}


def test_saves_that_are_first_seen_together_go_by_their_steps():
    newest, older = place([saved(10000, at=1), saved(9900, at=2)], [])
    assert (newest.timeline, older.timeline) == (1, 1)
    assert timelines([saved(9900, at=2)], [newest]) == {9900: 1}


def test_going_back_starts_a_timeline_and_abandons_the_repeated_steps():
    archived = place([saved(100), saved(200), saved(300)], [])
    new = place([saved(400), saved(200, at=500), saved(250, at=600)], archived)
    assert [(c.step, c.timeline) for c in new] == [(400, 1), (200, 2), (250, 2)]
    line = history.lineage([*archived, *new], history.current_forks(new))
    assert [(c.step, c.timeline) for c in line] == [(100, 1), (200, 2), (250, 2)]
    # The worker takes the newest first, and the others must still come out the same.
    assert timelines([saved(400), saved(200, at=500)], [*archived, new[2]]) == {400: 1, 200: 2}


def test_a_clock_that_steps_back_among_saves_that_are_seen_together_starts_no_timeline():
    archived = place([saved(100), saved(200)], [])[:1]  # Step 200 was seen, and lost with its volume.
    assert timelines([saved(200, at=900), saved(300, at=500)], archived) == {200: 1, 300: 1}
    archived = place([saved(100), saved(200)], [])
    assert timelines([saved(200, at=900), saved(300, at=50)], archived) == {200: 1, 300: 1}


def test_a_checkpoint_that_is_copied_back_or_added_to_starts_no_timeline():
    archived = place([saved(100), saved(200)], [])
    assert timelines([saved(100, at=900, sample=archived[0].sample)], archived) == {100: 1}
    assert timelines([saved(100, sample="other", original_bytes=2)], archived) == {100: 1}
