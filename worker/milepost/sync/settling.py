"""`sync --wait`: syncs again and again until what was settling at the start has been archived."""

import time
from collections.abc import Callable
from dataclasses import replace

from milepost.planner.warnings import first_few
from milepost.policy.models import PolicySpec
from milepost.sync.executor import SyncResult
from milepost.units import seconds

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.5, 5


def until_settled(one_pass: Callable[[], SyncResult], spec: PolicySpec, say: Callable[[str], None]) -> SyncResult:
    """Repeats `one_pass` while saves settle. Run files get one settle time, since a log may always be changing."""
    outcome, pause = one_pass(), _FIRST_PAUSE_SECONDS
    awaited = {(run, one.name, one.step) for run, one in outcome.waiting if one.is_settling}
    done, warnings = list(outcome.done), list[str]()
    deadline = time.monotonic() + (seconds(spec.source.settle) if spec.source else 0)
    if awaited:
        say(f"waiting for {first_few(sorted(name for _, name, _ in awaited))} to settle")
    while awaited and not outcome.errors:
        warnings += outcome.warnings
        time.sleep(pause)
        pause, is_last_look = min(2 * pause, _LAST_PAUSE_SECONDS), time.monotonic() > deadline
        done += (outcome := one_pass()).done
        settling = {(run, one.name, one.step) for run, one in outcome.waiting if one.is_settling}
        awaited = {key for key in awaited & settling if key[2] is not None or not is_last_look}
    return replace(outcome, done=done, warnings=list(dict.fromkeys([*warnings, *outcome.warnings])))
