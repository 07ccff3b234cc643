"""Decides which checkpoints await the hook. They are archived and kept until a record says that it has ended."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from milepost.format.annotations import HookOutcome
from milepost.format.checkpoint import Checkpoint
from milepost.planner import history
from milepost.planner.inventory import Inventory, annotations_in
from milepost.policy.on_checkpoint import OnCheckpoint
from milepost.units import seconds

AWAITS_HOOK = "awaits onCheckpoint"
_Position = tuple[int, int]


@dataclass(frozen=True)
class HookSchedule:
    """Where the hook stands for each of a run's checkpoints. It runs once for a save, whatever variants that has."""

    waiting: list[Checkpoint] = field(default_factory=list)
    """The checkpoints that wait for their turn, oldest first."""
    ready: list[Checkpoint] = field(default_factory=list)
    """Those of them that it can run for now, since they have an archive."""
    running: list[Checkpoint] = field(default_factory=list)
    """The checkpoints that have a Job whose outcome is not on record yet."""
    skipped: list[Checkpoint] = field(default_factory=list)
    """The checkpoints that `newestOnly` or `within` passes over."""
    held: list[Checkpoint] = field(default_factory=list)
    """The checkpoints that must have an archive, and keep those that they have."""
    outcomes: dict[_Position, HookOutcome] = field(default_factory=dict)
    """The outcome that counts for each save that has one."""


def schedule_hook(
    hook: OnCheckpoint | None, inventory: Inventory, saves: Sequence[Checkpoint], now: float
) -> HookSchedule:
    """`saves` are the usable checkpoints that are not abandoned, oldest first."""
    if hook is None:
        return HookSchedule()
    checkpoints = {id_: c for id_, c in inventory.checkpoints().items() if history.in_history(c)}
    outcomes = _outcomes(hook, inventory, list(checkpoints.values()))
    jobs = (checkpoints[job.id] for job in inventory.workload.hook_jobs if job.id in checkpoints)
    running = [checkpoint for checkpoint in jobs if history.position(checkpoint) not in outcomes]
    has_had_its_turn = {*outcomes, *map(history.position, running)}
    selected = _one_of_each(saves, inventory)
    if hook.every_steps:
        selected = _first_after_each_multiple(hook.every_steps, selected)
    without_a_turn = due = [c for c in selected if history.position(c) not in has_had_its_turn]
    if hook.newest_only:
        turns = [position for position in map(history.position, selected) if position in has_had_its_turn]
        due = [c for c in due if not turns or history.position(c) > turns[-1]]
    oldest = now - seconds(hook.within) if hook.within else float("-inf")
    archived = [c for c in due if inventory.sound_copies(c.id)]
    waiting, ready = ([c for c in among if c.saved_at >= oldest] for among in (due, archived))
    if hook.newest_only:  # The newest may have no archive yet. Waiting for that, a fast trainer would get no run.
        waiting, ready = list({c.id: c for c in (*ready[-1:], *waiting[-1:])}.values()), ready[-1:]
    # A worker knows only of the Jobs that are older than itself. So an archive stays while a younger one may have it.
    may_be_running = (c for c in archived if c.saved_at >= oldest - seconds(hook.timeout))
    held, waiting_ids = {c.id: c for c in (*running, *waiting, *may_be_running)}, {c.id for c in waiting}
    skipped = [c for c in without_a_turn if c.id not in waiting_ids]
    return HookSchedule(waiting, ready, running, skipped, [*held.values()], outcomes)


def _outcomes(hook: OnCheckpoint, inventory: Inventory, checkpoints: list[Checkpoint]) -> dict[_Position, HookOutcome]:
    """Of the outcomes that still count for a save, a success comes before a failure."""
    positions = {c.whole_id: history.position(c) for c in checkpoints}
    records = [(r.hook, r.checkpoint) for r in annotations_in(inventory.tiers) if r.hook and r.checkpoint in positions]
    records.sort(key=lambda record: record[0].has_succeeded)
    return {positions[id_]: one for one, id_ in records if hook.accepts(one.revision, one.has_succeeded)}


def _one_of_each(saves: Sequence[Checkpoint], inventory: Inventory) -> list[Checkpoint]:
    """One variant of each save: a whole one before its weights, then an archived one, then the fullest."""
    variants = defaultdict(list)
    for save in (save for save in saves if not save.rest_of):
        variants[history.position(save)].append(save)
    return [
        max(reversed(found), key=lambda c: (c.id == c.whole_id, bool(inventory.sound_copies(c.id))))
        for found in variants.values()
    ]


def _first_after_each_multiple(interval: int, saves: list[Checkpoint]) -> list[Checkpoint]:
    """Like the keep rule, but a save does not become the first after its multiple when the one before is pruned."""

    def is_first(save: Checkpoint, step_before: int) -> bool:
        step = save.step or 0
        multiple = step - step % interval
        if step == multiple or step_before >= multiple:
            return step == multiple
        fork_step = save.forks[-1].step if save.forks else 0
        earlier = (s.step for s in save.observed if s.timeline == save.timeline or s.step < fork_step)
        return not any(multiple <= other < step for other in earlier)

    steps = pairwise([0, *(save.step or 0 for save in saves)])
    return [save for save, (before, _) in zip(saves, steps, strict=True) if is_first(save, before)]
