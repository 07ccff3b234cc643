"""Scans one policy's storage, and writes to the API server only what has changed."""

import time
from contextlib import suppress
from pathlib import Path

from milepost.errors import MilepostError
from milepost.format.checkpoint import Checkpoint
from milepost.inventory.polling import Poller, RunSearchSchedule
from milepost.inventory.runs import Run, Runs, is_not_a_run
from milepost.inventory.scanner import InventoryScanner
from milepost.nodelocal.coordination_log import CoordinationLog, SidecarReport
from milepost.planner.actions import ROUTINE_STAGES, Plan
from milepost.planner.backlog import MissedSaves
from milepost.planner.ending import due_records
from milepost.planner.inventory import Inventory
from milepost.planner.plan import make_plan
from milepost.policy.resolver import resolve
from milepost.policy.workloads import workload_of
from milepost.sync.gc_schedule import GcSchedule
from milepost.workspace.journal import Start
from milepost.workspace.trainer_reports import TrainerReports
from milepost_operator.api import ApiError, Kube
from milepost_operator.builders.pods import SECRETS, VOLUMES
from milepost_operator.hooks.report import hook_report
from milepost_operator.objects import POLICY_LABEL, RESCAN, Object, annotation, digest
from milepost_operator.policy import awaits_class, effective_policy
from milepost_operator.resources.status import InventoryReport, PolicyStatus, Problem
from milepost_operator.watcher.checkpoint_objects import checkpoint_objects
from milepost_operator.watcher.coverage import Coverage
from milepost_operator.watcher.ends import add_ends
from milepost_operator.watcher.health import add_health
from milepost_operator.watcher.report import (
    RunView,
    count_missed,
    inventory_report,
    keep_durability_lag,
    trainer_warnings,
)

_COMPARE_OBJECTS_SECONDS, _MOST_NAMED_RUNS = 60, 50
_GC_WORK = {"actions": 1, "next": "collect garbage, and write missing records", "digest": "garbage"}


class _RunWatcher:
    """Scans one run, and tells its poller of the events that may have changed its tiers."""

    def __init__(self, scanner: InventoryScanner) -> None:
        self.scanner, self._gc, self._missed_saves = scanner, GcSchedule(scanner), MissedSaves()
        self.poller, self._plan = Poller(scanner), Plan()
        self._seen: object = None
        self._first_tier, catalog = next(iter(scanner.tiers.catalogs.items()))
        self._log = CoordinationLog(catalog.store) if scanner.spec.pod_volume else None
        self._starts: list[Start] = []
        self._reports: list[SidecarReport] = []
        self._logged = self._starts, self._reports
        self._garbage_after_jobs: int | None = None
        self.missed: list[Checkpoint] = []
        """The missed saves that are not in the policy's status yet."""
        self.due_records: list[str] = []
        """The tokens of the records about the run's end and its hook that a Job has to write."""

    def scan(self, jobs_ended: dict[str, int], notices: object) -> tuple[Inventory, Plan]:
        """Lists the tiers at once if `notices` has changed, or if a Job has ended that had work for this run."""
        if self._seen != (self._own_jobs(jobs_ended), notices):
            self.poller.wake()
        inventory = self.poller.scan()
        self._plan = make_plan(self.scanner.spec, inventory, time.time())
        may_write = not self.scanner.spec.suspend and any(tier.has_store for tier in inventory.tiers.values())
        self.due_records = [record.token for record in due_records(inventory, time.time())] if may_write else []
        self._seen = self._own_jobs(jobs_ended), notices
        return inventory, self._plan

    def _own_jobs(self, jobs_ended: dict[str, int]) -> object:
        if self._plan.actions or self.due_records or not self.scanner.is_one_of_many:
            return jobs_ended
        return jobs_ended.get("flush") if self._plan.flush else None

    def wants_gc(self, inventory: Inventory, tier_jobs_ended: int) -> bool:
        """Whether to ask for a Job that collects garbage. It asks once per check, so at most once an hour."""
        if self.poller.is_current and self._gc.is_due():
            self._garbage_after_jobs = tier_jobs_ended if self._gc.has_work(inventory) else None
        return self._garbage_after_jobs == tier_jobs_ended

    def view(self, run: Run, inventory: Inventory, plan: Plan) -> RunView:
        scanner = self.scanner
        with suppress(MilepostError):  # The inventory has the error of that tier or source.
            if self._log and self._first_tier in self.poller.listed:
                before, self._logged = self._logged, (self._log.starts(), self._log.reports())
                self._starts, self._reports = self._logged
                if self._logged != before:
                    self.poller.wake()
            if scanner.source:
                self._starts = scanner.source.journal.starts()
        self.missed += self._missed_saves.since_last(inventory, plan)
        view = RunView(run, inventory, plan, self._starts, self.missed, self._reports)
        if not (scanner.source and scanner.spec.trainer.is_on):
            return view
        reports = TrainerReports(scanner.source.workspace)
        return view._replace(saves=reports.saves(), trainer_warnings=trainer_warnings(reports, view))


