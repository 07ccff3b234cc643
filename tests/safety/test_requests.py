"""What a long history and an idle run cost in requests to a real bucket, and how soon an idle run notices a change."""

import os
import re
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from milepost.archive.transfer import Transfer
from milepost.cli.options import open_catalog
from milepost.format import keys
from milepost.inventory import polling
from milepost.inventory.runs import Runs
from milepost.inventory.scanner import InventoryScanner
from milepost.policy.loading import validate
from milepost.policy.models import Policy
from milepost.policy.resolver import resolve
from milepost.repository import cache
from milepost.sync import all_runs
from milepost.sync.all_runs import PolicySync
from milepost.sync.executor import SyncScope
from milepost_operator.objects import RESCAN
from milepost_operator.watcher import loop
from support.files import save_weights
from support.long_history import add_history
from support.policies import place_of, policy_document
from support.policy_server import PolicyServer
from support.proxy import Request, refusal
from support.runs import lose_volume
from support.simulation import Simulation
from support.world import HOUR, World

MINUTE = 60


def requests_of(proxy, work):
    requests = []
    proxy.inject(lambda request: requests.append(request.query.get("prefix", request.key)) or request.forward())
    work()
    proxy.heal()
    return requests


# A listing has a page for each thousand keys, and a sync lists manifests, receipts and data.
@pytest.mark.parametrize(("count", "most"), [(60, 30), pytest.param(10_000, 60, marks=pytest.mark.long)])
def test_a_new_process_makes_few_requests_however_long_the_history(run, cli, bucket, proxy, monkeypatch, count, most):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    cli("archive", run.save(count), store := f"s3://{bucket}/run")
    add_history(open_catalog(store), count - 1)
    run.policy(durable={"s3": {"bucket": bucket, "prefix": "run"}})
    run("sync")
    for work in (lambda: run("sync"), lambda: run("resume"), lambda: cli("list", store)):
        assert len(requests_of(proxy, work)) <= most
    lose_volume(run)
    assert len(requests_of(proxy, lambda: run("resume"))) <= most and run.raw_steps() == [count]
    run.save(count + 1)
    listed = {prefix for prefix in requests_of(proxy, lambda: run("sync")) if prefix.endswith("/")}
    assert len({prefix for prefix in listed if prefix.startswith("run/data/")}) <= 6

    # Credentials that may only read use the cache, and do without it if it is damaged or forbidden.
    store_itself, expected = open_catalog(store).store, cli("list", store)
    store_itself.put(store_itself.list(keys.CACHE)[0].key, b"damaged")
    for is_refused in (lambda request: request.command != "GET", lambda request: "cache" in request.path):
        proxy.inject(lambda _: refusal(403, "AccessDenied"), is_refused)
        assert cli("list", store) == expected and run("resume")["step"] == count + 1


def test_garbage_beside_any_archive_of_a_bucket_is_found_in_time(monkeypatch, tmp_path, bucket):
    world = World(Simulation(monkeypatch), tmp_path, {"source": 1, "near": 1, "far": 12}, bucket)
    for step in range(1, 13):
        world.save(step)
    world.do(world.sync())
    for _, copy in world.copies("far"):
        world.stores["far"].put(keys.pack(copy.manifest.checkpoint.id, "0" * 16, 0), b"of a failed write")
    for _ in range(30):
        if not (left := world.garbage()):
            break
        world.simulation.now += 7 * HOUR
        world.do(world.sync())
    assert not left and len(world.held("far")) == 12


def test_only_a_store_with_deltas_pays_for_them(monkeypatch, tmp_path, bucket, proxy):
    simulation, counts = Simulation(monkeypatch), {}
    for deltas in (False, True):
        keep = {"source": 1, "near": 1, "far": 2}
        world = World(simulation, tmp_path / str(deltas), keep, bucket, in_bucket=["far"], deltas=deltas)
        for step in (1, 2, 3):
            world.save(step)
            requests = requests_of(proxy, partial(world.do, world.sync()))
        assert any(re.search("/(shared|references|damaged)/", key) for key in requests) == deltas
        counts[deltas] = len(requests), len(requests_of(proxy, partial(world.do, world.sync())))
    print(f"requests to copy and prune, and of an idle sync: {counts}")
    assert counts[True][0] <= counts[False][0] + 60 and counts[True][1] <= counts[False][1] + 8


