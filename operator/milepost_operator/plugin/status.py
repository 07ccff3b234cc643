"""`kubectl milepost status`: whether the run is safe, how much work would be lost now, and what is kept where."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import click

from milepost.errors import Invalid, MilepostError
from milepost.inventory.runs import with_run_name
from milepost.units import format_bytes, format_table, printable
from milepost_operator import lease
from milepost_operator.objects import Object
from milepost_operator.plugin.assessment import Assessment, ago
from milepost_operator.plugin.checkpoints import checkpoints_in_storage, checkpoints_of
from milepost_operator.plugin.fleet import show_fleet
from milepost_operator.plugin.kubectl import LEASES, Kubectl, policy_argument, with_kubectl
from milepost_operator.policy import effective_policy
from milepost_operator.resources.status import (
    Identity,
    InventoryReport,
    Recovery,
    RunReport,
    SaveReport,
    TierReport,
    UnhealthyRun,
)

_MOST_UNHEALTHY = 10


@click.command()
@policy_argument
@click.option("--run", metavar="NAME", help="Show only this run.")
@click.option("-A", "--all-namespaces", "is_fleet", is_flag=True, help="A line for every policy, worst first.")
@click.option("--check", is_flag=True, help="Exit with 1 unless every run is verified and the operator is running.")
@with_kubectl
def status(kubectl: Kubectl, name: str | None, run: str | None, is_fleet: bool, check: bool) -> None:
    """Show whether the run is safe, and what each tier keeps and why."""
    if is_fleet and (name or run):
        raise Invalid("-A shows every policy, so give no POLICY or --run with it")
    risks = show_fleet(kubectl) if is_fleet else [*filter(None, [_show_policy(kubectl, kubectl.policy(name), run)])]
    if check and risks:
        click.echo("\n".join(f"not safe: {printable(risk)}" for risk in risks), err=True)
        raise SystemExit(1)


def _show_policy(kubectl: Kubectl, policy: Object, run: str | None) -> str | None:
    """Returns why it is not safe."""
    found = Assessment(policy, _why_the_operator_is_down(kubectl))
    state, inventory = found.state, found.inventory
    checkpoints, of_run = _checkpoints(kubectl, found, run)
    with suppress(Invalid):  # An invalid policy has a status too, and is shown with its spec as it was written.
        policy["spec"] = effective_policy(policy).document()["spec"]
    risk, last = found.risk(run), inventory.tiers[-1] if inventory.tiers else None
    is_archived = (of_run and of_run.durable) or any(copy["verified"] for c in checkpoints for copy in c["copies"])
    if run and not (risk or is_archived):
        risk = f"the run {run} has no archive"
    latest = inventory.latest
    durable, durable_at = (last.latest, last.latest_saved_at) if last else (None, None)
    if of_run:
        latest, durable, durable_at = of_run.latest, of_run.durable, of_run.durable_saved_at
    unhealthy = [one for one in inventory.unhealthy if run in (None, one.run)]
    saves = [save for save in state.saves or () if run in (None, save.run)]
    recoveries = [recovery for recovery in state.recoveries if run in (None, recovery.run)]
    document = {
        "policy": policy["metadata"]["name"],
        "namespace": policy["metadata"]["namespace"],
        "ready": found.is_ready,
        "synced": found.is_synced,
        "safe": not risk,
        "health": unhealthy[0].health if run and unhealthy else of_run.health if of_run else inventory.health,
        "unhealthy": [one.document() for one in unhealthy],
        "latest": latest and latest.document(),
        "durable": durable.document() | {"savedAt": durable_at} if durable else None,
        "endedAt": of_run.ended_at if of_run else inventory.ended_at,
        "thinsAt": inventory.thins_at,
        "tiers": [tier.document() for tier in inventory.tiers],
        "saves": [save.document() for save in saves],
        "recoveries": [recovery.document() for recovery in recoveries],
        "pending": list(found.pending()),
        "problems": found.problems(),
        "checkpoints": checkpoints,
    }
    headline = "synced" if found.is_synced else "NOT PROTECTED" if inventory.unprotected else "ready"
    headline = "finished" if found.is_synced and inventory.ended_at else headline
    headline = (headline if found.is_ready else "NOT READY") + _bad_news(unhealthy)
    lines = [f"{document['namespace']}/{document['policy']}: {headline}"]
    lines += [f"Class:    {state.class_copy.name}"] if state.class_copy else []
    if latest and last:
        lines.append(f"Latest:   {latest.name}" + ", of all runs" * bool(inventory.runs and not of_run))
        lines.append(f"Durable:  {_durability(last, durable, durable_at, bool(document['endedAt']))}")
    else:
        lines.append(f"Latest:   {'none is left whole' if document['endedAt'] else 'no checkpoint has been seen yet'}")
    lines += [*_stored(inventory, ", of all runs" * bool(of_run)), *_ended(found, of_run)]
    lines += [f"Health:   {with_run_name(one.run, one.message)}" for one in unhealthy[:_MOST_UNHEALTHY]]
    if len(unhealthy) > _MOST_UNHEALTHY:
        lines.append(f"Health:   and {len(unhealthy) - _MOST_UNHEALTHY} more; `-o json` has them all")
    lines += _time_lost(saves, recoveries)
    lines += [f"Pending:  {text}" for text in document["pending"]]
    lines += [f"Problem:  {text}" for text in document["problems"]]
    if checkpoints:
        lines += ["", *_table(policy, checkpoints)]
    if (count := of_run.checkpoints if of_run else inventory.checkpoints) > len(checkpoints):
        lines.append(f"These are the newest {len(checkpoints)} of {count}; `milepost list` has the rest.")
    kubectl.report(document, *lines)
    return risk


def _checkpoints(kubectl: Kubectl, found: Assessment, run: str | None) -> tuple[list[Object], RunReport | None]:
    """The checkpoints to show, and the summary of `run`. A large sweep has objects for only some of its runs."""
    checkpoints, runs = checkpoints_of(kubectl, found.policy, run), found.inventory.runs or []
    if run is None:
        return checkpoints, None
    report = next((one for one in runs if one.name == run), None)
    is_unlisted = report is None and (found.inventory.run_count or 0) > len(runs)
    if is_unlisted or (report and report.checkpoints and not checkpoints):
        try:
            checkpoints = checkpoints_in_storage(kubectl, effective_policy(found.policy), run)
        except MilepostError as error:
            click.echo(f"warning: the run's checkpoints could not be listed: {printable(str(error))}", err=True)
    if report or not runs:
        return checkpoints, report
    line, last = [c for c in checkpoints if c["resumable"] and not c["abandoned"]], found.inventory.tiers[-1].name
    durable = [c for c in line if any(copy["tier"] == last and copy["verified"] for copy in c["copies"])]
    return checkpoints, RunReport(
        name=run,
        checkpoints=len(checkpoints),
        latest=Identity.model_validate(line[-1]) if line else None,
        durable=Identity.model_validate(durable[-1]) if durable else None,
        durable_saved_at=durable[-1]["savedAt"] if durable else None,
        health=line[-1].get("health") if line else None,
    )


def _why_the_operator_is_down(kubectl: Kubectl) -> str | None:
    """Checks the operator's Lease. A user who may not read it sees an outage in the conditions, a minute later."""
    with suppress(MilepostError):
        found = kubectl.get(LEASES, lease.NAME)
        return lease.why_lapsed(found, time.time()) if found else None
    return None