class Watcher:
    """Scans all runs of one policy, and keeps the policy's inventory and its Checkpoint objects up to date."""

    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube, self._namespace, self._name = kube, namespace, name
        self._runs: tuple[tuple[str, str], Runs, Coverage] | None = None
        self._watchers: dict[InventoryScanner, _RunWatcher] = {}
        self._search, self._has_failed, self._compare_at = RunSearchSchedule(), False, 0.0
        self._published: list[Object] | None = None

    def scan(self) -> None:
        resource = self._kube.get("CheckpointPolicy", self._namespace, self._name)
        if resource is None or awaits_class(resource):
            return
        generation, status = resource["metadata"]["generation"], PolicyStatus.model_validate(resource.get("status", {}))
        try:
            opened = self._open(resource)
        except MilepostError as error:
            report = InventoryReport(generation=generation, errors=[Problem.of(error)])
            count_missed(report, [], status.inventory)
            add_health(report, [], status.inventory, has_every_run=False)
            keep_durability_lag(report, [], status.inventory, time.time())
            self._kube.set_status(resource, {"inventory": report.document()})
            return
        if opened is None:
            return
        runs, coverage = opened
        # Counted before storage is read, so that the operator knows which Jobs' work this scan includes.
        jobs_ended = {stage: worker.started - bool(worker.job) for stage, worker in status.workers.items()}
        if time.monotonic() > self._compare_at:
            self._compare_at = time.monotonic() + _COMPARE_OBJECTS_SECONDS
            self._published = None  # Compare the Checkpoint objects again, in case someone has changed them.
        pollers = [watcher.poller for watcher in self._watchers.values()]
        scanners, errors = runs.find(list_tiers=self._search.is_due(pollers, self._has_failed))
        self._has_failed = bool(errors)
        self._watchers = {scanner: self._watchers.get(scanner) or _RunWatcher(scanner) for scanner in scanners.values()}
        # With several runs, keep every known store: a run that is not found now may only be unreachable.
        views, known = [], set() if None in scanners else set(status.known_stores)
        with_garbage = []
        for run, scanner in scanners.items():
            scanner.tiers.known.update(status.known_stores)
            scanner.workload = workload_of(resource.get("status"), run)
            notices = annotation(resource, RESCAN), [found.at for found in status.disruptions if found.run == run]
            inventory, plan = self._watchers[scanner].scan(jobs_ended, notices)
            known |= scanner.tiers.known_keys()
            with_garbage += [run] * self._watchers[scanner].wants_gc(inventory, jobs_ended.get("tier", 0))
            views.append(self._watchers[scanner].view(run, inventory, plan))
        gaps = coverage.gaps(scanners, views)
        shown = {*gaps.unarchived_runs, *(view.run for view in views if view.plan.warnings)}
        views = [view for view in views if view.run in shown or not is_not_a_run(view.run, view.inventory)]
        report = inventory_report(generation, views, errors, jobs_ended, runs.left_out(), gaps)
        due = {run: tokens for run, scanner in scanners.items() if (tokens := self._watchers[scanner].due_records)}
        if due and not report.pending["tier"].actions:
            what = "how onCheckpoint has ended" if status.hook_jobs else "that a run has ended or gone on"
            work = {"actions": len(due), "next": f"record {what}", "digest": digest(repr(due))}
            report.pending["tier"] = report.pending["tier"].model_copy(update=work)
        if with_garbage and not report.pending["tier"].actions:  # Any tier Job also collects its runs' garbage.
            report.pending["tier"] = report.pending["tier"].model_copy(update=_GC_WORK)
        for stage in ROUTINE_STAGES:
            busy = [view.run for view in views if view.plan.ready([stage])] + [*with_garbage, *due] * (stage == "tier")
            names = sorted({run for run in busy if run})
            report.pending[stage].runs = names if 0 < len(names) <= _MOST_NAMED_RUNS else None
        count_missed(report, views, status.inventory)
        add_health(report, views, status.inventory, has_every_run=not errors)
        keep_durability_lag(report, views, status.inventory, time.time())
        report.hook = hook_report(views, status.hook_jobs, has_every_run=not errors)
        add_ends(report, views, effective_policy(resource), status, time.time())
        try:
            self._publish_objects(checkpoint_objects(resource, views))
        except ApiError as error:
            # The objects are only a view. Archiving must not stop because a quota refuses one.
            if not error.is_refusal:
                raise
            report.warnings.append(f"the Checkpoint objects are out of date: {error}")
        self._kube.set_status(resource, {"inventory": report.document(), "knownStores": sorted(known)})
        for watcher in self._watchers.values():
            watcher.missed = []

    def _open(self, resource: Object) -> tuple[Runs, Coverage] | None:
        """Opens the policy's storage. Returns None if this pod lacks a volume, and so is about to be replaced."""
        policy = effective_policy(resource).model
        # The generation would not do: it stays the same when `kubectl apply` adds or removes an empty keep rule.
        # The kubelet points `..data` at a new directory when a Secret changes, which may end a tier's error.
        keys = [(SECRETS / secret / "..data").resolve() for secret in policy.spec.secrets()]
        version = resource["metadata"]["uid"], f"{policy.spec.model_dump_json(exclude_unset=True)} {keys}"
        if self._runs is None or self._runs[0] != version:
            mounts = {claim: VOLUMES / claim for claim in policy.spec.claims()}
            secrets = {secret: SECRETS / secret for secret in policy.spec.secrets()}
            if not all(map(Path.is_dir, (*mounts.values(), *secrets.values()))):
                return None
            runs = Runs(policy, lambda one: resolve(one, VOLUMES, mounts, secrets))
            self._runs = version, runs, Coverage(policy, VOLUMES)
            self._search, self._compare_at = RunSearchSchedule(), 0
        return self._runs[1:]

    def _publish_objects(self, wanted: list[Object]) -> None:
        if wanted == self._published:
            return
        listed = self._kube.list("Checkpoint", self._namespace, labelSelector=f"{POLICY_LABEL}={self._name}")
        existing = {found["metadata"]["name"]: found for found in listed}
        for name in existing.keys() - {checkpoint["metadata"]["name"] for checkpoint in wanted}:
            self._kube.delete("Checkpoint", self._namespace, name)
        for checkpoint in reversed(wanted):
            current = existing.get(checkpoint["metadata"]["name"])
            if current is None:
                self._kube.create(checkpoint)
            elif any(current.get(section) != checkpoint[section] for section in ("spec", "status")):
                self._kube.replace({**checkpoint, "metadata": current["metadata"]})
        self._published = wanted
