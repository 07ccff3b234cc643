"""`milepost deletions`, which reads the deletion log."""

import click

from milepost.cli.options import PolicyFile, stores_of, warn_of_no_store, with_policy
from milepost.cli.output import Output, subcommand
from milepost.repository.deletion_log import read_log
from milepost.units import format_bytes, format_time


@subcommand()
@click.argument("store", required=False)
@with_policy(required=False)
@click.option("--last", type=click.IntRange(0), default=100, metavar="N", help="How many; 0 is all.  [default: 100]")
def deletions(output: Output, store: str | None, file: PolicyFile | None, last: int) -> None:
    """Show what has been deleted, when and why, oldest first."""
    found, catalogs = [], stores_of(store, file)
    if file and not catalogs:
        warn_of_no_store(output, file)
    for tier, catalog in catalogs.items():
        entries, damage = read_log(catalog.store, last and last + 1)
        held = {copy.manifest.copy_id for copy in catalog.scan().copies.values()}
        found += [(entry, tier, entry.copy_id in held) for entry in entries]
        output.warn(*map(str, damage))
    found.sort(key=lambda one: one[0].at)
    rows, documents = [], []
    for entry, tier, is_back in found[-last:]:
        name = (entry.name or "-") + " (weights only)" * bool(entry.weights_of)
        name += "" if entry.exact else " (compact, not exact)"
        place = "(source)" if entry.from_source else tier or "(store)"
        step, size = "-" if entry.step is None else str(entry.step), format_bytes(entry.bytes or 0)
        size += f" (and {format_bytes(entry.shared_bytes)} shared)" * bool(entry.shared_bytes)
        rows.append(
            [format_time(entry.at), entry.id, name, step, place, size, "(it is back) " * is_back + entry.reason]
        )
        facts = entry.model_dump(by_alias=True, exclude={"at", "copy_id", *(entry.model_extra or ())})
        documents.append({"deletedAt": format_time(entry.at), **facts, "tier": tier, "back": is_back})
    output.table(["DELETED", "ID", "NAME", "STEP", "FROM", "SIZE", "REASON"], rows)
    if len(found) > len(rows):
        output.say("--last 0 also shows the earlier ones.")
    output.result(documents)
