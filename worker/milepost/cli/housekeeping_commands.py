"""Commands that mark, remove or hand over what a store holds. None reads a checkpoint's bytes."""

import math
import os
import time
from contextlib import suppress
from dataclasses import replace

import click

from milepost.archive import removal
from milepost.archive.annotations import Annotation
from milepost.archive.attempt import stored_objects
from milepost.archive.catalog import Catalog, MarkerMissing
from milepost.archive.contents import Copy
from milepost.archive.manifest import new_token
from milepost.cli import views
from milepost.cli.options import PolicyFile, open_catalog, scan_store, selecting, with_policy
from milepost.cli.output import Output, reporting
from milepost.errors import Conflict, Corrupt, Invalid, MilepostError
from milepost.lifecycle import pinning, restoring
from milepost.lifecycle.records import take_up_handover
from milepost.lifecycle.restoring import Origin
from milepost.lifecycle.selection import Selector
from milepost.lifecycle.survey import Survey
from milepost.lifecycle.undeleting import find_deleted, undeletable
from milepost.policy.models import Restore
from milepost.units import format_duration, is_printable


def _copies_to_pin(store: str | None, file: PolicyFile | None, selector: Selector) -> list[Origin]:
    if file and store is None:
        # Whatever the policy says: a tier that is out of reach could keep its pin, or prune without one.
        return restoring.find_in_tiers(file.tiers(), Restore(), selector, None, needs_all=True)[0]
    if file or store is None:
        raise Invalid("give either a STORE or -f POLICY")
    catalog, contents = scan_store(store)
    return [Origin(None, catalog, selector.pick_copy(contents, catalog.store.url))]


@click.command()
@click.argument("store", required=False)
@reporting
@selecting
@with_policy(required=False)
def pin(output: Output, store: str | None, selector: Selector, file: PolicyFile | None) -> None:
    """Keep a checkpoint from being pruned anywhere.

    It is the latest unless one is picked. The pin goes with each copy, and a sync takes it to the last tier.
    """
    origins = _copies_to_pin(store, file, selector)
    pinning.pin([(origin.catalog, origin.copy.manifest) for origin in origins])
    copy = origins[0].copy
    output.say(f"pinned {views.label_with_id(copy.checkpoint)}")
    output.tell_operator(checkpoint=views.identity(copy.checkpoint))
    output.result({**views.identity(copy.checkpoint), "pinned": True})


@click.command()
@click.argument("store", required=False)
@reporting
@selecting
@with_policy(required=False)
def unpin(output: Output, store: str | None, selector: Selector, file: PolicyFile | None) -> None:
    """Remove a checkpoint's pin. With -f it goes from every tier now, and otherwise with the next sync."""
    origins = _copies_to_pin(store, file, selector)
    checkpoint = origins[0].copy.checkpoint
    was_pinned = pinning.unpin([origin.catalog for origin in origins], checkpoint)
    output.say(f"{'unpinned' if was_pinned else 'there is no pin on'} {views.label_with_id(checkpoint)}")
    output.tell_operator(checkpoint=views.identity(checkpoint))
    output.result({**views.identity(checkpoint), "pinned": False})


@click.command()
@click.argument("store")
@reporting
@selecting
@click.option("--metric", "pairs", multiple=True, required=True, metavar="NAME=VALUE", help="Repeatable.")
def annotate(output: Output, store: str, selector: Selector, pairs: tuple[str, ...]) -> None:
    """Give a checkpoint metrics for keep.best.

    It is the latest unless one is picked. A value of nan withdraws a metric.
    """
    metrics = dict(map(_parse_metric, pairs))
    catalog, contents = scan_store(store)
    checkpoint = selector.pick_copy(contents, catalog.store.url).checkpoint
    # Later than those before it, whatever the clocks that dated them.
    earlier = (found.at for found in contents.annotations if found.checkpoint == checkpoint.whole_id)
    at = max(time.time(), max(earlier, default=0) + 0.001)
    catalog.add(Annotation(token=new_token(), checkpoint=checkpoint.whole_id, at=at, metrics=metrics))
    now = views.metrics_in(catalog.scan()).get(checkpoint.id, {})
    listed = ", ".join(f"{name}={value:g}" for name, value in now.items())
    output.say(f"{views.label_with_id(checkpoint)} has {listed or 'no metrics'}")
    output.result({**views.identity(checkpoint), "metrics": now})


def _parse_metric(pair: str) -> tuple[str, float | None]:
    name, _, text = pair.rpartition("=")
    with suppress(ValueError):
        if name.strip() and is_printable(name):
            return name.strip(), value if math.isfinite(value := float(text)) else None
    raise Invalid(f"--metric {pair}: write a name and a number, such as eval_loss=1.25")


