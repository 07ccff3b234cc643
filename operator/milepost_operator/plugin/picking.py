"""What the commands that act on a checkpoint share: picking it, and waiting for the cluster."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import click

from milepost.policy.models import Policy
from milepost.policy.runs import check_run
from milepost_operator.kube import Object
from milepost_operator.plugin.kubectl import Kubectl
from milepost_operator.resources.policy import parse_policy

T = TypeVar("T")
run_option = click.option("--run", metavar="NAME", help="Which run, if the policy has source.runs.")


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Passes `picked`, as a CheckpointRestore's `checkpoint`."""

    @click.option("--step", type=click.IntRange(0), metavar="N", help="Pick the checkpoint of this step.")
    @click.option("--id", "id_", metavar="ID", help="Pick the checkpoint whose id starts with this.")
    @run_option
    @wraps(command)
    def wrapped(step: int | None, id_: str | None, **options: Any) -> None:
        command(picked={key: value for key, value in (("step", step), ("id", id_)) if value is not None}, **options)

    return wrapped


def read_policy(kubectl: Kubectl, name: str | None, run: str | None) -> tuple[Object, Policy]:
    policy = parse_policy(resource := kubectl.policy(name))
    check_run(policy.spec, run, "--run")
    return resource, policy


def wait_for(look: Callable[[], T | None], seconds: float = float("inf")) -> T | None:
    deadline = time.monotonic() + seconds
    while (found := look()) is None and time.monotonic() < deadline:
        time.sleep(1)
    return found
