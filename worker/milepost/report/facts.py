"""Gathers what the report shows. A lone store is treated as a run with one tier and no plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple, get_args

from milepost.errors import MilepostError
from milepost.format.annotations import Health
from milepost.format.checkpoint import Checkpoint, Fork
from milepost.format.statistics import Statistics
from milepost.inventory.runs import Run, Runs, in_run, is_not_a_run, with_run_name
from milepost.planner import history
from milepost.planner.actions import Action, Decision, Plan
from milepost.planner.health.verdicts import Verdict, Verdicts, way_back
from milepost.planner.inventory import Inventory, SourceState, TierState, annotations_in, verdicts_in
from milepost.planner.plan import make_plan
from milepost.planner.warnings import describe_health
from milepost.policy.models import Policy
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Copy
from milepost.repository.space import Usage
from milepost.units import ByteCounts


class State(Enum):
    """The state of one copy, from worst to best. The value is the page's word for it."""

    DAMAGED = "damaged"
    UNVERIFIED = "not read back"
    VERIFIED = "verified"
    RAW = "raw"


class CopyFacts(NamedTuple):
    """One checkpoint in one place, with what the plan decides for it there."""

    state: State
    sizes: ByteCounts
    """A pack that several archives share counts for the oldest of them, so that the sizes can be added up."""
    decision: Decision | None
    usage: Usage | None = None


@dataclass(frozen=True)
class SaveFacts:
    """One checkpoint and its copies. `places` has them by tier, with None for the source."""

    checkpoint: Checkpoint
    pinned: bool
    abandoned: bool
    places: dict[str | None, CopyFacts]
    verdict: Verdict | None
    statistics: Statistics | None

    @property
    def health(self) -> Health | None:
        return self.verdict.health if self.verdict else None

    @property
    def is_bad(self) -> bool:
        return self.health not in ("ok", None)

    @property
    def archives(self) -> dict[str, CopyFacts]:
        return {tier: copy for tier, copy in self.places.items() if tier is not None}

    @property
    def damaged(self) -> bool:
        return any(copy.state is State.DAMAGED for copy in self.places.values())


class PlaceFacts(NamedTuple):
    """A tier, or the source if `tier` is None."""

    tier: str | None
    location: str
    readable: bool

    @property
    def label(self) -> str:
        return "(source)" if self.tier is None else self.tier


@dataclass(frozen=True)
class RunFacts:
    """What the page shows of one run. `saves` has the oldest first."""

    name: Run
    places: list[PlaceFacts]
    saves: list[SaveFacts]
    forks: list[Fork]
    pending: list[Action]
    warnings: list[str]
    errors: list[MilepostError]

    @cached_property
    def sizes(self) -> ByteCounts:
        return sum((copy.sizes for save in self.saves for copy in save.archives.values()), ByteCounts())

    @property
    def newest_judged(self) -> SaveFacts | None:
        """The newest save that has a verdict, of those that lead to the latest. Its health is the run's."""
        saves = (save for save in reversed(self.saves) if save.checkpoint.resumable and not save.abandoned)
        return next((save for save in saves if save.verdict), None)

    @property
    def newest_archived(self) -> SaveFacts | None:
        return self.newest_in([place for place in self.places if place.tier is not None])

    def newest_in(self, places: Sequence[PlaceFacts]) -> SaveFacts | None:
        """Returns the newest save that training could resume from, using only these places."""
        for save in reversed(self.saves):
            states = {save.places[place.tier].state for place in places if place.tier in save.places}
            if states - {State.DAMAGED} and save.checkpoint.resumable and not save.abandoned:
                return save
        return None

    def held_in(self, place: PlaceFacts) -> list[SaveFacts]:
        return [save for save in self.saves if place.tier in save.places]


