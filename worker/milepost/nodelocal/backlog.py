"""What one sidecar tells the policy's status: the saves that wait, those that it has missed, and what is in the way."""

from collections.abc import Callable, Collection, Mapping, Sequence

from milepost.layouts.run_files import LeftOutEntry
from milepost.nodelocal.coordination_log import SidecarReport
from milepost.nodelocal.gang_start import JobNode
from milepost.planner.warnings import describe_left_out

_MOST_MISSED, _MOST_OBSTACLES = 1000, 3


class BacklogReporter:
    def __init__(self, node: JobNode, warn: Callable[[str], None]) -> None:
        self._node, self._warn = node, warn
        self._waiting, self._missed, self._published = dict[str, int](), dict[str, int](), SidecarReport()

    def add(self, name: str, step: int) -> None:
        """A save that this node has seen to end."""
        self._waiting[name] = step

    def remove(self, name: str) -> None:
        self._waiting.pop(name, None)

    def compare(self, present: Collection[str], undrained: Collection[str], in_round: str | None) -> None:
        """With the volume. The save of an open round may yet be committed, although its files have been removed."""
        for name in self._waiting.keys() - present - {in_round}:
            self._missed = dict([*self._missed.items(), (name, self._waiting.pop(name))][-_MOST_MISSED:])
            self._warn(f"missed {name}: it was removed before it could be drained")
        if in_round is None:
            self._waiting = {name: step for name, step in self._waiting.items() if name in undrained}

    def publish(
        self,
        generation: int,
        problem: str,
        obstacles: Mapping[str, str],
        stale: Collection[str],
        left_out: Sequence[LeftOutEntry],
        stray_saves: str | None = None,
    ) -> None:
        """Only what has changed is written. `stale` are the undrained saves that have long been still."""
        unclaimed = (name for name in stale if name not in self._waiting and name not in obstacles)
        reasons = {**obstacles, **dict.fromkeys(unclaimed, "no node has seen the save end")}
        lines = [f"{name} is not being archived: {reason}" for name, reason in reasons.items()]
        warnings = [
            f"{self._node.pod}: {line}"
            for line in (problem, stray_saves, describe_left_out(left_out), *lines[-_MOST_OBSTACLES:])
            if line
        ]
        models = next((f"{one} is not archived" for one in left_out if one.holds_models), stray_saves)
        report = SidecarReport(backlog=self._waiting, missed=self._missed, warnings=warnings, unprotected=models)
        if report != self._published:
            self._node.log.report(generation, self._node.membership.rank, report)
            self._published = report
