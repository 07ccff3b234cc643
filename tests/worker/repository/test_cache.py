"""The record cache saves requests, and whatever becomes of it, the answers are those of the store itself."""

import os
import shutil

import pytest
import zstandard

from milepost.cli.options import open_catalog
from milepost.format import keys
from milepost.format.checkpoint import new_token
from milepost.repository import cache
from milepost.stores.directory import DirectoryStore
from support.files import flip_bit, save_weights
from support.long_history import add_history

COUNT = 20


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)


@pytest.fixture
def cached(cli, store, tmp_path):
    cli("archive", save_weights(tmp_path / f"step-{COUNT}.safetensors", 100), store)
    add_history(open_catalog(store), COUNT - 1)
    update(store)
    return store


on_a_directory = pytest.mark.parametrize("store", ["directory"], indirect=True)


def update(store):
    (catalog := open_catalog(store)).scan()
    catalog.cache.update()


def segments(store):
    return [found.key for found in open_catalog(store).store.list(keys.CACHE)]


def manifests_read(store, before_each_read=lambda key: None):
    """How many a new process reads. It also checks that process's answer against the store itself."""
    catalog, read = open_catalog(store), []
    get = catalog.store.get
    catalog.store.get = lambda key: (read.append(key), before_each_read(key), get(key))[-1]
    contents, truth = catalog.scan(), open_catalog(store).rescan()
    assert contents.copies == truth.copies and contents.unreadable.keys() == truth.unreadable.keys()
    for id_, copy in contents.copies.items():  # These are the bytes that a copy to another tier would get.
        assert copy.manifest.sealed() == get(keys.manifest(id_))
    return sum(key.startswith(keys.MANIFESTS) for key in read)


def oldest(store):
    return min((copy.manifest for copy in open_catalog(store).scan().copies.values()), key=lambda m: m.checkpoint.step)


def add_checkpoint(catalog, like, step):
    manifest = like.replace(checkpoint=like.checkpoint.replace(id=new_token(), step=step))
    catalog.store.put(keys.manifest(manifest.checkpoint.id), manifest.sealed())


def test_only_what_has_changed_behind_the_caches_back_is_read(cached):
    assert manifests_read(cached) == 0
    catalog, manifest = open_catalog(cached), oldest(cached)
    add_checkpoint(catalog, manifest, 99)
    catalog.store.delete([keys.manifest(manifest.checkpoint.id)])
    assert manifests_read(cached) == 1


def test_a_manifest_that_is_replaced_with_the_same_size_and_time_is_read_again(cached, monkeypatch):
    store, manifest = open_catalog(cached).store, oldest(cached)
    listing = type(store).list
    monkeypatch.setattr(type(store), "list", lambda *args: [found._replace(modified=1.0) for found in listing(*args)])
    update(cached)
    assert manifests_read(cached) == 0
    other = manifest.replace(checkpoint=manifest.checkpoint.replace(step=7))
    assert len(other.sealed()) == len(manifest.sealed())
    store.put(keys.manifest(manifest.checkpoint.id), other.sealed())
    assert manifests_read(cached) == 1


@on_a_directory
def test_a_record_is_not_cached_while_the_store_could_give_another_the_same_version(cached, monkeypatch):
    store, manifest = open_catalog(cached).store, oldest(cached)
    listing, written = DirectoryStore.list, store.list(keys.MANIFESTS)[0].modified

    def coarse(*args):
        return [found._replace(modified=written, version="1") for found in listing(*args)]

    monkeypatch.setattr(DirectoryStore, "list", coarse)
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 1000)
    (writer := open_catalog(cached)).scan()
    store.put(keys.manifest(manifest.checkpoint.id), manifest.replace(device=manifest.device.upper()).sealed())
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    writer.cache.update()
    assert manifests_read(cached) == COUNT
    writer.scan()
    writer.cache.update()
    assert manifests_read(cached) == 0


@on_a_directory
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(os.unlink, id="removed"),
        pytest.param(flip_bit, id="a flipped bit"),
        pytest.param(lambda path: os.truncate(path, path.stat().st_size - 2), id="cut short"),
        pytest.param(lambda path: os.truncate(path, 0), id="empty"),
        *(
            pytest.param(lambda path, text=text: path.write_bytes(zstandard.compress(text)), id=text.decode()[:20])
            for text in (b"7", b"[[]]\n", b'[["a",[],0,""]]\n', b"[" * 100_000)
        ),
    ],
)
def test_a_spoilt_cache_is_passed_over_and_replaced(cached, tmp_path, spoil):
    [segment] = segments(cached)
    spoil(tmp_path / "store" / segment)
    assert manifests_read(cached) == COUNT
    update(cached)
    assert manifests_read(cached) == 0 and len(segments(cached)) == 1


