"""Races for shared packs: a process is paused at a storage operation, and others act meanwhile.

By default a few operations are drawn for each race. MILEPOST_LONG=1 takes every one in turn.
"""

import os
import random
import shutil
from functools import partial

import pytest

from milepost.archive.shares import Share
from milepost.errors import Conflict
from milepost.format import keys
from milepost.repository import deletion, gc
from milepost.repository.catalog import Catalog
from milepost.stores.directory import DirectoryStore
from support.simulation import Simulation
from support.world import HOUR, World, keys_of, save_at

IS_LONG, SEED = bool(os.environ.get("MILEPOST_LONG")), os.environ.get("MILEPOST_SEED", "0")
pytestmark = pytest.mark.timeout(0 if IS_LONG else None)


class Shelf(World):
    """A world in which only the test deletes archives."""

    def __init__(self, simulation, root, **options):
        simulation.reset()
        super().__init__(simulation, root, {"source": 9, "near": 9, "far": 9}, deltas=True, **options)
        self.near = self.stores["near"]

    def add(self, step, tier="near"):
        return self.do(self.archive(self.save(step), tier)).manifest

    def steps(self, tier="near"):
        """Those of the archives, each of which must decode."""
        copies = self.copies(tier)
        assert all(copy.is_whole for _, copy in copies)
        return sorted(save.step for save, _ in copies)

    def collect(self):
        self.simulation.now += 7 * HOUR
        self.do(lambda: gc.collect(Catalog(self.near)))


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


@pytest.fixture
def shelf(simulation, tmp_path):
    return Shelf(simulation, tmp_path)


@pytest.fixture
def paused(request, simulation, tmp_path):
    """Yields worlds from `prepare`, each with the work that it has returned paused at another operation."""

    def worlds(prepare):
        def start(name):
            return (world := Shelf(simulation, tmp_path / name)), world.start(prepare(world), counts_reads=True)

        moments = range(len(start("whole")[1].run().operations))
        for moment in moments if IS_LONG else random.Random(f"{SEED} {request.node.name}").sample(moments, 2):
            world, process = start(str(moment))
            print(f"paused after {process.run(moment).operations[-1:]}")
            yield world, process
            shutil.rmtree(world.root)

    return worlds


def borrows(manifest):
    return any(run.id != manifest.checkpoint.id for run in manifest.runs)


def test_a_writer_whose_lease_expires_outlives_its_lender(paused):
    def prepare(world):
        world.lender = world.add(1)
        return world.archive(world.save(2), "near")

    for world, writer in paused(prepare):
        world.simulation.now += 20 * 60
        world.do(world.delete("near", world.lender))
        assert not writer.run().error and world.steps() == [2]
        world.collect()
        assert world.garbage() == []


def test_a_writer_names_no_pack_that_a_deletion_has_found_unnamed(shelf):
    """The packs are all still there when the writer commits."""
    lender = shelf.add(1)
    writer = shelf.start(shelf.archive(shelf.save(2), "near")).run(until=lambda step: "/references" in step)
    shelf.simulation.now += 20 * 60
    deleter = shelf.start(shelf.delete("near", lender)).run(until=lambda step: step.endswith(".pack"))
    assert not borrows(writer.run().result.manifest)
    assert not deleter.run().error and shelf.steps() == [2]


def test_a_copy_whose_lease_expires_outlives_its_lender(paused):
    def prepare(world):
        world.save(1)
        world.do(world.sync())
        world.save(2)
        world.do(world.sync(["compress"]))
        [(_, copy)] = world.copies("far")
        world.lender = copy.manifest
        return world.sync(["tier"])

    for world, copier in paused(prepare):
        world.simulation.now += 20 * 60
        world.do(world.delete("far", world.lender))
        copier.run()
        world.steps("far")
        world.do(world.sync())
        assert world.steps("far") == [1, 2]


def test_a_deletion_spares_the_packs_that_are_handed_on_meanwhile(paused):
    def prepare(world):
        first, world.second = world.add(1), world.add(2)
        return world.delete("near", first)

    for world, first in paused(prepare):
        assert borrows(world.add(3))
        world.do(world.delete("near", world.second))
        assert not first.run().error and world.steps() == [3]
        assert world.garbage() == []


def test_packs_are_spared_although_every_listing_misses_the_archive_that_needs_them(shelf):
    """A listing may pass the new archive's place before it is written, and reach the old one's after its deletion."""
    first, held = shelf.add(1), [shelf.add(2)]

    class Overtaken(DirectoryStore):
        def list(self, directory):
            is_last_stage = not any(
                found.key.endswith("index") for found in super().list(keys.data(first.checkpoint.id))
            )
            if not (is_last_stage and directory in (keys.REFERENCES, keys.MANIFESTS) and len(held) < 3):
                return super().list(directory)
            before = super().list(directory)
            held.append(shelf.archive(shelf.save(len(held) + 2), "near")().manifest)
            shelf.delete("near", held[-2])()
            return [found for found in super().list(directory) if found in before]

    shelf.do(lambda: deletion.delete(Catalog(Overtaken(shelf.near.root)), first.checkpoint.id, first))
    assert borrows(held[-1]) and shelf.steps() == [4] and shelf.garbage() == []


