"""Gathers what the report shows. A lone store is treated as a run with one tier and no plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from milepost.errors import MilepostError
from milepost.format.manifest import Checkpoint, Fork
from milepost.inventory.runs import Run, Runs, in_run, is_not_a_run, with_run_name
from milepost.planner import history
from milepost.planner.actions import Action, Decision, Plan
from milepost.planner.inventory import Inventory, SourceState, TierState
from milepost.planner.plan import make_plan
from milepost.policy.models import Policy
from milepost.repository.catalog import Catalog
from milepost.repository.contents import Copy


class State(Enum):
    """Of one copy, the worst first. The value is how the page says it."""

    DAMAGED = "damaged"
    UNVERIFIED = "not read back"
    VERIFIED = "verified"
    RAW = "raw"


class Sizes(NamedTuple):
    original: int
    stored: int

    @property
    def saved(self) -> int:
        return self.original - self.stored


class Holding(NamedTuple):
    state: State
    sizes: Sizes
    decision: Decision | None


@dataclass(frozen=True)
class Save:
    checkpoint: Checkpoint
    pinned: bool
    abandoned: bool
    places: dict[str | None, Holding]
    """By tier; None is the source."""

    @property
    def archives(self) -> dict[str, Holding]:
        return {tier: holding for tier, holding in self.places.items() if tier is not None}

    @property
    def damaged(self) -> bool:
        return any(holding.state is State.DAMAGED for holding in self.places.values())


class Place(NamedTuple):
    tier: str | None
    location: str
    readable: bool

    @property
    def label(self) -> str:
        return "(source)" if self.tier is None else self.tier


@dataclass(frozen=True)
class RunFacts:
    name: Run
    places: list[Place]
    saves: list[Save]
    """Oldest first."""
    forks: list[Fork]
    pending: list[Action]
    warnings: list[str]
    errors: list[MilepostError]

    @cached_property
    def sizes(self) -> Sizes:
        return total(holding.sizes for save in self.saves for holding in save.archives.values())

    @property
    def newest_archived(self) -> Save | None:
        return self.newest_in([place for place in self.places if place.tier is not None])

    def newest_in(self, places: Sequence[Place]) -> Save | None:
        """That training could go on from."""
        for save in reversed(self.saves):
            states = {save.places[place.tier].state for place in places if place.tier in save.places}
            if states - {State.DAMAGED} and save.checkpoint.resumable and not save.abandoned:
                return save
        return None

    def held_in(self, place: Place) -> list[Save]:
        return [save for save in self.saves if place.tier in save.places]


@dataclass(frozen=True)
class Report:
    title: str
    subject: str
    now: float
    runs: list[RunFacts]
    errors: list[MilepostError] = field(default_factory=list)
    """Those of no one run."""

    @property
    def sizes(self) -> Sizes:
        return total(run.sizes for run in self.runs)

    def all_warnings(self) -> list[str]:
        return [with_run_name(run.name, warning) for run in self.runs for warning in run.warnings]

    def all_errors(self) -> list[MilepostError]:
        return [*self.errors, *(in_run(run.name, error) for run in self.runs for error in run.errors)]


def total(sizes: Iterable[Sizes]) -> Sizes:
    each = [*sizes]
    return Sizes(sum(size.original for size in each), sum(size.stored for size in each))


def of_store(catalog: Catalog, now: float) -> Report:
    marker = catalog.require()
    contents, url = catalog.scan(), catalog.store.url
    inventory = Inventory(SourceState(), {"store": TierState(contents, marker=marker)})
    plan = Plan(warnings=[*map(str, contents.unreadable.values())])
    run = _of_run(None, [Place("store", url, readable=True)], inventory, plan)
    return Report(PurePosixPath(url).name, "Store", now, [run])


def of_policy(policy: Policy, runs: Runs, now: float) -> Report:
    scanners, errors = runs.find()
    found = []
    for name, scanner in scanners.items():
        if is_not_a_run(name, inventory := scanner.scan()):
            continue
        places = [
            Place(tier, catalog.store.url, not inventory.tiers[tier].error)
            for tier, catalog in scanner.tiers.catalogs.items()
        ]
        if scanner.source:
            places.insert(0, Place(None, str(scanner.source.workspace.directory), not inventory.source.error))
        found.append(_of_run(name, places, inventory, make_plan(scanner.spec, inventory, now)))
    return Report(policy.owner, "Suspended policy" if policy.spec.suspend else "Policy", now, found, errors)


def _of_run(name: Run, places: list[Place], inventory: Inventory, plan: Plan) -> RunFacts:
    checkpoints = history.oldest_first(inventory.complete().values())
    forks, raws = inventory.forks(checkpoints), {raw.checkpoint.id for raw in inventory.source.raws}
    decisions = {(decision.checkpoint.id, decision.tier): decision for decision in plan.decisions}
    saves = []
    for c in checkpoints:
        held: dict[str | None, Holding] = {}
        if c.id in raws:
            held[None] = Holding(State.RAW, Sizes(c.original_bytes, c.original_bytes), decisions.get((c.id, None)))
        for tier, state in inventory.tiers.items():
            if copy := state.contents.copies.get(c.id):
                sizes = Sizes(c.original_bytes, copy.manifest.stored_bytes)
                held[tier] = Holding(_state(copy), sizes, decisions.get((c.id, tier)))
        pinned = c.id in inventory.pins
        saves.append(Save(c, pinned, history.is_abandoned(c, forks), held))
    return RunFacts(name, places, saves, forks, plan.actions, plan.warnings, inventory.errors())


def _state(copy: Copy) -> State:
    return State.DAMAGED if copy.damaged else State.VERIFIED if copy.verified else State.UNVERIFIED