@on_a_directory
def test_a_copy_of_the_store_gets_a_cache_of_its_own(cached, tmp_path):
    copy = str(shutil.copytree(cached, tmp_path / "copy"))
    assert manifests_read(copy) == COUNT
    update(copy)
    assert manifests_read(copy) == 0 and set(segments(copy)).isdisjoint(segments(cached))


def test_writers_and_readers_need_no_lock(cached):
    one, two, manifest = open_catalog(cached), open_catalog(cached), oldest(cached)
    for step in range(30, 40):
        add_checkpoint(one, manifest, step)
    one.scan(), two.scan()
    # The reader's first segment is merged away just before it reads that.
    assert manifests_read(cached, lambda key: key.startswith(keys.CACHE) and one.cache.update()) == 0
    two.cache.update()
    assert len(segments(cached)) == 2 and manifests_read(cached) == 0
    update(cached)
    assert len(segments(cached)) == 1 and manifests_read(cached) == 0


@pytest.mark.slow
@on_a_directory
def test_a_new_checkpoint_costs_far_fewer_bytes_than_the_history_has(cached):
    catalog, manifest, written, most_segments = open_catalog(cached), oldest(cached), [], 0
    put, total = catalog.store.put, 1200

    def counting(key, data):
        written.append(zstandard.decompress(data).count(b"\n") if key.startswith(keys.CACHE) else 0)
        put(key, data)

    catalog.store.put = counting
    for step in range(COUNT, total):
        add_checkpoint(catalog, manifest, step)
        if step % cache.BATCH == 0:
            catalog.scan()
            catalog.cache.update()
            most_segments = max(most_segments, len(segments(cached)))
    assert sum(written) < 15 * total and most_segments <= 3 and manifests_read(cached) < cache.BATCH


class TestWithAPolicy:
    @pytest.fixture
    def victim(self, run, monkeypatch):
        """The manifest of the first of four checkpoints, which both tiers have in their caches."""
        monkeypatch.setattr(cache, "FEWEST_RECORDS", 1)
        run.policy(keep={"last": 1}, fast=None, slow=None)
        run.save(1, 2, 3, 4)
        run.sync()
        assert manifests_read(str(run.root / "fast")) == 0
        return run.root / "fast" / keys.manifest(run.id_of("fast", 1))

    @pytest.fixture
    def rotten(self, victim, monkeypatch):
        """Real rot changes no time, as a write to the file would. It lasts until the file is replaced."""
        get, version = DirectoryStore.get, victim.stat().st_ctime_ns

        def get_with_rot(store, key):
            data = get(store, key)
            return data.upper() if store.root / key == victim and victim.stat().st_ctime_ns == version else data

        monkeypatch.setattr(DirectoryStore, "get", get_with_rot)
        return victim

    def test_verify_finds_rot_that_the_cache_hides_and_the_next_sync_repairs_it(self, run, cli, rotten):
        assert run.steps("fast") == [1, 2, 3, 4]
        cli.attempt("verify", run.root / "fast").fails_with(f"{rotten} is damaged")
        assert [(action["action"], action["step"]) for action in run("sync")["actions"]] == [("copy", 1)]
        cli("verify", run.root / "fast")

    def test_a_scrub_finds_and_repairs_it(self, run, cli, rotten):
        run.policy(keep={"last": 1}, fast={"path": "fast", "verify": {"every": "1h"}}, slow=None)
        assert [(action["action"], action["step"]) for action in run("sync")["actions"]] == [("copy", 1)]
        cli("verify", run.root / "fast")

    def test_a_restore_that_finds_it_uses_another_tier_and_tells_the_next_sync(self, run, rotten):
        assert run("restore", "--step=1", run.root / "back")["tier"] == "slow"
        assert [(action["action"], action["step"]) for action in run("sync")["actions"]] == [("copy", 1)]

    def test_a_rotten_copy_justifies_no_deletion(self, run, cli, rotten):
        run.policy(keep={"last": 1}, fast=None, slow={"last": 1})
        run.attempt("sync")
        assert 1 in run.steps("slow") or cli("verify", run.root / "fast")
        run.sync()
        assert run.steps("slow") == [4] and len(cli("verify", run.root / "fast")) == 4

    def test_nothing_is_deleted_for_what_only_the_cache_says(self, run, victim):
        for path in run.root.glob("*/cache/*"):
            text = zstandard.decompress(path.read_bytes()).replace(b'"step":3,', b'"step":0,')
            path.write_bytes(zstandard.compress(text))
        assert run.steps("fast") == [0, 1, 2, 4]
        run.policy(keep={"last": 1}, fast={"last": 2}, slow={"last": 2})
        run.attempt("sync")
        run.sync()
        assert run.steps("fast") == run.steps("slow") == [3, 4]
