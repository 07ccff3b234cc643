"""A process that syncs again and again, as `sync --watch` does, beside a tier that keeps failing."""

import pytest

from milepost.archive import transfer
from milepost.archive.transfer import Transfer
from milepost.inventory.scanner import InventoryScanner
from milepost.policy.loading import load_policy
from milepost.policy.resolver import resolve
from milepost.sync import backoff
from milepost.sync.executor import Sync, SyncScope, SyncState
from support.proxy import refusal, running_proxy

LARGE = 300_000


class Watch:
    """Makes a pass every 10 s by a clock of its own, and notes when each write to the tier `full` begins."""

    def __init__(self, run, monkeypatch):
        self.now, self.tries = 0, []
        self._scanner = InventoryScanner(resolve(load_policy(run.file), run.root, {}, {}))
        self._transfer, self._state = Transfer("cpu", 1), SyncState(self._scanner)
        full, task = self._scanner.tiers.catalogs["full"], transfer.Task

        def noting(catalog, *arguments):
            self.tries += [self.now] * (catalog is full and "verify" not in arguments)
            return task(catalog, *arguments)

        monkeypatch.setattr(transfer, "Task", noting)
        monkeypatch.setattr(backoff, "monotonic", lambda: self.now)

    def passes(self, count=1):
        """Returns each pass's errors."""
        errors = []
        for _ in range(count):
            outcome = Sync(self._scanner, self._transfer, SyncScope(), state=self._state).run()
            errors.append([str(error) for error in outcome.errors])
            self.now += 10
        return errors


def test_a_full_tier_is_tried_less_and_less_often_and_at_once_when_it_has_room(run, small_disk, monkeypatch):
    (ballast := small_disk("full", "8m") / "ballast").write_bytes(bytes((8 << 20) - 200_000))
    run.policy(full=None, other=None)
    run.save(1, 2, count=LARGE)
    watch = Watch(run, monkeypatch)
    errors = watch.passes(4)
    run.save(3, count=LARGE)
    run.save(4, count=100)
    errors += watch.passes(4)
    assert all(len(said) == 1 and "tier full: " in said[0] and "No space left" in said[0] for said in errors)
    assert watch.tries == [0, 20, 40, 60]  # The one at 40 is the small checkpoint's.
    assert (run.steps("full"), run.steps("other")) == ([4], [1, 2, 3, 4])
    ballast.unlink()
    assert watch.passes() == [[]] and run.steps("full") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("status", "code", "tries"),
    [
        (507, "XMinioStorageFull", [0, 20]),
        (400, "XMinioAdminBucketQuotaExceeded", [0, 20]),
        (403, "AccessDenied", [0, 0, 20, 20]),  # That may concern one checkpoint alone.
    ],
)
def test_a_bucket_that_refuses_data_is_tried_after_a_pause(
    run, minio, bucket, s3_timing, monkeypatch, status, code, tries
):
    with running_proxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        run.policy(full={"s3": {"bucket": bucket}})
        run.save(1, 2, count=100)
        proxy.inject(lambda _: refusal(status, code), lambda r: r.command == "PUT" and r.key.startswith("data/"))
        watch = Watch(run, monkeypatch)
        assert all(watch.passes(4)) and watch.tries == tries
        proxy.heal()
        watch.now = 60
        assert watch.passes() == [[]] and run("plan")["actions"] == []
