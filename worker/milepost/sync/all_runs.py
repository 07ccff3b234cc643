"""Syncs all the runs of a policy."""

import time
from collections.abc import Callable

from milepost.archive.transfer import Transfer
from milepost.errors import MilepostError
from milepost.inventory.polling import RunSearchSchedule
from milepost.inventory.runs import Run, Runs, in_run, with_run_name
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.warnings import describe_left_out
from milepost.sync.executor import DoneAction, Sync, SyncResult, SyncScope, SyncState

# A pass that began with a few runs looks at the others this often, in case they have had saves since.
OTHER_RUNS_SECONDS = 300


class PolicySync:
    """Makes passes over a policy's runs. Runs take turns, so that neither a broken nor a busy one holds up others."""

    def __init__(self, runs: Runs, transfer: Transfer) -> None:
        self._runs, self.transfer = runs, transfer
        self._states: dict[InventoryScanner, SyncState] = {}
        self._search, self._has_failed = RunSearchSchedule(), False

    def one_pass(self, scope: SyncScope, on_done: Callable[[DoneAction], None]) -> SyncResult:
        """Syncs until no run has more to do. `on_done` is told of each action as it ends."""
        done: list[DoneAction] = []

        def record(one: DoneAction) -> None:  # As it happens, since a run may yet end with an error and no outcome.
            done.append(one)
            on_done(one)

        outcomes: dict[Run, SyncResult] = {}
        others_at = time.monotonic() + OTHER_RUNS_SECONDS
        while True:
            pollers = [state.poller for state in self._states.values()]
            scanners, errors = self._runs.find(not scope.is_polling or self._search.is_due(pollers, self._has_failed))
            self._has_failed = bool(errors)
            self._states = {scanner: self._states.get(scanner) or SyncState(scanner) for scanner in scanners.values()}
            if scope.first_runs and time.monotonic() < others_at:
                busy = {*scope.first_runs, *(run for run, outcome in outcomes.items() if outcome.has_more)}
                scanners = {run: scanner for run, scanner in scanners.items() if run is None or run in busy}
            else:
                others_at = time.monotonic() + OTHER_RUNS_SECONDS
            outcomes = {}
            for run, scanner in scanners.items():
                try:
                    outcomes[run] = Sync(scanner, self.transfer, scope, record, run, self._states[scanner]).run()
                except MilepostError as error:
                    outcomes[run] = SyncResult(errors=[error])
            if scope.is_outdated() or not any(outcome.has_more for outcome in outcomes.values()):
                break
        warnings = [with_run_name(run, warning) for run, outcome in outcomes.items() for warning in outcome.warnings]
        errors += [in_run(run, error) for run, outcome in outcomes.items() for error in outcome.errors]
        waiting = [one for outcome in outcomes.values() for one in outcome.waiting]
        left_out = [one for outcome in outcomes.values() for one in outcome.left_out]
        if beside := self._runs.left_out():
            warnings.append(describe_left_out(beside))
        health = [with_run_name(run, text) for run, outcome in outcomes.items() for text in outcome.health_warnings]
        hooks = {run: found for outcome in outcomes.values() for run, found in outcome.hooks.items()}
        left_out += [(None, one) for one in beside]
        return SyncResult(done, warnings, errors, waiting, left_out, health, hooks=hooks)
