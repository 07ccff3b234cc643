"""Random rules for the three forms of a checkpoint, which change as a run saves, pins and rolls back."""

import os
import random

import pytest

from milepost.format.checkpoint import Checkpoint, Fork, Form, Rollback
from milepost.format.manifest import Part, new_manifest
from milepost.planner import history
from milepost.planner.inventory import Inventory, Raw, SourceState, TierState
from milepost.planner.plan import make_plan
from milepost.policy.models import PolicySpec
from milepost.repository.catalog import Marker
from milepost.repository.contents import Contents, Copy

PART = Part(key="0" * 16, algorithm="zstd", packs=1, pack_bytes=1, index_bytes=1, index_sha256="")


def random_spec(draw):
    def rules():
        return draw.choice([{"last": draw.randint(1, 5)}, {"everySteps": draw.choice([3, 4, 7])}])

    def tier(name):
        optional = {"keepCompact": rules(), "keepWeights": rules(), "compact": {"momentBits": draw.choice([3, 7])}}
        return {"name": name, "path": name, "keep": rules()} | {
            k: v for k, v in optional.items() if draw.random() < 0.7
        }

    source = {"path": "run"} | ({"keep": {"last": 1}} if draw.random() < 0.7 else {})
    return PolicySpec.model_validate({"source": source, "tiers": [tier("a"), tier("b")]})


class Places:
    def __init__(self):
        self.held, self.pinned, self.forks = {None: {}, "a": {}, "b": {}}, {}, []

    def everything(self):
        return [checkpoint for held in self.held.values() for checkpoint in held.values()]

    def plan(self, spec):
        def tier(name):
            copies = {id_: Copy(new_manifest(c, [PART], "cpu"), 1) for id_, c in self.held[name].items()}
            return TierState(Contents(copies, pinned=self.pinned), marker=Marker(format=2, id=name))

        rollbacks = [Rollback(forks=self.forks)] if self.forks else []
        source = SourceState([Raw(checkpoint, None) for checkpoint in self.held[None].values()], rollbacks=rollbacks)
        return make_plan(spec, Inventory(source, {name: tier(name) for name in "ab"}), 1e6)

    def sync(self, spec):
        """Returns the actions. None may come twice, which would mean that two rules undo each other's work."""
        done = []
        while actions := [action for action in self.plan(spec).actions if action.ready]:
            for action in actions:
                assert action.key not in {earlier.key for earlier in done}
                done.append(action)
                if action.deletes:
                    del self.held[action.tier][action.checkpoint.id]
                else:
                    assert action.reads[1] in self.held[action.from_tier]
                    self.held[action.tier][action.checkpoint.id] = action.checkpoint
        assert not self.plan(spec).actions
        return done


@pytest.mark.parametrize("seed", range(600 if os.environ.get("MILEPOST_LONG") else 8))
def test_a_sync_ends_and_leaves_each_save_in_the_form_that_its_rules_ask_for(seed):
    draw, places, step = random.Random(seed), Places(), 0
    spec = random_spec(draw)
    for time in range(1, 25):
        lineage = history.lineage(places.everything(), places.forks)
        if (chance := draw.random()) < 0.1 and lineage:
            step = draw.choice(lineage).step
            places.forks = [*places.forks, Fork(step=step + 1, at=time, rollback=str(time))]
        elif chance < 0.2 and lineage:
            places.pinned[draw.choice(lineage).id] = time
        elif chance < 0.3:
            spec = random_spec(draw)
        else:
            step, id_ = step + draw.randint(1, 2), f"{time:016x}"
            facts = {"original_bytes": 1, "fingerprints": [], "inode_digest": "", "sample": id_, "forks": places.forks}
            places.held[None][id_] = Checkpoint(id=id_, name=f"step-{step}", step=step, saved_at=time, **facts)
        before, lineage = places.everything(), history.lineage(places.everything(), places.forks)
        protected = {c.whole_id for c in before if c.id in places.pinned or c is lineage[-1]}
        done, after = places.sync(spec), places.everything()
        assert not any(action.kind == "compact" and action.original in protected for action in done)
        assert {c.id for c in before if c.id in protected} <= {c.id for c in after}

        best = {c.whole_id: c.form for c in sorted(before, key=lambda c: c.form)}
        for tier, form in ((tier, form) for tier in spec.tiers for form in Form if tier.rules[form.rule]):
            saves = [c for c in history.saves(before, places.forks) if c.form >= form]
            held = {c.whole_id: c.form for c in sorted(places.held[tier.name].values(), key=lambda c: c.form)}
            resumable = [*dict.fromkeys(c.whole_id for c in history.saves(before, places.forks) if c.resumable)]
            counted = resumable if form == Form.WHOLE else [*dict.fromkeys(c.whole_id for c in saves)]
            for id_ in counted[::-1][: tier.rules[form.rule].last or 0]:
                assert held.get(id_, -1) >= min(form, best[id_])
