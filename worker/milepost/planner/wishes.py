"""Which checkpoints each place should hold, by its rules over the merged inventory."""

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
        in_full = {id_ for wanted in self.tiers.values() for id_ in wanted}
        stored = [c for c in self.lineage if c.id in in_full or any(c.id in ids for ids in selected.values())]
        # With no tier to resume from, the loss of the source would be the end of the run.
        newest = {c.id for c in stored if history.position(c) == history.position(stored[-1])} - in_full
        inseparable, whole = inseparable_in(self.inventory.tiers), {c.id for c in self.lineage}
        for tier in self.spec.tiers:
            wanted, by_rules = self.tiers[tier.name], selected.get(tier.name, {})
            self._keep_what_is_there(tier, by_rules)
            # Where a save is still there whole, that decides for both.
            for checkpoint in (c for c in self.saves if c.id in by_rules and c.weights_of not in whole):
                id_, reason = weights_id(checkpoint.whole_id), _reason(by_rules[checkpoint.id])
                if checkpoint.id in wanted or id_ in wanted:
                    continue
                if checkpoint.id in inseparable and id_ not in sound:
                    self.kept_whole[checkpoint.id] = inseparable[checkpoint.id]
                if checkpoint.weights_of:
                    wanted[id_] = [reason]
                elif why := self._why_whole(tier, checkpoint, checkpoint.id in newest):
                    wanted[checkpoint.id] = [f"{reason} (whole: {why})"]
                else:
                    wanted[id_] = [reason]
                    self.checkpoints.setdefault(id_, checkpoint.as_weights())
                    self.lost.discard(id_)  # They can be made again.

    def _keep_what_is_there(self, tier: Tier, by_rules: Reasons) -> None:
        """Also where `keep` now selects the save, since its weights may be all that is left of it."""
        copies = self.inventory.tiers[tier.name].contents.copies
        if held := [c.id for c in self.saves if c.weights_of and c.id in copies]:
            by_keep = select(tier.keep, self.saves, self.now)
            for id_ in held:
                if reasons := [_reason(by_rules[id_])] if id_ in by_rules else by_keep.get(id_):
                    self.tiers[tier.name][id_] = reasons

    def _why_whole(self, tier: Tier, checkpoint: Checkpoint, is_newest: bool) -> str | None:
        is_there = checkpoint.id in self.inventory.tiers[tier.name].contents.copies
        reasons = (
            self.kept_whole.get(checkpoint.id),
            None if self.spec.prune else "prune is false",
            *(self.protections.of(checkpoint) if is_there else ()),
            "no tier has a newer one to resume from" if is_newest else None,
        )
        return next(filter(None, reasons), None)


def _reason(rules: list[str]) -> str:
    return f"keepWeights: {', '.join(rules)}"
