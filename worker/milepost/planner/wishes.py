"""Which checkpoints each place should hold, by its rules over the merged inventory."""

from collections.abc import Collection

from milepost.archive.manifest import Checkpoint, weights_id
from milepost.planner import history
from milepost.planner.inventory import Inventory, inseparable_in
from milepost.planner.protections import TRAINERS_BEST, Protections
from milepost.planner.retention import Reasons, select
from milepost.policy.models import PolicySpec
from milepost.policy.tier import Tier


class Wishes:
    """A checkpoint's weights are a checkpoint of their own here, with another id, so neither is taken for the other."""

    def __init__(self, spec: PolicySpec, inventory: Inventory, now: float) -> None:
        self.spec, self.inventory, self.now = spec, inventory, now
        self.checkpoints = inventory.checkpoints()
        """Also the weights-only ones that are yet to be made."""
        self.raw_ids = {raw.checkpoint.id for raw in inventory.source.raws if raw.settled}
        sound = {id_ for tier in inventory.tiers.values() for id_, c in tier.contents.copies.items() if not c.damaged}
        self.lost = self.checkpoints.keys() - sound - self.raw_ids
        """Those with nothing but damaged copies. They must not push a good one out."""
        self.forks = inventory.forks(self.checkpoints.values())
        usable = [c for c in self.checkpoints.values() if c.id not in self.lost]
        self.saves = history.saves(usable, self.forks)
        self.lineage = [c for c in self.saves if not c.weights_of]
        self.latest: Checkpoint | None = self.lineage[-1] if self.lineage else None
        everything = history.oldest_first(c for c in usable if history.in_history(c) and not c.weights_of)
        self.tiers: dict[str, Reasons] = {
            tier.name: select(tier.keep, self.lineage if tier.keep else everything, now) for tier in spec.tiers
        }
        # Resume restores it too, so it must outlive the source whatever the rules say.
        last_saved_as = {checkpoint.name: checkpoint for checkpoint in self.lineage}
        for name in (self.latest.best, *self.latest.also_best) if self.latest else ():
            if best := last_saved_as.get(name or ""):
                self.tiers[spec.tiers[-1].name].setdefault(best.id, [TRAINERS_BEST])
        self.source = select(spec.raw_keep, [c for c in self.lineage if c.id in self.raw_ids], now)
        stored = {id_ for tier in inventory.tiers.values() for id_ in tier.contents.copies}
        after = self.latest.saved_at if self.latest else 0
        self.out_of_order = [c for c in self.lineage[:-1] if c.id not in stored and c.saved_at > after]
        """Raw saves that are newer than the latest, yet have lower steps. Their times or their steps mislead."""
        asked, done = spec.restore.rollback, {fork.rollback for fork in self.forks}
        self.rollback = asked if asked and asked.id not in done else None
        """The policy's rollback, until it has been carried out."""
        step = self.rollback.step if self.rollback else None
        self.protections = Protections(inventory, self.checkpoints.values(), self.lineage, step)
        self.kept_whole: dict[str, str] = {}
        """Why, for each that only keepWeights selects and whose weights cannot be told from its optimizer state."""
        self._wish_for_weights(sound)
        self.newest_first = history.oldest_first(
            c for c in self.checkpoints.values() if c.id not in self.lost and history.in_history(c)
        )[::-1]

    def copies_wanted(self, checkpoint: Checkpoint) -> list[tuple[str, str]]:
        """The (tier, id) of each copy that is wanted of it, or of its weights."""
        ids = checkpoint.id, weights_id(checkpoint.id)
        return [(name, id_) for name, wanted in self.tiers.items() for id_ in ids if id_ in wanted]

    def _wish_for_weights(self, sound: set[str]) -> None:
        selected = {t.name: select(t.keep_weights, self.saves, self.now) for t in self.spec.tiers if t.keep_weights}
        newest, inseparable = self._newest_to_resume_from(selected.values()), inseparable_in(self.inventory.tiers)
        for tier in self.spec.tiers:
            wanted, by_rules = self.tiers[tier.name], selected.get(tier.name, {})
            wanted |= self._existing_weights(tier, by_rules)
            for checkpoint in [c for c in self.lineage if c.id in by_rules and c.id not in wanted]:
                weights, reason = weights_id(checkpoint.id), _reason(by_rules[checkpoint.id])
                if checkpoint.id in inseparable and weights not in sound:
                    self.kept_whole[checkpoint.id] = inseparable[checkpoint.id]
                why = None if weights in wanted else self._why_whole(tier, checkpoint)
                if why := why or ("no tier has a newer one to resume from" if checkpoint.id in newest else None):
                    wanted[checkpoint.id] = [f"{reason} (whole: {why})"]
                elif weights not in wanted:
                    wanted[weights] = [reason]
                    self.checkpoints.setdefault(weights, checkpoint.as_weights())
                    self.lost.discard(weights)  # They can be made again.

    def _newest_to_resume_from(self, by_keep_weights: Collection[Reasons]) -> set[str]:
        """The newest save that any tier wants, unless one wants it whole. Losing the source must not end the run."""
        in_full = {id_ for wanted in self.tiers.values() for id_ in wanted}
        stored = [c for c in self.lineage if c.id in in_full or any(c.id in ids for ids in by_keep_weights)]
        return {c.id for c in stored if history.position(c) == history.position(stored[-1])} - in_full

    def _existing_weights(self, tier: Tier, by_keep_weights: Reasons) -> Reasons:
        """Those that the tier has, or that are all that is left of their save. So `keep` speaks for them too."""
        copies, whole = self.inventory.tiers[tier.name].contents.copies, {c.id for c in self.lineage}
        ids = [c.id for c in self.saves if c.weights_of and (c.id in copies or c.weights_of not in whole)]
        by_keep = select(tier.keep, self.saves, self.now) if ids else {}
        reasons = {id_: by_keep[id_] for id_ in ids if id_ in by_keep}
        return reasons | {id_: [_reason(by_keep_weights[id_])] for id_ in ids if id_ in by_keep_weights}

    def _why_whole(self, tier: Tier, checkpoint: Checkpoint) -> str | None:
        is_there = checkpoint.id in self.inventory.tiers[tier.name].contents.copies
        reasons = (
            self.kept_whole.get(checkpoint.id),
            None if self.spec.prune else "prune is false",
            *(self.protections.of(checkpoint) if is_there else ()),
        )
        return next(filter(None, reasons), None)


def _reason(rules: list[str]) -> str:
    return f"keepWeights: {', '.join(rules)}"
