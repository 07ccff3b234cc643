"""`kubectl milepost pin` and `unpin`."""

import click

from milepost_operator.kube import Object
from milepost_operator.plugin.commands import finished_job
from milepost_operator.plugin.kubectl import Kubectl, policy_argument, with_kubectl
from milepost_operator.plugin.picking import read_policy, selecting


@click.command()
@policy_argument
@selecting
@with_kubectl
def pin(kubectl: Kubectl, name: str | None, picked: Object, run: str | None) -> None:
    """Keep a checkpoint from being pruned anywhere. By default, it is the latest that is archived."""
    _change_pin(kubectl, "pin", name, picked, run)


@click.command()
@policy_argument
@selecting
@with_kubectl
def unpin(kubectl: Kubectl, name: str | None, picked: Object, run: str | None) -> None:
    """Remove a checkpoint's pin from every tier."""
    _change_pin(kubectl, "unpin", name, picked, run)


def _change_pin(kubectl: Kubectl, verb: str, name: str | None, picked: Object, run: str | None) -> None:
    """A pin is a record in storage, so that it outlives the cluster. Writing it takes a Job."""
    resource, policy = read_policy(kubectl, name, run)
    options = [f"--{key}={value}" for key, value in (picked | {"run": run}).items() if value is not None]
    with finished_job(kubectl, resource, policy.spec, [verb, *options]) as (_, state):
        kubectl.report(state.result.get("checkpoint", {}) | {"pinned": verb == "pin"}, *state.result.get("lines", ()))
