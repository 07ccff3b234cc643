"""Decides what may be deleted. Everything stays unless no rule, protection or missing copy speaks for it."""

from collections.abc import Iterator
from functools import cached_property

from milepost.format.manifest import Checkpoint, weights_id
from milepost.planner import history
from milepost.planner.actions import Decision
from milepost.planner.desired_state import DesiredState
from milepost.planner.retention import Reasons, select
from milepost.planner.run_files import file_of
from milepost.planner.transfers import CopyStates
from milepost.policy.keep import Keep
from milepost.policy.tier import Tier
from milepost.units import seconds

INHERITED = "inherited from another source"


class Pruning:
    """The decisions for one set of holdings: those of now, or those after the planned transfers."""

    def __init__(self, wishes: DesiredState, holdings: CopyStates) -> None:
        self._wishes, self._holdings, self._empty_rules = wishes, holdings, wishes.spec.empty_rules
        self._verified = {name: {id_ for id_, h in held.items() if h.verified} for name, held in holdings.items()}
        self._behind = [
            tier for tier in wishes.spec.tiers if wishes.tiers[tier.name].keys() - self._verified[tier.name]
        ]
        self._standing_in = {tier.name: self._stand_ins(tier) for tier in self._behind}
        self._newest_verified = {
            name: next((c.id for c in reversed(wishes.lineage) if c.id in ids), None)
            for name, ids in self._verified.items()
        }

    def decisions(self) -> Iterator[Decision]:
        wishes = self._wishes
        for checkpoint in history.oldest_first(wishes.checkpoints.values()):
            if checkpoint.id in wishes.raw_ids and checkpoint.run_file:
                yield Decision(checkpoint, None, True, ["the run's own file"])
            elif checkpoint.id in wishes.raw_ids:
                yield self._decide(checkpoint, None, wishes.spec.raw_keep, wishes.source)
            for tier in wishes.spec.tiers:
                if checkpoint.id in self._holdings[tier.name]:
                    own = tier.keep_weights if checkpoint.weights_of else None
                    keep = own if own and own.abandoned else tier.keep
                    yield self._decide(checkpoint, tier.name, keep, wishes.tiers[tier.name])

    def relies_on(self, deletion: Decision) -> tuple[tuple[str, str], ...]:
        """The copies that remain of the checkpoint, and the newest of those that replace it."""
        remaining = self._wanted_by(deletion.checkpoint)
        if deletion.tier and deletion.checkpoint.run_file:
            return (*remaining, (deletion.tier, self._newest_version(deletion.checkpoint).id))
        newest = [(name, id_) for name, id_ in self._newest_verified.items() if id_ and deletion.tier in (None, name)]
        return (*remaining, *newest)

    def _decide(self, checkpoint: Checkpoint, tier: str | None, keep: Keep | None, selected: Reasons) -> Decision:
        if keep is None:
            return Decision(checkpoint, tier, True, ["no keep rules, so everything stays"])
        reasons = [*dict.fromkeys(selected.get(checkpoint.id, []) + self._protections(checkpoint))]
        if tier is None and not reasons and (need := self._wishes.inventory.source.needed.get(checkpoint.name)):
            reasons = [need]
        if not reasons and (hold := self._abandoned(checkpoint, keep) or self._hold(checkpoint, tier)):
            reasons = [hold]
        if reasons:
            return Decision(checkpoint, tier, True, reasons)
        wanted = self._wanted_by(checkpoint)
        copies = (self._wishes.inventory.tiers[name].contents.copies.get(id_) for name, id_ in wanted)
        held_by = [name + " (weights only)" * (id_ != checkpoint.id) for name, id_ in wanted]
        tense = "is" if all(copy and copy.verified for copy in copies) else "will first be"
        elsewhere = f"; it {tense} verified in {', '.join(held_by)}" if held_by else ", or in any tier"
        whole = " whole" * any(name == tier for name, _ in wanted)
        return Decision(checkpoint, tier, False, [f"no rule keeps it{whole} here{elsewhere}"])

    def _protections(self, checkpoint: Checkpoint) -> list[str]:
        wishes, id_ = self._wishes, checkpoint.id
        others = {
            "being read": any(id_ in tier.contents.being_read for tier in wishes.inventory.tiers.values()),
            "not a complete, numbered checkpoint": not (history.in_history(checkpoint) or checkpoint.run_file),
            "damaged, with no other copy": id_ in wishes.lost,
        }
        return [*wishes.protections.of(checkpoint), *(reason for reason, applies in others.items() if applies)]

    def _abandoned(self, checkpoint: Checkpoint, keep: Keep) -> str | None:
        fork = None if checkpoint.run_file else history.abandoned_by(checkpoint, self._wishes.forks)
        if fork is None:
            return None
        if keep.abandoned and self._wishes.now - fork.at >= seconds(keep.abandoned):
            # One odd save, such as a test run in the same directory, must not cost the run its history.
            went_on = any(c.saved_at > fork.at and c.step != fork.step for c in self._wishes.lineage[-1:])
            return None if went_on else f"abandoned, but training has not gone on from step {fork.step}"
        return (
            f"abandoned less than {keep.abandoned} ago"
            if keep.abandoned
            else "abandoned, and keep.abandoned is not set"
        )

    def _hold(self, checkpoint: Checkpoint, tier: str | None) -> str | None:
        wishes, id_ = self._wishes, checkpoint.id
        if not wishes.spec.prune:
            return "prune is false"
        if wishes.spec.suspend:
            return "the policy is suspended"
        if field := self._empty_rules.get(tier) if tier else next(iter(self._empty_rules.values()), None):
            return f"{field} has no value"
        if self._is_blind:
            return "nothing is pruned while the source or a tier cannot be read"
        ownership = wishes.inventory.ownership
        if ownership.why_not_delete:
            return "this source does not own the stores"
        if tier and ownership.why_keep_inherited and ownership.has_inherited(checkpoint):
            return INHERITED
        if tier is None and wishes.inventory.source.shared_with:
            return "another policy archives this source too"
        if tier is None and not checkpoint.rest_of and checkpoint.name in self._with_more_entries:
            return "its other entries go first"
        wanted_by = self._wanted_by(checkpoint)
        if lacking := dict.fromkeys(name for name, wanted in wanted_by if wanted not in self._verified[name]):
            return f"{', '.join(lacking)} has no verified copy yet"
        if tier and checkpoint.run_file:
            return self._hold_version(checkpoint, tier)
        if tier is None:
            unreplaced = [t.name for t in self._behind if id_ in self._stand_ins(t, checkpoint)]
        else:
            unreplaced = [tier] if id_ in self._standing_in.get(tier, ()) else []
        if unreplaced:
            return f"what replaces it has not reached {', '.join(unreplaced)} yet"
        if tier is None or not self._holdings[tier][id_].needs_gpu:
            remaining = [self._holdings[name][id_] for name, wanted in wanted_by if wanted == id_]
            only_ans_remains = remaining and all(copy.needs_gpu for copy in remaining)
            if only_ans_remains or (tier and not remaining and id_ == self._last_portable):
                return "the last copy that a CPU can read"
        return None

    def _hold_version(self, version: Checkpoint, tier: str) -> str | None:
        if self._newest_version(version).id not in self._verified[tier]:
            return f"what replaces it has not reached {tier} yet"
        return next(iter(self._with_their_checkpoints[tier].get(version.id, ())), None)

    def _newest_version(self, version: Checkpoint) -> Checkpoint:
        return self._wishes.versions.slots.get(file_of(version).slot, [version])[-1]

    @cached_property
    def _with_their_checkpoints(self) -> dict[str, Reasons]:
        """The versions of shared files that go with a checkpoint which the tier holds, for whatever reason."""
        resumable = [c for c in self._wishes.checkpoints.values() if c.resumable]
        return {
            name: self._wishes.versions.going_with(c for c in resumable if c.id in held)
            for name, held in self._holdings.items()
        }

    @cached_property
    def _with_more_entries(self) -> set[str]:
        """The names of the raw checkpoints that have entries in the source which their own archives lack."""
        source = self._wishes.inventory.source
        return {raw.checkpoint.name for raw in source.raws if raw.checkpoint.rest_of} | {
            u.name for u in source.unfinished if u.paths
        }

    @cached_property
    def _is_blind(self) -> bool:
        return bool(self._wishes.inventory.errors())

    def _wanted_by(self, checkpoint: Checkpoint) -> list[tuple[str, str]]:
        return self._wishes.copies_wanted(checkpoint)

    def _stand_ins(self, tier: Tier, raw: Checkpoint | None = None) -> set[str]:
        """What a tier that is behind would keep if its own verified copies, and this raw one, were all there is."""
        verified, now = self._verified[tier.name], self._wishes.now
        # A checkpoint is not there until the rest of it is, and the shared files that were saved with it.
        wanted = self._wishes.tiers[tier.name].keys() - verified
        awaited = [self._wishes.checkpoints[id_] for id_ in wanted]
        steps = {c.step if c.rest_of else file_of(c).goes_with for c in awaited if c.rest_of or _is_shared(c)}
        saves = [c for c in self._wishes.saves if (c.id in verified and c.step not in steps) or c is raw]
        whole = [c for c in saves if not c.weights_of]
        stand_ins = {*select(tier.keep, whole, now), *(c.id for c in whole[-1:])}
        if tier.keep_weights:
            stand_ins |= {id_ for id_ in select(tier.keep_weights, saves, now) if weights_id(id_) not in verified}
        return stand_ins

    @cached_property
    def _last_portable(self) -> str | None:
        """The newest archive that a CPU can read, if only ans has been written since."""
        passed_ans = False
        for checkpoint in reversed(self._wishes.lineage):
            copies = [held[checkpoint.id] for held in self._holdings.values() if checkpoint.id in held]
            if any(copy.verified and not copy.needs_gpu for copy in copies):
                return checkpoint.id if passed_ans else None
            passed_ans = passed_ans or any(copy.needs_gpu for copy in copies)
        return None


def _is_shared(checkpoint: Checkpoint) -> bool:
    return checkpoint.run_file is not None and checkpoint.run_file.role == "part"