@click.command()
@click.argument("store")
@reporting
@selecting
@click.option("--purge", is_flag=True, help="Free its space now, also if it is deleted already. It cannot be undone.")
def delete(output: Output, store: str, selector: Selector, purge: bool) -> None:
    """Delete one checkpoint from a store. It must be picked, and not be pinned."""
    if selector.is_default:
        raise Invalid("say which checkpoint to delete, with --name, --id, --step or --as-of")
    catalog, contents = scan_store(store)
    reason, undo = "asked for with `milepost delete`", 0 if purge else catalog.require().undo or 0
    if selector.id and isinstance(contents.unreadable.get(selector.id), Corrupt):
        removal.delete(catalog, selector.id, None)
        undo = 0
        deleted, what = {"id": selector.id, "name": None, "step": None}, f"the damaged archive ({selector.id})"
    else:
        gone = {d.manifest.checkpoint.id: Copy(d.manifest) for d in undeletable(catalog, contents)} if purge else {}
        copy = selector.pick_copy(replace(contents, copies=gone | contents.copies), catalog.store.url)
        if copy.checkpoint.id not in gone:
            removal.delete(catalog, copy.checkpoint.id, copy.manifest, undo, reason)
        elif not removal.purge(catalog, copy.manifest):
            raise Conflict(f"{copy.checkpoint.name} is being brought back, read or written")
        deleted, what = views.identity(copy.checkpoint), views.label_with_id(copy.checkpoint)
    output.say(f"deleted {what}: {reason}")
    if undo:
        output.say(f"`milepost undelete` can bring it back for {format_duration(undo)}")
    output.result({**deleted, "deleted": True, "reason": reason})


@click.command()
@click.argument("store", required=False)
@reporting
@selecting
@with_policy(required=False)
@click.option("--all", "everything", is_flag=True, help="Everything that can still be brought back.")
@click.option("--no-pin", is_flag=True, help="Leave it to the keep rules, which may prune it again.")
def undelete(
    output: Output, store: str | None, selector: Selector, file: PolicyFile | None, everything: bool, no_pin: bool
) -> None:
    """Bring back what was pruned or deleted in a tier with `undo`.

    It comes back pinned, so that the next sync does not prune it again. `milepost list --deleted` shows what there is.
    """
    if everything != selector.is_default:
        raise Invalid("say what to bring back: one checkpoint with --name, --id, --step or --as-of, or else --all")
    found = find_deleted(_stores(store, file), None if everything else selector, store or "the policy")
    documents = []
    for one in found:
        checkpoint = one.checkpoint
        # A checkpoint's pin keeps the archives that go with it.
        is_pinned = not no_pin and (
            not (checkpoint.is_a_small_file or checkpoint.rest_of)
            if everything
            else checkpoint.id == found[0].checkpoint.id
        )
        try:
            stored_objects(one.catalog.store, one.deleted.manifest)
            at = pinning.prepare_pin([one.catalog], checkpoint) if is_pinned else None
            removal.undelete(one.catalog, one.deleted.manifest, at)
        except MilepostError as error:
            output.fail(error)
            continue
        output.say(
            f"brought back {views.label_with_id(checkpoint)}"
            + f" to {one.tier}" * bool(one.tier)
            + ", pinned" * is_pinned
        )
        documents.append({**views.identity(checkpoint), "tier": one.tier, "pinned": is_pinned})
    output.result(documents)


def _stores(store: str | None, file: PolicyFile | None) -> dict[str | None, Catalog]:
    if (store is None) == (file is None):
        raise Invalid("give either a STORE or -f POLICY")
    if not file:
        return {None: scan_store(str(store))[0]}
    states = (tiers := file.tiers()).scan()
    for error in filter(None, (state.error for state in states.values())):
        raise error
    return {name: tiers.catalogs[name] for name, state in states.items() if state.has_store}


@click.command()
@click.argument("store")
@reporting
@with_policy(required=False)
def adopt(output: Output, store: str, file: PolicyFile | None) -> None:
    """Give a store to a policy and its source. That is the one in -f, or else the next that syncs it.

    It also replaces a marker that is missing or damaged. With -f, a tier whose store is gone for good begins again.
    """
    catalog = open_catalog(store)
    is_a_tier = file and _is_a_tier(catalog, file)
    if file and is_a_tier:
        with suppress(Corrupt, MarkerMissing):
            catalog.initialise(file.policy.owner)
    owner = catalog.hand_over(file.policy.owner if file else None).owner
    if file and is_a_tier:
        with suppress(Invalid):  # Its source is not mounted here, and claims the store when it next syncs.
            output.warn(*map(str, take_up_handover(Survey(file.resolved()))))
    output.say(
        f"{catalog.store.url} now belongs to {f'the policy {owner}' if owner else 'the next policy that syncs it'}"
    )
    output.result({"store": catalog.store.url, "owner": owner})


def _is_a_tier(catalog: Catalog, file: PolicyFile) -> bool:
    try:
        urls = [tier.store.url for tier in file.tiers().catalogs.values()]
    except Invalid:  # Its claims are not mounted here.
        return False
    return catalog.store.url in urls or os.path.realpath(catalog.store.url) in urls


COMMANDS = (pin, unpin, annotate, delete, undelete, adopt)
