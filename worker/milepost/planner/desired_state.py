"""Works out which checkpoints the source and each tier should hold."""

from collections.abc import Collection, Sequence

from milepost.format.annotations import why_inseparable
from milepost.format.manifest import Checkpoint, weights_id
from milepost.layouts.roles import is_state, is_text
from milepost.planner import history
from milepost.planner.ending import end_of, with_rules_after_finish
from milepost.planner.health.verdicts import way_back
from milepost.planner.hooks.schedule import AWAITS_HOOK, schedule_hook
from milepost.planner.inventory import Inventory, annotations_in
from milepost.planner.protections import (
    IN_DOUBT,
    LAST_GOOD,
    LATEST,
    MAYBE_LAST_GOOD,
    TRAINERS_BEST,
    Protections,
    is_latest_pointer,
)
from milepost.planner.retention import Reasons, select
from milepost.planner.run_files import Versions, file_of
from milepost.policy.keep import Keep
from milepost.policy.models import PolicySpec
from milepost.policy.tier import Tier


class DesiredState:
    """What each place should hold: `source` and `tiers` give the reasons for each wanted checkpoint, by id.

    The rules of every place apply to the checkpoints of all places. A weights-only archive has an id of its own.
    """

    def __init__(self, spec: PolicySpec, inventory: Inventory, now: float) -> None:
        self.inventory, self.now, self.empty_rules = inventory, now, spec.empty_rules
        self.end = end_of(spec, inventory)
        self.thinned = {tier.name for tier in spec.tiers if self.end and now >= self.end.due(tier)}
        """The tiers whose afterFinish applies."""
        self.spec = spec = with_rules_after_finish(spec, self.thinned) if self.thinned else spec
        self.checkpoints = inventory.checkpoints() | inventory.run_files()
        """By id, including the versions of run files, and weights-only archives that are yet to be made."""
        source = inventory.source
        self.raw_ids = {raw.checkpoint.id for raw in (*source.raws, *source.run_files) if raw.settled}
        self.lost = {id_ for id_ in self.checkpoints.keys() - self.raw_ids if not inventory.sound_copies(id_)}
        """The ids that have only damaged copies. The rules ignore them, so that they displace no good checkpoint."""
        self._usable = usable = [c for c in self.checkpoints.values() if c.id not in self.lost]
        forks = inventory.forks(self.checkpoints.values())
        self.forks = [] if history.has_one_name(self.checkpoints.values(), forks) else forks
        saves, ids = history.saves(usable, self.forks), {c.id for c in usable}
        self.saves = [c for c in saves if not c.lacks and (c.rest_of is None or c.rest_of in ids)]
        self.lineage = [c for c in self.saves if not c.weights_of]
        self.latest: Checkpoint | None = self.lineage[-1] if self.lineage else None
        self._in_doubt = history.in_doubt(self.lineage, self.forks)
        doubted = {c.id for c in self._in_doubt}
        self._certain = [c for c in self.lineage if c.id not in doubted] if doubted else []
        """The lineage without the saves in doubt, if any. The rules apply to both, so neither displaces the other."""
        lacking = [c for c in saves if c.lacks and not c.weights_of]
        whole = {history.position(c) for c in self.lineage} if lacking else set()
        self._lacking = [c for c in lacking if history.position(c) not in whole]
        self.lacking = history.lacking_since(saves) if lacking else None
        self.versions = Versions([c for c in usable if c.run_file], self.forks, self.latest, inventory.verdicts)
        asked = spec.restore.rollback
        self.rollback = asked if asked and all(fork.rollback != asked.id for fork in self.forks) else None
        """The policy's rollback, until it has been carried out."""
        linked, step = self._linked(), self.rollback.step if self.rollback else None
        self.way_back = way_back([*saves, *self.versions.overwritten_since(self.latest)], inventory.verdicts)
        self._best = self.end.facts.best if self.end else []
        final = history.final_weights(self.saves, annotations_in(inventory.tiers))
        self.protections = Protections(
            inventory, self.checkpoints.values(), self.lineage, doubted, step, linked, self.way_back, self._best, final
        )
        self.source: Reasons = {}
        for series in (saves, [c for c in saves if not c.lacks], self._certain):
            self.source |= self.select(spec.raw_keep, [c for c in series if c.id in self.raw_ids])
        self.tiers = {tier.name: self._select(tier.keep) for tier in spec.tiers}
        self.hook = schedule_hook(spec.on_checkpoint, inventory, saves, now)
        self._add_held_for_the_hook()
        self.kept_whole: dict[str, str] = {}
        """For each checkpoint that only keepWeights selects, but whose weights cannot be extracted: the reason."""
        self._without_latest = {t.name for t in spec.tiers if t.name in self.thinned and self._lets_the_latest_go(t)}
        self._add_the_latest_of_a_finished_run()
        self._add_protected(linked)
        self._add_companions()
        self.add_weights()
        to_transfer = (c for c in self.checkpoints.values() if c.id not in self.lost and not c.flaw)
        self.newest_first = history.oldest_first(to_transfer)[::-1]

    def select(self, keep: Keep | None, lineage: Sequence[Checkpoint]) -> Reasons:
        return select(keep, lineage, self.now, self.inventory.verdicts)

    def protections_in(self, tier: str | None, checkpoint: Checkpoint) -> list[str]:
        return self.protections.of(checkpoint, as_latest=tier not in self._without_latest)

    def _lets_the_latest_go(self, tier: Tier) -> bool:
        """Whether only keepWeights selects the last save of a finished run, and nothing calls for keeping it whole.

        That stays true once only its weights are left, so an earlier checkpoint does not take its place as the latest.
        """
        if not (self.saves and tier.keep_weights) or self.way_back or self._in_doubt:
            return False
        inseparable = why_inseparable(annotations_in(self.inventory.tiers))
        variants = [c for c in self.saves if history.position(c) == history.position(self.saves[-1])]
        return self.saves[-1].id in self.select(tier.keep_weights, self.saves) and not any(
            c.id in self.tiers[tier.name] or c.id in inseparable or self.protections.of(c, as_latest=False)
            for c in variants
            if not c.weights_of
        )

    def _add_the_latest_of_a_finished_run(self) -> None:
        """Has it stay whole where afterFinish does not let it go, and reach the last tier whatever the rules select."""
        variants = [c for c in self.lineage if self.thinned and history.position(c) == history.position(self.saves[-1])]
        for name in self.thinned - self._without_latest:
            for checkpoint in variants:
                if name == self.spec.tiers[-1].name or checkpoint.id in self.inventory.tiers[name].contents.copies:
                    self.tiers[name].setdefault(checkpoint.id, [LATEST])

    def _linked(self) -> dict[str, str]:
        """The names of the checkpoints that run files link to, each with the link's name."""
        source = self.inventory.source
        # An archived link counts only if the source has lost it. Where checkpoints remain, it was removed on purpose.
        lost = (v for v in self.versions.current() if not source.raws or file_of(v).slot in source.cut_run_files)
        links = [*(raw.checkpoint for raw in source.run_files), *lost]
        links.sort(key=lambda link: not is_latest_pointer(self.inventory, link.name))  # `best` outlasts `latest`.
        return {name: link.name for link in links for name in file_of(link).targets}

    def _select(self, keep: Keep | None) -> Reasons:
        """What a tier's rules select. They may keep a save that lacks state, but it displaces no resumable one."""
        usable, lacking = self._usable, self._lacking
        everything = (c for c in usable if history.in_history(c) and not (c.weights_of or c.lacks))
        by_all = self.select(keep, history.oldest_first([*self.lineage, *lacking])) if lacking else {}
        selected = {self.lacking.id: ["the newest save"]} if self.lacking else {}
        selected |= {c.id: by_all[c.id] for c in lacking if c.id in by_all}
        stepless = (c for c in usable if c.step is None and not (c.flaw or c.run_file))
        selected |= {c.id: ["it has no step, so no rule applies"] for c in stepless}
        selected |= self.select(keep, self._certain) | {c.id: [IN_DOUBT] for c in self._in_doubt[-1:]}
        if keep and keep.within and self.latest:  # `within` would miss the latest if the trainer's clock is behind.
            selected.setdefault(self.latest.id, ["latest"])
        return selected | self.select(keep, self.lineage if keep else history.oldest_first(everything))

    def _add_held_for_the_hook(self) -> None:
        """Keeps each copy of the checkpoints that await onCheckpoint, and has the first tier archive those without."""
        for checkpoint in self.hook.held:
            wanting = (name for name, wanted in self.tiers.items() if checkpoint.id in wanted)
            for name in self.inventory.sound_copies(checkpoint.id) or [next(wanting, self.spec.tiers[0].name)]:
                for held in (checkpoint, *(c for c in self.lineage if c.rest_of == checkpoint.id)):
                    self.tiers[name][held.id] = [*self.tiers[name].get(held.id, ()), AWAITS_HOOK]

    def _add_protected(self, linked: dict[str, str]) -> None:
        """Has the last tier hold the pinned checkpoints, the last good one, and those that a resume restores."""
        wanted = self.tiers[last := self.spec.tiers[-1].name]
        names = (self.latest.best, *self.latest.also_best) if self.latest else ()
        best = dict.fromkeys((*names, *self._best), TRAINERS_BEST)
        if last in self._without_latest:
            linked = {name: link for name, link in linked.items() if not is_latest_pointer(self.inventory, link)}
        named = [c for c in self.lineage if c.name in best or c.name in linked]
        last_saved_as = {checkpoint.name: history.position(checkpoint) for checkpoint in named}
        for c in (c for c in named if last_saved_as[c.name] == history.position(c)):
            if reason := best.get(c.name) or (c.name in linked and f"{linked[c.name]} points to it"):
                wanted.setdefault(c.id, [reason])
        # If that is a raw checkpoint without a verdict, archiving it gives it one. So sync searches backwards.
        if self.way_back and (good := self.way_back.last_good):
            for c in (c for c in self.lineage if good.id in (c.id, c.rest_of)):
                wanted.setdefault(c.id, [LAST_GOOD if good.id in self.inventory.verdicts else MAYBE_LAST_GOOD])
        for c in (c for c in self._usable if self.inventory.pins and self.protections.is_pinned(c) and not c.flaw):
            wanted.setdefault(c.id, ["pinned"])

    def _add_companions(self) -> None:
        """Has each tier hold the run files, and the other entries of any protected checkpoint that is in the tier."""
        for tier in self.spec.tiers:
            wanted, copies = self.tiers[tier.name], self.inventory.tiers[tier.name].contents.copies
            wanted |= self.versions.wanted(tier.keep, [c for c in self.lineage if c.id in wanted], self.now)
            for rest in (c for c in self.lineage if c.rest_of in copies):
                if reasons := self.protections_in(tier.name, rest):
                    wanted.setdefault(rest.id, reasons)

    def copies_wanted(self, checkpoint: Checkpoint) -> list[tuple[str, str]]:
        """The (tier, id) of each wanted copy of the checkpoint or its weights. A deletion waits for all of them."""
        ids = checkpoint.id, weights_id(checkpoint.id)
        return [(name, id_) for name, wanted in self.tiers.items() for id_ in ids if id_ in wanted]

    def add_weights(self) -> None:
        """Applies each tier's keepWeights. The tier wants the full checkpoint instead if stripping it is not safe."""
        selected = {t.name: self.select(t.keep_weights, self.saves) for t in self.spec.tiers if t.keep_weights}
        newest = self._newest_to_resume_from(selected.values()) if selected else set()
        inseparable = why_inseparable(annotations_in(self.inventory.tiers))
        for tier in self.spec.tiers:
            wanted, by_rules = self.tiers[tier.name], selected.get(tier.name, {})
            wanted |= self._existing_weights(tier, by_rules)
            if tier.keep_weights and self._lacking:  # A save that lacks its optimizer state needs no stripping.
                by_all = self.select(tier.keep_weights, history.oldest_first([*self.saves, *self._lacking]))
                for checkpoint in (c for c in self._lacking if c.id in by_all):
                    wanted.setdefault(checkpoint.id, [_reason(by_all[checkpoint.id])])
            to_strip = [c for c in self.lineage if c.id in by_rules and c.id not in wanted and not _is_only_state(c)]
            for checkpoint in to_strip:
                weights, reason = weights_id(checkpoint.id), _reason(by_rules[checkpoint.id])
                if checkpoint.id in inseparable and not self.inventory.sound_copies(weights):
                    self.kept_whole[checkpoint.id] = inseparable[checkpoint.id]
                why = None if weights in wanted else self._why_whole(tier, checkpoint)
                is_needed = checkpoint.id in newest and tier.name not in self._without_latest
                if why := why or ("no tier has a newer one to resume from" if is_needed else None):
                    wanted[checkpoint.id] = [f"{reason} (whole: {why})"]
                elif weights not in wanted:
                    wanted[weights] = [reason]
                    self.checkpoints.setdefault(weights, checkpoint.as_weights())
                    self.lost.discard(weights)  # Damaged weights can be extracted again from the full checkpoint.

    def _newest_to_resume_from(self, by_keep_weights: Collection[Reasons]) -> set[str]:
        """The newest wanted save, if no tier wants it in full. It is not stripped, so that the run can still resume."""
        in_full = {id_ for wanted in self.tiers.values() for id_ in wanted}
        stored = [c for c in self.lineage if c.id in in_full or any(c.id in ids for ids in by_keep_weights)]
        return {c.id for c in stored if history.position(c) == history.position(stored[-1])} - in_full

    def _existing_weights(self, tier: Tier, by_keep_weights: Reasons) -> Reasons:
        """Applies `keep` and `keepWeights` to the weights that the tier has, or whose full checkpoint is gone."""
        copies, whole = self.inventory.tiers[tier.name].contents.copies, {c.id for c in self.lineage}
        ids = [c.id for c in self.saves if c.weights_of and (c.id in copies or c.weights_of not in whole)]
        by_keep = self.select(tier.keep, self.saves) if ids else {}
        reasons = {id_: by_keep[id_] for id_ in ids if id_ in by_keep}
        return reasons | {id_: [_reason(by_keep_weights[id_])] for id_ in ids if id_ in by_keep_weights}

    def _why_whole(self, tier: Tier, checkpoint: Checkpoint) -> str | None:
        is_there = checkpoint.id in self.inventory.tiers[tier.name].contents.copies
        reasons = (
            self.kept_whole.get(checkpoint.id),
            None if self.spec.prune else "prune is false",
            *(self.protections_in(tier.name, checkpoint) if is_there else ()),
        )
        return next(filter(None, reasons), None)


def _is_only_state(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.rest_of) and all(is_state(path) or is_text(path) for path in checkpoint.paths)


def _reason(rules: list[str]) -> str:
    return f"keepWeights: {', '.join(rules)}"
