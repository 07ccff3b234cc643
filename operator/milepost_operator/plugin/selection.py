"""The options by which the plugin's commands select a run and a checkpoint."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from milepost.policy.metrics import parse_best
from milepost.policy.runs import check_run
from milepost_operator.plugin.kubectl import Kubectl
from milepost_operator.policy import EffectivePolicy, effective_policy

run_option = click.option("--run", metavar="NAME", help="Which run, if the policy has source.runs.")


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --run, and passes --step, --id and --best as `selection`, shaped as a CheckpointRestore's `checkpoint`."""

    @click.option("--step", type=click.IntRange(0), metavar="N", help="Pick the checkpoint of this step.")
    @click.option("--id", "id_", metavar="ID", help="Pick the checkpoint whose id starts with this.")
    @click.option("--best", metavar="METRIC[=min|max]", help="Pick the one with the best value of this metric.")
    @run_option
    @wraps(command)
    def wrapped(step: int | None, id_: str | None, best: str | None, **options: Any) -> None:
        parse_best(best)
        given = {"step": step, "id": id_, "best": best}
        command(selection={key: value for key, value in given.items() if value is not None}, **options)

    return wrapped


def read_policy(kubectl: Kubectl, name: str | None, run: str | None) -> EffectivePolicy:
    policy = effective_policy(kubectl.policy(name))
    check_run(policy.spec, run, "--run")
    return policy
