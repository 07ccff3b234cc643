"""Puts transfers and pruning together."""

from collections.abc import Collection, Iterator

from milepost.archive.manifest import Checkpoint
from milepost.planner.actions import Action, Plan
from milepost.planner.flush import plan_flush
from milepost.planner.inventory import Inventory
from milepost.planner.pruning import Pruning
from milepost.planner.transfers import holdings_now, plan_transfers
from milepost.planner.upkeep import plan_upkeep
from milepost.planner.wishes import Wishes
from milepost.policy.keep import Keep
from milepost.policy.models import PolicySpec
from milepost.policy.source import COMPOSER_ROTATES
from milepost.units import seconds


def make_plan(
    spec: PolicySpec, inventory: Inventory, now: float, failed: Collection[tuple[str | None, str]] = ()
) -> Plan:
    """`failed` has the (tier, id) that could not be written or read just now. The other tiers do not wait."""
    wishes = Wishes(spec, inventory, now)
    before = holdings_now(wishes)
    transfers, after = ([], before) if spec.suspend else plan_transfers(wishes, failed)
    eventual = Pruning(wishes, after)
    decisions = list(eventual.decisions())
    # A deletion is ready only if what is stored and verified now justifies it, whatever becomes of the transfers.
    present = Pruning(wishes, before) if transfers else eventual
    allowed = {(d.checkpoint.id, d.tier) for d in (present.decisions() if transfers else decisions) if not d.keep}
    deletions = [
        Action(
            "prune" if decision.tier else "deleteRaw",
            decision.checkpoint,
            decision.reasons[0],
            decision.tier,
            relies_on=(relies_on := present.relies_on(decision)),
            # A copy that has just failed its check justifies nothing, whatever its last receipt says.
            ready=(decision.checkpoint.id, decision.tier) in allowed and not any(c in failed for c in relies_on),
        )
        for decision in decisions
        if not decision.keep
    ]
    transfers += [] if spec.suspend else plan_upkeep(wishes, decisions, failed)
    # Deletions come first, since the transfers may need the room; but not those that a transfer could prove wrong.
    to_be_read = {transfer.reads for transfer in transfers}
    early = {d.key for d in deletions if d.ready and to_be_read.isdisjoint((*d.relies_on, (d.tier, d.checkpoint.id)))}
    actions = [*(d for d in deletions if d.key in early), *transfers, *(d for d in deletions if d.key not in early)]
    return Plan(actions, decisions, list(_warnings(wishes)), wishes.lineage, plan_flush(wishes))


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


def _warnings(wishes: Wishes) -> Iterator[str]:
    inventory, source = wishes.inventory, wishes.inventory.source
    for id_ in sorted(wishes.lost):
        yield f"{wishes.checkpoints[id_].name} ({id_}) is damaged, and there is no other copy to repair it from"
    for tier in inventory.tiers.values():
        yield from map(str, (*tier.contents.unreadable.values(), *tier.contents.damaged_records.values()))
    whole: dict[str, list[str]] = {}
    for id_, reason in wishes.kept_whole.items():
        whole.setdefault(reason, []).append(wishes.checkpoints[id_].name)
    for reason, names in list(whole.items())[-5:]:
        yield f"keepWeights keeps all of {_some(names)}: {reason}"
    is_patient = wishes.spec.source and seconds(wishes.spec.source.settle)
    for unfinished in source.unfinished:
        if unfinished.was_finished or (unfinished.settled and is_patient):
            yield f"{unfinished.name} is not being archived: {unfinished.reason}"
    if rollback := wishes.rollback:
        found = [checkpoint for checkpoint in inventory.complete().values() if checkpoint.step == rollback.step]
        obstacle = f"will stop the job's next start: {'only its weights are left' if found else 'no such step'}"
        fate = "is carried out when the job next starts" if any(not c.weights_of for c in found) else obstacle
        yield f"the rollback {rollback.id} to step {rollback.step} {fate}"
    if asked := wishes.spec.restore.rollback:
        for fork in wishes.forks:
            if fork.rollback == asked.id and fork.step != asked.step + 1:
                yield f"the rollback {asked.id} went to step {fork.step - 1}; give the one to {asked.step} a new id"
    if wishes.spec.source is None and not wishes.checkpoints:
        yield "the policy has no spec.source, so it waits for the trainer to save archives into its first tier"
    if source.overlooked:
        yield f"not part of the series of checkpoints, and so not archived: {_some(source.overlooked)}"
    if wishes.latest and (unwanted := [c.name for c in wishes.out_of_order if not wishes.copies_wanted(c)]):
        yield f"{wishes.latest.name} counts as the latest by its step, although it was saved before {_some(unwanted)}"
    if source.shared_with and wishes.spec.raw_keep:
        record = source.shared_with[0]
        fix = f"if it is gone, remove {record}"
        yield f"no raw checkpoint is deleted, since the policy {record.name} has this source too; {fix}"
    if source.layout == "composer" and wishes.spec.raw_keep:
        yield f"no raw checkpoint is deleted, since {COMPOSER_ROTATES}"
    visible = [name for name in source.others if not name.startswith(".") and name != "lost+found"]
    if visible and source.layout is None:
        fix = "check spec.source.path and spec.source.layout, or describe the names in spec.source.custom"
        yield f"the source holds no checkpoint, only {_some(visible)}; {fix}"
    yield from _unreported("keep", [place.keep for _, place in wishes.spec.places()], wishes.lineage)
    yield from _unreported("keepWeights", [tier.keep_weights for tier in wishes.spec.tiers], wishes.saves)


def _unreported(field: str, rules: list[Keep | None], saves: list[Checkpoint]) -> Iterator[str]:
    reported = {metric for checkpoint in saves for metric in checkpoint.metrics}
    for metric in sorted({keep.best.metric for keep in rules if keep and keep.best} - reported) if saves else ():
        others = ", ".join(sorted(reported)) or "none"
        yield f"{field}.best keeps everything, because no checkpoint reports {metric} (reported: {others})"