def _bad_news(unhealthy: list[UnhealthyRun]) -> str:
    """The end of the headline, such as "; DIVERGED" or "; 2 runs DIVERGED, 1 run SUSPECT"."""
    counts = Counter(one.health.upper() for one in unhealthy)
    parts = [f"{n} run{'s' * (n > 1)} {health}" if unhealthy[0].run else health for health, n in counts.items()]
    return f"; {', '.join(parts)}" if parts else ""


def _durability(last: TierReport, durable: Identity | None, saved_at: str | None, has_ended: bool) -> str:
    if durable and saved_at:
        return f"{durable.name} is verified in {last.name}, and was saved {ago(saved_at)} ago"
    if last.error:
        return f"unknown, since {last.name} cannot be read"
    return f"no whole checkpoint is in {last.name}" if has_ended else f"NOTHING is verified in {last.name} yet"


def _stored(inventory: InventoryReport, scope: str) -> Iterator[str]:
    if stored := sum(tier.stored_bytes for tier in inventory.tiers):
        original = sum(tier.original_bytes for tier in inventory.tiers)
        each = ", ".join(f"{tier.name} {format_bytes(tier.stored_bytes)}" for tier in inventory.tiers)
        yield f"Stored:   {each}{scope}; compression saves {format_bytes(original - stored)} ({original / stored:.2f}x)"