class Watcher(PolicyServer):
    def __init__(self, world):
        super().__init__(world.policy)
        world.policy["metadata"]["namespace"] = "team"
        world.resolved = resolve(loop.effective_policy(self.get()).model, world.root, {}, {})

    def look(self):
        report = self.scan()
        work = any(report.pending[stage].actions for stage in ("compress", "tier"))
        return SimpleNamespace(has_work=work, errors=report.errors)


class SyncWatch:
    def __init__(self, world):
        self.world, self.sync = world, None

    def look(self):
        resolved = self.world.resolved
        self.sync = self.sync or PolicySync(Runs(resolved.policy, lambda _: resolved), Transfer("cpu", 1))
        result = self.sync.one_pass(SyncScope(is_polling=True), lambda _: None)
        return SimpleNamespace(has_work=bool(result.done), errors=result.errors)


class Idle:
    """A finished run whose last tier is a bucket, and something that has been watching it for an hour."""

    def __init__(self, monkeypatch, root, bucket, kind, deltas=False):
        monkeypatch.setattr(loop, "VOLUMES", root)
        keep = {"source": 2, "near": 3, "far": 1}
        self.world = world = World(Simulation(monkeypatch), root, keep, bucket, in_bucket=["far"], deltas=deltas)
        self.watching = kind(world)
        for step in (1, 2):
            world.save(step)
        world.do(world.sync())
        self.wait(HOUR)

    def wait(self, seconds, until=lambda _: False):
        """Looks every 30 s, and returns whether `until` came true."""
        for _ in range(seconds // 30):
            self.world.simulation.now += 30
            if until(self.world.start(self.watching.look).run_or_die().result):
                return True
        return False

    def notices_work(self, within):
        return self.wait(within, lambda seen: seen.has_work)

    def wait_for_a_scan(self, proxy):
        """After this, the next is as far off as it can be."""
        scans = proxy.inject(Request.forward)
        assert self.wait(20 * MINUTE, lambda _: scans)


@pytest.fixture(params=[Watcher, SyncWatch])
def idle(request, monkeypatch, tmp_path, bucket, proxy):
    return Idle(monkeypatch, tmp_path, bucket, request.param)


def test_an_idle_run_makes_at_most_60_requests_an_hour_and_notices_a_save_at_once(idle, proxy):
    for _ in range(2):
        assert 0 < len(requests_of(proxy, lambda: idle.wait(HOUR))) <= 60
    idle.wait_for_a_scan(proxy)
    idle.world.save(3)
    assert idle.notices_work(within=30)


@pytest.mark.long
@pytest.mark.parametrize("kind", [Watcher, SyncWatch])
def test_an_idle_run_with_deltas_makes_at_most_60_requests_an_hour(monkeypatch, tmp_path, bucket, proxy, kind):
    idle = Idle(monkeypatch, tmp_path, bucket, kind, deltas=True)
    assert 0 < len(requests_of(proxy, lambda: idle.wait(4 * HOUR))) <= 4 * 60


def test_an_idle_run_notices_changes_in_a_directory_in_a_minute_and_in_a_bucket_in_25(idle, proxy):
    world = idle.world
    idle.wait_for_a_scan(proxy)
    world.do(world.delete("far", world.held("far")[max(world.raws())].manifest))
    assert not idle.notices_work(within=5 * MINUTE) and idle.notices_work(within=20 * MINUTE)
    world.do(world.sync())
    idle.wait(HOUR)
    idle.wait_for_a_scan(proxy)
    world.do(world.pin("near", world.held("near")[min(world.raws())].manifest))
    assert idle.notices_work(within=MINUTE)


def test_an_idle_run_notices_an_outage_in_25_minutes_and_its_end_at_once(idle, proxy):
    idle.wait_for_a_scan(proxy)
    proxy.inject(lambda _: refusal(403, "AccessDenied"))
    assert idle.wait(25 * MINUTE, lambda seen: seen.errors)
    idle.wait(20 * MINUTE)
    proxy.heal()
    assert idle.wait(30, lambda seen: not seen.errors)


def test_the_watcher_lists_at_once_after_a_rollback_a_job_or_a_request(monkeypatch, tmp_path, bucket, proxy):
    idle = Idle(monkeypatch, tmp_path, bucket, Watcher)
    policy = idle.watching.policy
    for event in (
        lambda: policy["metadata"].update(annotations={RESCAN: "now"}),
        lambda: policy["status"].update(workers={"tier": {"started": 1}}),
        lambda: idle.world.do(idle.world.rollback(1)),
    ):
        idle.wait(16 * MINUTE)
        idle.wait_for_a_scan(proxy)
        event()
        assert any(prefix.endswith("manifests/") for prefix in requests_of(proxy, lambda: idle.wait(30)))


def test_a_job_leaves_finished_runs_alone_unless_it_lasts(run, bucket, proxy, monkeypatch):
    run.policy(source={"runs": "*"}, durable={"s3": {"bucket": bucket}})
    for name in "ab":
        (run.source / name).mkdir()
        save_weights(run.source / name / "step-1.safetensors", 100)
    requests = requests_of(proxy, lambda: run("sync", "--first-run=a"))
    assert {key.partition("/")[0] for key in requests} & {"a", "b"} == {"a"}
    monkeypatch.setattr(all_runs, "OTHER_RUNS_SECONDS", 0)
    assert [action["run"] for action in run("sync", "--first-run=a")["actions"]] == ["b"]


def test_the_watcher_names_the_runs_that_have_work_and_leaves_the_others_idle(monkeypatch, run, bucket, proxy):
    monkeypatch.setattr(loop, "VOLUMES", run.root)
    run.policy(source={"runs": "*"}, durable={"s3": {"bucket": bucket}})
    for name in "ab":
        (run.source / name).mkdir()
        save_weights(run.source / name / "step-1.safetensors", 100)
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(polling, "time", clock)
    watcher, now = PolicyServer(yaml.safe_load(run.file.read_text())), 0
    assert watcher.scan().pending["compress"].runs == ["a", "b"]
    run("sync", "--run=a")
    now += HOUR
    assert watcher.scan().pending["compress"].runs == ["b"]
    now += HOUR
    watcher.scan()
    now += 2 * MINUTE
    watcher.policy["status"]["workers"] = {"compress": {"started": 1}}
    assert {key.partition("/")[0] for key in requests_of(proxy, watcher.scan)} == {"b"}


@pytest.mark.parametrize(("gap", "active_for"), [(MINUTE, HOUR), (2 * HOUR, 6 * HOUR)])
def test_a_trainer_that_saves_into_a_bucket_is_watched_closely_until_it_is_overdue(
    monkeypatch, cli, run, bucket, gap, active_for
):
    for step in (1, 2, 3):
        os.utime(path := run.save(step), (1.6e9 + step * gap,) * 2)
        cli("archive", path, f"s3://{bucket}/run")
    policy = validate(Policy, policy_document({"tiers": [{"name": "first", **place_of(f"s3://{bucket}/run")}]}))
    poller, now = polling.Poller(InventoryScanner(resolve(policy, run.root, {}, {}))), 0
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: now))
    listings = []
    for now in (0, active_for - 20, active_for - 10, active_for + 10):  # noqa: B007  The clock reads it.
        poller.scan()
        listings.append(poller.is_current)
    assert listings == [True, True, True, False]


def test_only_its_reader_asks_for_the_deletion_log(monkeypatch, tmp_path, bucket, proxy):
    world = World(Simulation(monkeypatch), tmp_path, {"source": 1, "near": 1, "far": 1}, bucket, in_bucket=["far"])
    world.save(1)
    world.do(world.sync())
    world.save(2)
    pruning = [key for key in requests_of(proxy, lambda: world.do(world.sync())) if "/log" in key]
    assert len(pruning) == len(world.stores["far"].list(keys.LOG)) == 2  # One each for the source and the tier.
    routine = requests_of(
        proxy, lambda: [world.do(work) for work in (world.sync(), world.resume(), world.has_garbage())]
    )
    assert routine and not [key for key in routine if "/log" in key]