@dataclass(frozen=True)
class ReportFacts:
    """Everything that the page shows. `errors` has those that concern no single run."""

    title: str
    subject: str
    now: float
    runs: list[RunFacts]
    errors: list[MilepostError] = field(default_factory=list)

    @property
    def sizes(self) -> ByteCounts:
        return sum((run.sizes for run in self.runs), ByteCounts())

    @property
    def health(self) -> Health | None:
        """The worst of the runs'."""
        found = {save.health for run in self.runs if (save := run.newest_judged)}
        return next((health for health in reversed(get_args(Health)) if health in found), None)

    def all_warnings(self) -> list[str]:
        return [with_run_name(run.name, warning) for run in self.runs for warning in run.warnings]

    def all_errors(self) -> list[MilepostError]:
        return [*self.errors, *(in_run(run.name, error) for run in self.runs for error in run.errors)]


def of_store(catalog: Catalog, now: float) -> ReportFacts:
    marker = catalog.require()
    contents, url = catalog.scan(), catalog.store.url
    inventory = Inventory(SourceState(), {"store": TierState(contents, marker=marker)})
    verdicts, checkpoints = verdicts_in(contents), inventory.complete().values()
    lineage = [c for c in history.saves(checkpoints, inventory.forks(checkpoints)) if c.resumable]
    health = describe_health(way_back(lineage, verdicts), verdicts)
    plan = Plan(warnings=[*filter(None, [health]), *map(str, contents.unreadable.values())])
    run = _of_run(None, [PlaceFacts("store", url, readable=True)], inventory, plan, verdicts)
    return ReportFacts(PurePosixPath(url).name, "Store", now, [run])


def of_policy(policy: Policy, runs: Runs, now: float) -> ReportFacts:
    scanners, errors = runs.find()
    found = []
    for name, scanner in scanners.items():
        if is_not_a_run(name, inventory := scanner.scan()):
            continue
        places = [
            PlaceFacts(tier, catalog.store.url, not inventory.tiers[tier].error)
            for tier, catalog in scanner.tiers.catalogs.items()
        ]
        if scanner.source:
            places.insert(0, PlaceFacts(None, str(scanner.source.workspace.directory), not inventory.source.error))
        found.append(_of_run(name, places, inventory, make_plan(scanner.spec, inventory, now), inventory.verdicts))
    return ReportFacts(policy.owner, "Suspended policy" if policy.spec.suspend else "Policy", now, found, errors)


def _of_run(name: Run, places: list[PlaceFacts], inventory: Inventory, plan: Plan, verdicts: Verdicts) -> RunFacts:
    checkpoints = history.oldest_first(inventory.complete().values())
    forks, raws = inventory.forks(checkpoints), {raw.checkpoint.id for raw in inventory.source.raws}
    decisions = {(decision.checkpoint.id, decision.tier): decision for decision in plan.decisions}
    measured = {found.measured: found.statistics for found in annotations_in(inventory.tiers) if found.statistics}
    newest_first = [checkpoint.id for checkpoint in reversed(checkpoints)]
    added = {tier: state.contents.space.freed_in_turn(newest_first) for tier, state in inventory.tiers.items()}
    saves = []
    for c in checkpoints:
        held: dict[str | None, CopyFacts] = {}
        if c.id in raws:
            sizes = ByteCounts(c.original_bytes, c.original_bytes)
            held[None] = CopyFacts(State.RAW, sizes, decisions.get((c.id, None)))
        for tier, state in inventory.tiers.items():
            if copy := state.contents.copies.get(c.id):
                sizes, usage = ByteCounts(c.original_bytes, added[tier][c.id]), state.whole.contents.space.usage(c.id)
                held[tier] = CopyFacts(_state(copy), sizes, decisions.get((c.id, tier)), usage)
        pinned, abandoned = c.id in inventory.pins, history.is_abandoned(c, forks)
        saves.append(SaveFacts(c, pinned, abandoned, held, verdicts.get(c.id), c.statistics or measured.get(c.id)))
    return RunFacts(name, places, saves, forks, plan.actions, plan.warnings, inventory.errors())


def _state(copy: Copy) -> State:
    return State.DAMAGED if copy.damaged else State.VERIFIED if copy.verified else State.UNVERIFIED