def test_the_last_two_users_free_their_packs_although_they_go_at_once(paused):
    def prepare(world):
        world.first, world.second = world.add(1), world.add(2)
        return world.delete("near", world.first)

    for world, first in paused(prepare):
        second = world.start(world.delete("near", world.second), counts_reads=True)
        second.run(until=lambda operation: operation.startswith("unlink") and "/references/" in operation)
        assert not first.run().error and not second.run_unless_ended().error
        assert world.near.list(keys.SHARED) == [] and world.garbage() == []


def test_a_reader_keeps_borrowed_packs_although_its_manifest_is_away(paused):
    def prepare(world):
        world.first, second = world.add(1), world.add(2)
        return world.delete("near", second)

    for world, second in paused(prepare):
        reader = world.start(world.restore("near", world.root / "out"), counts_reads=True)
        reader.run(until=lambda operation: operation.endswith(".pack"))
        second.run(until=lambda operation: operation.startswith("link") and "/manifests/" in operation)
        world.start(world.delete("near", world.first)).run_or_die()
        assert not reader.run_unless_ended().error and save_at(next(world.root.glob("out/step-*")))
        second.run_unless_ended()
        assert (2 in world.steps()) == isinstance(second.error, Conflict)


def test_a_pin_keeps_borrowed_packs_although_its_manifest_is_lost(shelf):
    first, second = shelf.add(1), shelf.add(2)
    deleter = shelf.start(shelf.delete("near", second)).run(until=lambda operation: "/manifests/" in operation)
    shelf.do(shelf.pin("near", second))
    deleter.run(1).kill()
    shelf.do(shelf.delete("near", first))
    assert shelf.steps() == []
    shelf.collect()
    assert shelf.steps() == [2]


def test_an_undo_record_keeps_packs_until_its_time_is_over(shelf):
    first, second = shelf.add(1), shelf.add(2)
    shelf.do(shelf.delete("near", second, 8 * HOUR))
    shelf.do(shelf.delete("near", first))
    shelf.collect()
    shelf.do(shelf.undelete("near", second))
    assert shelf.steps() == [2]
    shelf.do(shelf.delete("near", second, HOUR))
    shelf.collect()
    assert shelf.near.list(keys.SHARED) == []


@pytest.mark.parametrize(("stage", "tier"), [("compress", "near"), ("tier", "far")])
def test_a_share_that_waits_for_hours_keeps_its_packs(shelf, stage, tier):
    shelf.save(2)
    shelf.do(shelf.sync())
    [(_, lender)] = shelf.copies(tier)
    shelf.simulation.now += 7 * HOUR
    shelf.save(3)
    if stage == "tier":
        shelf.do(shelf.sync(["compress"]))
    shelf.do(shelf.sync([stage], Share(0, 2)))
    waiting = {found.key for found in shelf.stores[tier].list(keys.SHARED)} - {*keys_of(lender.manifest)}
    shelf.do(shelf.delete(tier, lender.manifest))
    shelf.simulation.now += 4 * HOUR
    shelf.do(lambda: gc.collect(Catalog(shelf.stores[tier])))
    shelf.do(shelf.sync([stage], Share(1, 2)))
    [(save, copy)] = shelf.copies(tier)
    assert save.step == 3 and waiting and waiting <= {*keys_of(copy.manifest)}
    assert borrows(copy.manifest) or stage == "tier"


def test_nothing_is_freed_while_a_manifest_cannot_be_read(shelf):
    first, second = shelf.add(1), shelf.add(2)
    packs, sound = shelf.near.list(keys.SHARED), shelf.near.get(key := keys.manifest(second.checkpoint.id))
    shelf.near.put(key, sound[1:])
    shelf.near.delete(keys.reference(second.checkpoint.id, part.key) for part in second.parts)
    shelf.do(shelf.delete("near", first))
    shelf.collect()
    assert shelf.near.list(keys.SHARED) == packs
    shelf.do(lambda: deletion.delete(Catalog(shelf.near), second.checkpoint.id, None))
    shelf.collect()
    assert shelf.near.list(keys.SHARED) == [] and shelf.garbage() == []


def test_a_store_that_takes_no_writes_still_frees_packs(shelf):
    manifests = [shelf.add(1), shelf.add(2)]
    shelf.simulation.now += 7 * HOUR
    shelf.add(3, "far")
    for manifest in manifests:
        shelf.do(shelf.delete("near", manifest), full=shelf.root / "near")
    shelf.do(lambda: gc.collect(Catalog(shelf.near), shelf.simulation.now), full=shelf.root / "near")
    assert shelf.near.list(keys.SHARED) == []


def test_no_change_of_the_marker_takes_the_format_back(paused):
    def prepare(world):
        world.do(lambda: Catalog(world.near).initialise())
        return partial(Catalog(world.near).hand_over, "other")

    for world, adopt in paused(prepare):
        world.add(1)
        assert not adopt.run().error and Catalog(world.near).require().format == 2


def test_the_first_commit_with_deltas_outlasts_a_change_of_the_marker(paused):
    def prepare(world):
        world.old = world.do(lambda: Catalog(world.near).initialise())
        return world.archive(world.save(1), "near")

    for world, writer in paused(prepare):
        world.do(partial(Catalog(world.near).change_marker, world.old, undo=60))
        assert not writer.run().error and Catalog(world.near).require().format == 2
