"""Finds the last good checkpoint for a resume, and decides whether `restore.onDiverged` goes back to it."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from milepost.archive.statistics.raw import measure_files
from milepost.errors import Diverged, NotFound
from milepost.format.checkpoint import Checkpoint, Fork
from milepost.format.statistics import Statistics
from milepost.planner.health.verdicts import WayBack, describe_verdict, name_with_step, way_back
from milepost.planner.inventory import Inventory
from milepost.planner.run_files import Versions
from milepost.planner.warnings import first_few
from milepost.policy.models import RollbackRequest

MOST_AUTOMATIC_ROLLBACKS = 3
_AUTOMATIC = "diverged."  # A user's own id cannot have a dot.


class HealthCheck:
    """The verdicts on a lineage. Unlike a plan, it can read the raw checkpoints that have not been archived yet."""

    def __init__(
        self, inventory: Inventory, lineage: Sequence[Checkpoint], forks: Sequence[Fork], threads: int, reads_raws: bool
    ) -> None:
        self._inventory, self._lineage, self._forks, self._threads = inventory, lineage, forks, threads
        raws = *inventory.source.raws, *inventory.source.run_files
        self._unread = {raw.checkpoint.id: raw.tree for raw in raws if reads_raws}
        self._measured: dict[str, Statistics] = {}
        self.verdicts = inventory.verdicts
        self._run_files = [raw.checkpoint for raw in inventory.source.run_files] or [*inventory.run_files().values()]
        latest = lineage[-1] if lineage else None
        self._overwritten = Versions(self._run_files, forks, latest, self.verdicts).overwritten_since(latest)

    def last_good(self) -> Checkpoint:
        if way := self._examine():
            if way.last_good is None:
                raise NotFound(self._nothing_is_good(way))
            return way.last_good
        if not any(checkpoint.id in self.verdicts for checkpoint in self._lineage):
            raise NotFound("no checkpoint has a verdict, so none is known to be good; pick one by its step")
        return self._lineage[-1]

    def automatic_rollback(self, warn: Callable[[str], None]) -> RollbackRequest | None:
        """The rollback to make if the run has diverged. Raises Diverged if there is no way back left to try."""
        if (way := self._examine()) is None or self.verdicts[way.newest_bad.id].health != "diverged":
            return None
        if way.last_good is None:
            raise Diverged(f"training is stopped, since {self._nothing_is_good(way)}")
        problem, step = self._describe(way.newest_bad), way.last_good.step or 0
        rollbacks = (fork for fork in reversed(self._forks) if fork.rollback)
        tries = [*takewhile(lambda f: f.step == step + 1 and str(f.rollback).startswith(_AUTOMATIC), rollbacks)]
        if len(tries) >= MOST_AUTOMATIC_ROLLBACKS:
            fix = "mend the cause and then run `rollback --last-good`, or roll back further"
            raise Diverged(
                f"{problem}; training has gone back to step {step} {len(tries)} times, and is stopped; {fix}"
            )
        warn(problem)
        return RollbackRequest.model_construct(id=f"{_AUTOMATIC}{step}.{len(self._forks) + 1}", last_good=True)

    def warnings_about(self, chosen: Checkpoint, is_rolling_back: bool) -> list[str]:
        """Warns if the chosen checkpoint or a later `last.pt` is bad, or if it has no verdict and follows a bad one."""
        up_to = self._lineage[: next((n + 1 for n, c in enumerate(self._lineage) if c.id == chosen.id), 0)]
        saves = [*(up_to or [chosen]), *(() if is_rolling_back else self._overwritten)]
        if (way := way_back(saves, self.verdicts)) is None:
            return []
        fix = f"; `rollback --last-good` goes back to {name_with_step(way.last_good)}" if way.last_good else ""
        return [f"training goes on from {chosen.name}, although {self._describe(way.newest_bad)}{fix}"]

    def _describe(self, checkpoint: Checkpoint) -> str:
        return describe_verdict(checkpoint, self.verdicts[checkpoint.id])

    def _nothing_is_good(self, way: WayBack) -> str:
        # The run's own models have no step to go back to, but a person may be able to use one.
        models = [c.name for c in self._run_files if (found := self.verdicts.get(c.id)) and found.health == "ok"]
        others = f"; of the run's own files, these are good: {first_few(models)}" if models else ""
        return f"no checkpoint is good: {self._describe(way.newest_bad)}{others}"

    def _examine(self) -> WayBack | None:
        """Reads raw checkpoints until the latest, the last good one and one to compare it with have verdicts."""
        while True:
            way = way_back([*self._lineage, *self._overwritten], self.verdicts)
            is_alone = not any(c.id in self.verdicts for c in self._lineage[:-1])
            earlier = (way.last_good, *way.kept[:1]) if way else self._lineage[:1] if is_alone else ()
            wanted = (c.id for c in (*self._overwritten, *self._lineage[-1:], *earlier) if c)
            if (id_ := next((i for i in wanted if i in self._unread and i not in self.verdicts), None)) is None:
                return way
            self._measured[id_] = measure_files(self._unread.pop(id_), self._threads)
            self.verdicts = self._inventory.verdicts_with(self._measured)
