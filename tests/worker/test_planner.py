"""The rules and the timelines, without storage."""

import pytest

from milepost.archive.contents import Contents, Copy
from milepost.archive.manifest import Checkpoint, Part, new_manifest
from milepost.planner import history
from milepost.planner.inventory import Inventory, Raw, SourceState, TierState
from milepost.planner.plan import make_plan
from milepost.planner.retention import select
from milepost.policy.keep import Keep
from milepost.policy.models import PolicySpec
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
    return history.place(new, archived, {c.id: {c.saved_at} for c in new})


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


def test_a_checkpoint_that_is_copied_back_or_added_to_starts_no_timeline():
    archived = place([saved(100), saved(200)], [])
    assert timelines([saved(100, at=900, sample=archived[0].sample)], archived) == {100: 1}
    assert timelines([saved(100, sample="other", original_bytes=2)], archived) == {100: 1}


def plan(source_keep, raws, now=0, spec=None, **tiers):
    """Each tier is its keep rules and its copies, as {step: "zstd", "ans" or "unverified"}."""

    def copy(step, state):
        sizes = {"packs": 1, "pack_bytes": 1, "index_bytes": 1, "index_sha256": ""}
        part = Part(key="0" * 16, algorithm="ans" if state == "ans" else "zstd", **sizes)
        return Copy(new_manifest(saved(step), [part], "cpu"), None if state == "unverified" else 1)

    states = {
        name: TierState(Contents({saved(s).id: copy(s, v) for s, v in held.items()}))
        for name, (_, held) in tiers.items()
    }
    listed = [{"name": name, "path": name, **({"keep": rules} if rules else {})} for name, (rules, _) in tiers.items()]
    policy = PolicySpec.model_validate(
        {"source": {"path": "run"} | ({"keep": source_keep} if source_keep else {}), "tiers": listed, **(spec or {})}
    )
    result = make_plan(policy, Inventory(SourceState([Raw(saved(step), None) for step in raws]), states), now)
    return [action.describe() + " later" * (not action.ready) for action in result.actions]


def test_old_copies_stay_until_the_new_ones_land():
    assert plan(None, [3, 4], fast=({"last": 2}, {1: "zstd", 2: "zstd"})) == [
        "archive step-4 to fast",
        "archive step-3 to fast",
        "prune step-1 from fast later",
        "prune step-2 from fast later",
    ]
    assert plan(None, [3, 4], fast=({"last": 2}, {1: "zstd", 2: "zstd", 4: "zstd"}))[0] == "prune step-1 from fast"


def test_nothing_goes_on_the_word_of_a_copy_that_was_not_read_back():
    assert plan(
        {"last": 1}, [1, 2], fast=({"last": 1}, {1: "zstd", 2: "zstd"}), slow=(None, {1: "unverified", 2: "zstd"})
    ) == [
        "verify step-1 in slow",
        "delete step-1 from the source later",
        "prune step-1 from fast later",
    ]


def test_raw_checkpoints_that_no_tier_wants_stay_until_a_newer_one_is_safe():
    assert plan({"last": 1}, [1, 2, 3], fast=({"last": 1}, {})) == [
        "archive step-3 to fast",
        "delete step-1 from the source later",
        "delete step-2 from the source later",
    ]


def test_the_latest_stays_when_within_has_expired_everything():
    assert plan(None, [], now=1e9, fast=({"within": "1h"}, {1: "zstd", 2: "zstd"})) == ["prune step-1 from fast"]


def test_ans_never_justifies_deleting_the_last_copy_that_a_cpu_can_read():
    assert plan({"last": 1}, [1, 2], fast=(None, {1: "ans", 2: "ans"})) == []
    assert plan(None, [], fast=({"last": 1}, {1: "zstd", 2: "zstd", 3: "ans"})) == ["prune step-1 from fast"]
    both = {"fast": (None, {1: "ans", 2: "ans"}), "slow": (None, {1: "zstd", 2: "zstd"})}
    assert plan({"last": 1}, [1, 2], **both) == ["delete step-1 from the source"]


def test_prune_false_and_suspend():
    state = {"fast": ({"last": 1}, {1: "zstd", 2: "zstd"})}
    assert plan({"last": 1}, [2, 3], spec={"prune": False}, **state) == ["archive step-3 to fast"]
    assert plan({"last": 1}, [2, 3], spec={"suspend": True}, **state) == []
