"""`kubectl milepost rollback`: asks, in the policy, that the job's next start go back to an earlier step."""

import json
import secrets
import time

import click

from milepost.errors import Invalid, NotFound
from milepost.units import format_time
from milepost_operator.objects import TRAINER_LABEL
from milepost_operator.plugin.kubectl import POLICIES, Kubectl, policy_argument, with_kubectl
from milepost_operator.plugin.selection import read_policy, run_option
from milepost_operator.plugin.status import checkpoints_of


@click.command()
@policy_argument
@click.option("--step", type=click.IntRange(0), required=True, metavar="N", help="The step to go back to.")
@run_option
@click.option("--dry-run", is_flag=True, help="Show what it would abandon, and change nothing.")
@with_kubectl
def rollback(kubectl: Kubectl, name: str | None, step: int, run: str | None, dry_run: bool) -> None:
    """Go back to an earlier checkpoint when the job next starts. It sets spec.restore.rollback."""
    policy = read_policy(kubectl, name, run)
    resource, name = policy.resource, policy.model.metadata.name
    if policy.spec.source is None:
        raise Invalid("the policy has no spec.source, so have the trainer load the earlier step")
    checkpoints = checkpoints_of(kubectl, resource, run)
    steps = sorted({c["step"] for c in checkpoints if "step" in c and c.get("resumable", True)})
    if step not in steps and any(checkpoint.get("step") == step for checkpoint in checkpoints):
        raise NotFound(f"step {step} cannot be resumed from, as `kubectl get checkpoints` shows")
    count = resource.get("status", {}).get("inventory", {}).get("checkpoints", 0)
    # Only the newest checkpoints have objects, so an older step may exist without one.
    has_unlisted = count > len(checkpoints_of(kubectl, resource) if run else checkpoints)
    if step not in steps and not (has_unlisted and step < min(steps, default=0)):
        newest = ", ".join(map(str, steps[-8:])) or "none"
        raise NotFound(f"there is no checkpoint of step {step}; the newest are {newest}")
    abandoned = [c["name"] for c in checkpoints if c.get("step", -1) > step and not c.get("abandoned")]
    stamp = format_time(time.time()).translate(str.maketrans("T", "-", "-:Z"))
    asked = {"id": f"{stamp}-{secrets.token_hex(2)}", "step": step, "run": run}
    verb = "would abandon" if dry_run else "abandons"
    lines = [f"going back to step {step} {verb} {', '.join(abandoned) or 'nothing'}"]
    if not dry_run:
        patch = json.dumps({"spec": {"restore": {"rollback": asked}}})
        kubectl.run("patch", f"{POLICIES}/{name}", "--type=merge", f"--patch={patch}")
        pods = f"the pods that are labelled {TRAINER_LABEL}={name}" + f" of the run {run}" * bool(run)
        lines.append(f"it is carried out at the next start: suspend and resume the job, or delete all {pods}")
    kubectl.report({**asked, "id": None if dry_run else asked["id"], "dryRun": dry_run, "abandoned": abandoned}, *lines)
