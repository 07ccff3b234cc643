"""The part of `sync --watch` and `sync --wait` that runs `spec.onCheckpoint.command`."""

from collections.abc import Callable
from typing import Any

from milepost.cli.options import Hardware, PolicyFile
from milepost.cli.output import Output
from milepost.hooks.command_run import CommandSetting
from milepost.hooks.commands import HookCommands
from milepost.inventory.runs import Run
from milepost.planner.warnings import first_few
from milepost.policy.workloads import HookJob
from milepost.sync.executor import SyncResult


class SyncHooks:
    """Wraps each pass of a sync: it first records the commands that have ended, and afterwards starts the next."""

    def __init__(self, output: Output, hardware: Hardware, stays: bool, is_our_job: bool) -> None:
        """`stays` is whether the sync lasts long enough. Of several syncs that share the work, one runs the hook."""
        self._output, self._hardware, self._stays, self._is_our_job = output, hardware, stays, is_our_job
        self.commands = HookCommands(self._say, output.warn)
        self.ended: list[HookJob] = []
        """The commands that have ended since `report` was last called."""

    def around(self, file: PolicyFile, one_pass: Callable[[bool], SyncResult]) -> SyncResult:
        """`one_pass` is told whether a record has just been written, and so whether it must list the tiers."""
        ended, errors = self.commands.collect()
        for job in ended:
            self._say(job.run, job.describe())
        self.ended += ended
        outcome = one_pass(bool(ended))
        outcome.errors += errors
        self._start(file, outcome)
        return outcome

    def report(self) -> dict[str, Any]:
        """The key for a sync's JSON, if a command has ended."""
        ended, self.ended = self.ended, []
        return (
            {"onCheckpoint": [job.model_dump(by_alias=True, exclude={"job", "revision"}) for job in ended]}
            if ended
            else {}
        )

    def _start(self, file: PolicyFile, outcome: SyncResult) -> None:
        if not (self._is_our_job and (hook := file.policy.spec.on_checkpoint)) or file.policy.spec.suspend:
            return
        if not (hook.command and self._stays):
            runner = "`sync --watch` or `sync --wait`" if hook.command else "a cluster, since it has no command"
            if names := [c.name for schedule in outcome.hooks.values() for c in schedule.ready]:
                outcome.warnings.append(f"kept until onCheckpoint is run by {runner}: {first_few(names)}")
            return
        setting = CommandSetting(
            hook,
            file.path.parent,
            lambda run: file._replace(run_names=(run,) if run else ()).tiers(),
            lambda progress: self._hardware._replace(progress=progress).transfer(file),
        )
        self.commands.start(setting, outcome)

    def _say(self, run: Run, line: str) -> None:
        self._output.say(line + f" (run {run})" * (run is not None))
