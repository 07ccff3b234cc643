"""Plans the archives, copies, checks and repairs that bring each tier to its desired state, and a flush."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from milepost.format.checkpoint import Checkpoint, Form
from milepost.planner import history
from milepost.planner.actions import Action, Decision, Kind, Stage
from milepost.planner.desired_state import DesiredState
from milepost.planner.inventory import Inventory
from milepost.planner.run_files import file_of
from milepost.policy.tier import Tier
from milepost.repository.contents import Copy
from milepost.units import seconds

_DAMAGED, _DISRUPTED = "its copy there is damaged", "training was disrupted"
_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 600, 24 * 3600


class CopyState(NamedTuple):
    """All that pruning needs to know of a copy, whether the copy exists or is only planned."""

    verified: bool
    needs_gpu: bool


CopyStates = dict[str, dict[str, CopyState]]


def is_long_lived(checkpoint: Checkpoint) -> bool:
    """Whether the archive is meant to outlive the run. It is then never written with `ans`, which needs a GPU."""
    return checkpoint.form != Form.WHOLE or bool(checkpoint.run_file)


def copy_states(desired: DesiredState) -> CopyStates:
    """The copies that exist at present, by tier and id."""
    return {
        name: {id_: CopyState(copy.verified, copy.manifest.needs_gpu) for id_, copy in tier.contents.copies.items()}
        for name, tier in desired.inventory.tiers.items()
    }


class TransferPlanner:
    """Plans transfers. `failed` has the (tier, id) pairs that have just failed, and are not to be tried again."""

    def __init__(self, desired: DesiredState, failed: Collection[tuple[str | None, str]]) -> None:
        self._desired, self._failed, self._tiers = desired, failed, desired.inventory.tiers
        self.after = copy_states(desired)
        """What the tiers will hold once the actions of `for_wanted` are done."""

    def for_wanted(self) -> list[Action]:
        """Gives each tier a verified copy of every checkpoint that it should hold."""
        actions, latest = [a for c in self._desired.newest_first for a in self._for_checkpoint(c)], self._desired.latest
        # The latest goes everywhere first. Then come raw checkpoints, which the trainer's rotation may soon delete.
        actions.sort(key=lambda a: (a.checkpoint is not latest, not a.reads_the_source, not a.checkpoint.resumable))
        return actions

    def for_others_kept(self, decisions: Iterable[Decision]) -> Iterator[Action]:
        """Checks and repairs the copies that stay although no rule selects them, such as abandoned ones."""
        desired, kept = self._desired, {(d.tier, d.checkpoint.id) for d in decisions if d.keep}
        for tier in desired.spec.tiers:
            name, contents = tier.name, self._tiers[tier.name].contents
            # A copy with a damaged manifest is always repaired, since only a readable copy can be pruned.
            ids = [id_ for id_, error in contents.unreadable.items() if error.reason == "Corrupt"]
            for id_ in (*ids, *(id_ for id_ in contents.copies if (name, id_) in kept)):
                checkpoint, copy = desired.checkpoints.get(id_), contents.copies.get(id_)
                if checkpoint is None or id_ in desired.tiers[name] or (name, id_) in self._failed:
                    continue
                if copy and not copy.damaged:
                    if _is_check_due(tier, copy, desired.now):
                        yield _verification(checkpoint, name, copy)
                elif origin := self._best_origin(id_):
                    needs_gpu = self._tiers[origin].contents.copies[id_].manifest.needs_gpu
                    yield Action("copy", checkpoint, _DAMAGED, name, origin, stage=_stage(needs_gpu))
                elif id_ in desired.raw_ids:
                    yield Action("archive", checkpoint, _DAMAGED, name, stage="compress")
                elif copy:
                    # A worker repairs packs before it plans, so this action also has the operator start one.
                    others = desired.damaged_packs.tiers_to_repair_from(id_)
                    hope = f"{others[0]} has the same packs" if others else "there is nothing to repair it from"
                    if _is_recheck_due(tier, copy, desired.now, may_be_repaired=bool(others)):
                        why = f"it failed its last check, and {hope}"
                        yield Action("verify", checkpoint, why, name, stage=_stage(copy.manifest.needs_gpu))

    def _for_checkpoint(self, checkpoint: Checkpoint) -> Iterator[Action]:
        desired, id_ = self._desired, checkpoint.id
        sound, origin = desired.inventory.sound_copies(id_), self._best_origin(id_)
        is_ans = desired.spec.compression.algorithm == "ans" and not is_long_lived(checkpoint)
        needs_gpu = sound[origin].manifest.needs_gpu if origin else is_ans
        for tier in desired.spec.tiers:
            name, state = tier.name, self._tiers[tier.name]
            unreadable = state.contents.unreadable.get(id_)
            if state.error or (name, id_) in self._failed or (unreadable and unreadable.reason != "Corrupt"):
                continue
            if copy := sound.get(name):
                if id_ in desired.tiers[name] and (_is_check_due(tier, copy, desired.now) or not copy.verified):
                    yield _verification(checkpoint, name, copy)
                    self.after[name][id_] = CopyState(True, copy.manifest.needs_gpu)
            elif reasons := desired.tiers[name].get(id_):
                why = _DAMAGED if unreadable or id_ in state.contents.copies else ", ".join(reasons)
                if origin:
                    yield Action("copy", checkpoint, why, name, origin, ready=origin in sound, stage=_stage(needs_gpu))
                elif first := self._first_copy(checkpoint, why, name):
                    yield first
                    origin = name
                else:
                    continue
                self.after[name][id_] = CopyState(True, needs_gpu)

    def _first_copy(self, checkpoint: Checkpoint, why: str, tier: str) -> Action | None:
        if checkpoint.id in self._desired.raw_ids or checkpoint.form == Form.WHOLE:
            return Action("archive", checkpoint, why, tier, stage=_stage(not checkpoint.is_a_small_file))
        original = self._desired.originals.get(checkpoint.id, checkpoint.whole_id)
        if (origin := self._best_origin(original)) or original in self._desired.raw_ids:
            kind: Kind = "strip" if checkpoint.weights_of else "compact"
            return Action(kind, checkpoint, why, tier, origin, stage="compress", original=original)
        return None

    def _best_origin(self, id_: str) -> str | None:
        """The tier to copy from, if any. A copy that has just failed is used only if the source lacks the files."""
        ranks = {
            name: ((name, id_) in self._failed, copy.manifest.needs_gpu, not copy.verified)
            for name, copy in self._desired.inventory.sound_copies(id_).items()
            if (name, id_) not in self._failed or id_ not in self._desired.raw_ids
        }
        return min(ranks, key=ranks.__getitem__, default=None)


def plan_flush(desired: DesiredState) -> list[Action]:
    """Plans the quickest way to get the newest complete checkpoint into the last tier without a GPU."""
    inventory, last = desired.inventory, desired.spec.tiers[-1].name
    raws = {raw.checkpoint.id: raw.checkpoint for raw in inventory.source.raws if raw.settled or raw.sealed}
    usable = [c for c in (raws | desired.checkpoints).values() if c.id not in desired.lost]
    lineage = history.lineage(usable, inventory.forks(usable))
    # A tier that afterFinish applies to might prune again what a flush has brought.
    if desired.spec.suspend or inventory.tiers[last].error or not lineage or last in desired.thinned:
        return []
    newest = lineage[-1]
    rest = [c for c in usable if c.rest_of == newest.id]
    # The source may be lost in the disruption, so the run files that a resume reads go too, settled or not.
    versions = [raw.checkpoint for raw in inventory.source.run_files]
    needed = [version for version in versions if file_of(version).role != "model"]
    in_source = raws.keys() | {version.id for version in needed}
    return [action for c in (newest, *rest, *needed) for action in _to_tier(inventory, c, last, c.id in in_source)]


def _to_tier(inventory: Inventory, checkpoint: Checkpoint, last: str, is_in_source: bool) -> list[Action]:
    sound = inventory.sound_copies(checkpoint.id)
    if last in sound or checkpoint.id in inventory.tiers[last].contents.unreadable:
        return []
    if origin := next((name for name, copy in sound.items() if not copy.manifest.needs_gpu), None):
        return [Action("copy", checkpoint, _DISRUPTED, last, origin, stage="flush")]
    return [Action("archive", checkpoint, _DISRUPTED, last, stage="flush")] if is_in_source else []


def _is_check_due(tier: Tier, copy: Copy, now: float) -> bool:
    return tier.verify is not None and now - (copy.verified_at or 0) >= seconds(tier.verify.every)


def _is_recheck_due(tier: Tier, copy: Copy, now: float, may_be_repaired: bool) -> bool:
    """Whether to read a damaged copy again, in case the fault was in a reader, a proxy or a file server.

    The wait is the copy's age at its last failure. So it doubles with each failure, and is shortest for new copies.
    """
    failed_at = copy.damaged_at or now
    age = 0 if may_be_repaired else failed_at - copy.committed_at
    wait = min(max(age, _SOONEST_RECHECK_SECONDS), _LATEST_RECHECK_SECONDS)
    return now - failed_at >= (min(wait, seconds(tier.verify.every)) if tier.verify else wait)


def _verification(checkpoint: Checkpoint, tier: str, copy: Copy) -> Action:
    why = "its last check is too old" if copy.verified else "it has not been read back yet"
    return Action("verify", checkpoint, why, tier, stage=_stage(copy.manifest.needs_gpu))


def _stage(needs_gpu: bool) -> Stage:
    return "compress" if needs_gpu else "tier"