def _ended(found: Assessment, of_run: RunReport | None) -> Iterator[str]:
    if of_run and of_run.ended_at:
        yield f"Ended:    {ago(of_run.ended_at)} ago"
    elif not of_run and (end := found.describe_end()):
        yield f"Ended:    {end.removeprefix('ended ')}"
    elif not of_run and found.inventory.ended_runs:
        yield f"Ended:    {found.inventory.ended_runs} of {found.inventory.run_count} runs"


def _time_lost(saves: list[SaveReport], recoveries: list[Recovery]) -> Iterator[str]:
    if saves:
        longest = f", and at most {max(save.pause_seconds for save in saves):.2f} s for the last {len(saves)}"
        yield f"Pause:    {saves[-1].pause_seconds:.2f} s for the last save" + longest * (len(saves) > 1)
    if known := [recovery for recovery in recoveries if recovery.steps_lost is not None]:
        steps = f"{known[-1].steps_lost} step" + "s" * (known[-1].steps_lost != 1)
        yield f"Lost:     {steps} at the recovery {ago(known[-1].at)} ago"


def _table(policy: Object, checkpoints: list[Object]) -> list[str]:
    tiers, source = [tier["name"] for tier in policy["spec"].get("tiers", ())], policy["spec"].get("source", {})
    columns = {"RUN": "runs" in source, "SOURCE": "claimName" in source}
    header, rows = ["RUN", "CHECKPOINT", "ID", "AGE", "SIZE", "SOURCE", *(tier.upper() for tier in tiers), "HEALTH"], []
    for checkpoint in checkpoints:
        copies = {copy["tier"]: copy for copy in checkpoint["copies"]}
        name = checkpoint["name"] + " (abandoned)" * checkpoint.get("abandoned", False)
        name += " (not resumable)" * (not checkpoint.get("resumable", True))
        name += " (compact, not exact)" * (not checkpoint.get("exact", True))
        facts = [checkpoint.get("run", ""), name, checkpoint["id"][:8], ago(checkpoint["savedAt"]), checkpoint["size"]]
        places = [_why(checkpoint.get("sourceReasons")), *(_copy(copies.get(tier)) for tier in tiers)]
        health = ": ".join(filter(None, (checkpoint.get("health", "-"), checkpoint.get("healthReason"))))
        rows.append([*facts, *places, health])
    shown = [number for number, title in enumerate(header) if number >= 6 or columns.get(title, True)]
    return format_table([[row[number] for number in shown] for row in (header, *rows)])


def _why(reasons: list[str] | None) -> str:
    return ", ".join(reasons).replace("no keep rules, so everything stays", "keeps all") if reasons else "-"


def _copy(copy: Object | None) -> str:
    if copy is None:
        return "-"
    return "DAMAGED" if copy["damaged"] else _why(copy["reasons"]) + " (not read back yet)" * (not copy["verified"])
