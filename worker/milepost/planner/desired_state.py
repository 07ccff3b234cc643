"""Which checkpoints each place should hold, by its rules over the merged inventory."""

from collections.abc import Collection

from milepost.format.manifest import Checkpoint, weights_id
from milepost.layouts.roles import is_state, is_text
from milepost.planner import history
from milepost.planner.inventory import Inventory, inseparable_in
from milepost.planner.protections import IN_DOUBT, TRAINERS_BEST, Protections
from milepost.planner.retention import Reasons, select
from milepost.planner.run_files import Versions, file_of
from milepost.policy.keep import Keep
from milepost.policy.models import PolicySpec
from milepost.policy.tier import Tier


class DesiredState:
    """A checkpoint's weights are a checkpoint of their own here, with another id, so neither is taken for the other."""

    def __init__(self, spec: PolicySpec, inventory: Inventory, now: float) -> None:
        self.spec, self.inventory, self.now = spec, inventory, now
        self.checkpoints = inventory.checkpoints() | inventory.run_files()
        """Also the versions of the run's own files, and the weights-only ones that are yet to be made."""
        self.raw_ids = {
            raw.checkpoint.id for raw in (*inventory.source.raws, *inventory.source.run_files) if raw.settled
        }
        sound = {id_ for tier in inventory.tiers.values() for id_, c in tier.contents.copies.items() if not c.damaged}
        self.lost = self.checkpoints.keys() - sound - self.raw_ids
        """Those with nothing but damaged copies. They must not push a good one out."""
        self.forks = inventory.forks(self.checkpoints.values())
        if history.has_one_name(self.checkpoints.values(), self.forks):
            self.forks = []
        usable = [c for c in self.checkpoints.values() if c.id not in self.lost]
        saves, ids = history.saves(usable, self.forks), {c.id for c in usable}
        self.saves = [c for c in saves if not c.lacks and (c.rest_of is None or c.rest_of in ids)]
        self.lineage = [c for c in self.saves if not c.weights_of]
        self.latest: Checkpoint | None = self.lineage[-1] if self.lineage else None
        self.in_doubt = history.in_doubt(self.lineage)
        doubted = {c.id for c in self.in_doubt}
        self._certain = [c for c in self.lineage if c.id not in doubted] if doubted else []
        """The latest's own line, while there is another. Neither may push the other out."""
        whole = {history.position(c) for c in self.lineage}
        self._lacking = [c for c in saves if c.lacks and not c.weights_of and history.position(c) not in whole]
        self.lacking = history.lacking_since(saves)
        self.versions = Versions([c for c in usable if c.run_file], self.forks, self.latest)
        self.tiers: dict[str, Reasons] = {tier.name: self._selected(tier.keep, usable) for tier in spec.tiers}
        # Resume restores these too, so they must outlive the source whatever the rules say.
        linked = {name: link.name for link in self._links() for name in file_of(link).targets}
        best = dict.fromkeys((self.latest.best, *self.latest.also_best) if self.latest else (), TRAINERS_BEST)
        last_saved_as = {checkpoint.name: history.position(checkpoint) for checkpoint in self.lineage}
        for c in (c for c in self.lineage if last_saved_as[c.name] == history.position(c)):
            if reason := best.get(c.name) or (c.name in linked and f"{linked[c.name]} points to it"):
                self.tiers[spec.tiers[-1].name].setdefault(c.id, [reason])
        asked, done = spec.restore.rollback, {fork.rollback for fork in self.forks}
        self.rollback = asked if asked and asked.id not in done else None
        """The policy's rollback, until it has been carried out."""
        step = self.rollback.step if self.rollback else None
        self.protections = Protections(inventory, self.checkpoints.values(), self.lineage, step, linked)
        for c in (c for c in usable if self.protections.is_pinned(c) and not c.flaw):
            self.tiers[spec.tiers[-1].name].setdefault(c.id, ["pinned"])
        for tier in spec.tiers:
            wanted = self.tiers[tier.name]
            wanted |= self.versions.wanted(tier.keep, [c for c in self.lineage if c.id in wanted], now)
        raws = [c for c in saves if c.id in self.raw_ids]
        self.source = select(spec.raw_keep, raws, now) | select(spec.raw_keep, [c for c in raws if not c.lacks], now)
        self.source |= select(spec.raw_keep, [c for c in self._certain if c.id in self.raw_ids], now)
        for rest in (c for c in self.lineage if c.rest_of):  # A pin keeps a checkpoint that no rule selects.
            for name, state in inventory.tiers.items():
                if rest.rest_of in state.contents.copies and (reasons := self.protections.of(rest)):
                    self.tiers[name].setdefault(rest.id, reasons)
        self.kept_whole: dict[str, str] = {}
        """Why, for each that only keepWeights selects and whose weights cannot be told from its optimizer state."""
        self._wish_for_weights(sound)
        self.newest_first = history.oldest_first(
            c for c in self.checkpoints.values() if c.id not in self.lost and not c.flaw
        )[::-1]

    def _links(self) -> list[Checkpoint]:
        """In a source that has its checkpoints, a link that is missing has been removed, and not lost."""
        source = self.inventory.source
        lost = (v for v in self.versions.current() if not source.raws or file_of(v).slot in source.cut_run_files)
        return [*(raw.checkpoint for raw in source.run_files), *lost]

    def _selected(self, keep: Keep | None, usable: list[Checkpoint]) -> Reasons:
        """What a tier's rules select. They keep a save that is not resumable, but it displaces none that is."""
        lacking = self._lacking
        everything = history.oldest_first(c for c in usable if history.in_history(c) and not (c.weights_of or c.lacks))
        by_all = select(keep, history.oldest_first([*self.lineage, *lacking]), self.now) if lacking else {}
        selected = {c.id: by_all[c.id] for c in lacking if c.id in by_all}
        selected = {self.lacking.id: ["the newest save"]} | selected if self.lacking else selected
        stepless = (c for c in usable if c.step is None and not (c.flaw or c.run_file))
        selected |= {c.id: ["it has no step, so no rule applies"] for c in stepless}
        selected |= select(keep, self._certain, self.now) | {c.id: [IN_DOUBT] for c in self.in_doubt[-1:]}
        if keep and keep.within and self.latest:  # Its time may be by a clock that is far behind.
            selected.setdefault(self.latest.id, ["latest"])
        return selected | select(keep, self.lineage if keep else everything, self.now)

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
            if tier.keep_weights and self._lacking:  # Such a save is weights only as it is.
                by_all = select(tier.keep_weights, history.oldest_first([*self.saves, *self._lacking]), self.now)
                wanted |= {
                    c.id: [_reason(by_all[c.id])] for c in self._lacking if c.id in by_all and c.id not in wanted
                }
            for checkpoint in [
                c for c in self.lineage if c.id in by_rules and c.id not in wanted and not _is_only_state(c)
            ]:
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


def _is_only_state(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.rest_of) and all(is_state(path) or is_text(path) for path in checkpoint.paths)


def _reason(rules: list[str]) -> str:
    return f"keepWeights: {', '.join(rules)}"
