"""Plans what must be written or read back, so that each tier holds what it should."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from milepost.format.manifest import Checkpoint
from milepost.planner.actions import Action, Stage
from milepost.planner.desired_state import DesiredState
from milepost.policy.tier import Tier
from milepost.repository.contents import Copy
from milepost.units import seconds

DAMAGED = "its copy there is damaged"


class CopyState(NamedTuple):
    """All that pruning needs to know of a copy, whether it exists or is only planned."""

    verified: bool
    needs_gpu: bool


CopyStates = dict[str, dict[str, CopyState]]


def is_long_lived(checkpoint: Checkpoint) -> bool:
    """Such an archive outlives the run, so it is never written with `ans`, which only a GPU's library reads."""
    return bool(checkpoint.weights_of or checkpoint.run_file)


def copy_states(desired: DesiredState) -> CopyStates:
    return {
        name: {id_: CopyState(copy.verified, copy.manifest.needs_gpu) for id_, copy in tier.contents.copies.items()}
        for name, tier in desired.inventory.tiers.items()
    }


def plan_transfers(
    desired: DesiredState, failed: Collection[tuple[str | None, str]]
) -> tuple[list[Action], CopyStates]:
    """The actions, and what the tiers hold after them. `failed` has the (tier, id) that are not to be tried again."""
    after = copy_states(desired)
    actions = [action for c in desired.newest_first for action in _for_checkpoint(desired, c, failed, after)]
    # The latest goes everywhere first. Then come the raw ones, which the trainer's own rotation may soon delete.
    actions.sort(key=lambda a: (a.checkpoint is not desired.latest, not a.reads_the_source, not a.checkpoint.resumable))
    return actions, after


def _for_checkpoint(
    desired: DesiredState, checkpoint: Checkpoint, failed: Collection[tuple[str | None, str]], after: CopyStates
) -> Iterator[Action]:
    id_, tiers = checkpoint.id, desired.inventory.tiers
    sound = {name: c for name, tier in tiers.items() if (c := tier.contents.copies.get(id_)) and not c.damaged}
    origin = best_origin(desired, id_, failed)
    is_ans = desired.spec.compression.algorithm == "ans" and not is_long_lived(checkpoint)
    needs_gpu = sound[origin].manifest.needs_gpu if origin else is_ans
    for tier in desired.spec.tiers:
        name, state = tier.name, tiers[tier.name]
        unreadable = state.contents.unreadable.get(id_)
        if state.error or (name, id_) in failed or (unreadable and unreadable.reason != "Corrupt"):
            continue
        if copy := sound.get(name):
            if id_ in desired.tiers[name] and (is_due(tier, copy, desired.now) or not copy.verified):
                yield verification(checkpoint, name, copy)
                after[name][id_] = CopyState(True, copy.manifest.needs_gpu)
        elif reasons := desired.tiers[name].get(id_):
            why = DAMAGED if unreadable or id_ in state.contents.copies else ", ".join(reasons)
            if origin:
                yield Action("copy", checkpoint, why, name, origin, ready=origin in sound, stage=stage_for(needs_gpu))
            elif first := _first_copy(desired, checkpoint, why, name, failed):
                yield first
                origin = name
            else:
                continue
            after[name][id_] = CopyState(True, needs_gpu)


def _first_copy(
    desired: DesiredState, checkpoint: Checkpoint, why: str, tier: str, failed: Collection[tuple[str | None, str]]
) -> Action | None:
    if checkpoint.id in desired.raw_ids or not checkpoint.weights_of:
        return Action("archive", checkpoint, why, tier, stage=stage_for(not checkpoint.is_a_small_file))
    origin = best_origin(desired, checkpoint.weights_of, failed)
    if origin or checkpoint.weights_of in desired.raw_ids:
        return Action("strip", checkpoint, why, tier, origin, stage="compress")
    return None


def best_origin(desired: DesiredState, id_: str, failed: Collection[tuple[str | None, str]]) -> str | None:
    """The tier to copy a checkpoint from. None if there is none, or if the source's own files serve better."""
    ranks = {
        name: ((name, id_) in failed, copy.manifest.needs_gpu, not copy.verified)
        for name, tier in desired.inventory.tiers.items()
        if (copy := tier.contents.copies.get(id_)) and not copy.damaged
        if (name, id_) not in failed or id_ not in desired.raw_ids
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def is_due(tier: Tier, copy: Copy, now: float) -> bool:
    return tier.verify is not None and now - (copy.verified_at or 0) >= seconds(tier.verify.every)


def verification(checkpoint: Checkpoint, tier: str, copy: Copy) -> Action:
    why = "its last check is too old" if copy.verified else "it has not been read back yet"
    return Action("verify", checkpoint, why, tier, stage=stage_for(copy.manifest.needs_gpu))


def stage_for(needs_gpu: bool) -> Stage:
    return "compress" if needs_gpu else "tier"
