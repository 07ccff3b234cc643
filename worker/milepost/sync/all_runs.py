"""Syncs all the runs of a policy."""

from collections.abc import Callable

from milepost.archive.transfer import Transfer
from milepost.errors import MilepostError
from milepost.inventory.runs import Runs, about, in_run
from milepost.inventory.scanner import InventoryScanner
from milepost.planner.warnings import describe_left_out
from milepost.sync.executor import Done, Outcome, Scope, Sync, SyncState


class PolicySync:
    """Makes passes over a policy's runs. Runs take turns, so that neither a broken nor a busy one holds up others."""

    def __init__(self, runs: Runs, transfer: Transfer) -> None:
        self._runs, self.transfer = runs, transfer
        self._states: dict[InventoryScanner, SyncState] = {}

    def one_pass(self, scope: Scope, on_done: Callable[[Done], None]) -> Outcome:
        """Syncs until no run has more to do. `on_done` is told of each action as it ends."""
        done: list[Done] = []

        def record(one: Done) -> None:  # As it happens, since a run may yet end with an error and no outcome.
            done.append(one)
            on_done(one)

        while True:
            scanners, errors = self._runs.find()
            self._states = {scanner: self._states.get(scanner) or SyncState(scanner) for scanner in scanners.values()}
            outcomes = {}
            for run, scanner in scanners.items():
                try:
                    outcomes[run] = Sync(scanner, self.transfer, scope, record, run, self._states[scanner]).run()
                except MilepostError as error:
                    outcomes[run] = Outcome(errors=[error])
            if scope.is_outdated() or not any(outcome.has_more for outcome in outcomes.values()):
                break
        warnings = [about(run, warning) for run, outcome in outcomes.items() for warning in outcome.warnings]
        errors += [in_run(run, error) for run, outcome in outcomes.items() for error in outcome.errors]
        waiting = [one for outcome in outcomes.values() for one in outcome.waiting]
        left_out = [one for outcome in outcomes.values() for one in outcome.left_out]
        if beside := self._runs.left_out():
            warnings.append(describe_left_out(beside))
        return Outcome(done, warnings, errors, waiting, [*left_out, *((None, one) for one in beside)])
