"""With deltas, an archive stores what has changed since an earlier one, and everything comes back exactly."""

import itertools
import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from milepost.archive.deltas import pieces
from milepost.archive.shares import Share
from milepost.archive.transfer import Transfer
from milepost.archive.write.block_source import FileSource
from milepost.format.file_tree import scan
from milepost.repository.catalog import Catalog
from milepost.stores.directory import DirectoryStore
from support import delta_checks, documented_reader
from support.delta_checks import Series, in_bf16, layers, mixed_precision, moved
from support.files import flip_bit, rounded, weights


@pytest.fixture
def series(cli, tmp_path):
    return Series(cli, tmp_path)


@pytest.fixture
def bytes_read(monkeypatch):
    """Collects the length of each range that is read from a shared pack."""
    lengths, reading = [], DirectoryStore.reading

    def counted(store, key, offset, length):
        lengths.append(length * key.startswith("shared/"))
        return reading(store, key, offset, length)

    monkeypatch.setattr(DirectoryStore, "reading", counted)
    return lengths


def test_unchanged_tensors_are_stored_once(series):
    delta_checks.check_unchanged_tensors_are_stored_once(series)


@pytest.mark.parametrize(("distance", "ratio"), [(1e-3, 2), (1e-6, 40)])
def test_weights_that_moved_little_are_stored_as_differences(series, distance, ratio):
    delta_checks.check_differences(series, distance, ratio)


def test_masters_stay_residuals_and_tied_weights_duplicates(cli, tmp_path, store):
    delta_checks.check_mixed_precision(Series(cli, tmp_path, store))


def test_nothing_grows(series):
    delta_checks.check_nothing_grows(series)


def test_fp32_weights_are_stored_as_differences(series):
    series.add({"model.safetensors": (before := layers([1_500_000]))})
    original, stored = series.add({"model.safetensors": {n: moved(t, 1e-5, 1) for n, t in before.items()}})
    assert original["difference"] == 6_000_000 and stored["all"] < 0.75 * series.alone()


@pytest.mark.parametrize("name", ["layers.0.weight", "exp_avg"])
def test_a_change_that_the_sample_misses_is_stored(series, name):
    tensor = rounded(weights(3_000_000))
    for step in range(4):
        tensor[-1 - step] ^= 1
        original, _ = series.add({"state.safetensors": {name: tensor}})
    assert original["unchanged"] > 4_000_000


def test_only_the_algorithm_none_stores_no_differences(series):
    tensors = layers([100_000, 100_000])
    series.add({"model.safetensors": tensors}, "--algorithm=deflate")
    tensors["layers.1.weight"] = moved(tensors["layers.1.weight"], 1e-6, 1)
    original, _ = series.add({"model.safetensors": tensors}, "--algorithm=none")
    assert (original["unchanged"], original["difference"]) == (400_000, 0)


def test_weights_are_stored_whole_again_after_some_differences(series, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_AGE", 2)
    tensors, is_difference = layers([100_000, 100_000]), []
    for step in range(7):
        tensors["layers.1.weight"] = moved(tensors["layers.1.weight"], 1e-5, 10 + step)
        original, _ = series.add({"model.safetensors": in_bf16(tensors)})
        is_difference.append(original["difference"] > 0)
        assert original["unchanged"] == 200_000 * (step > 0)
    assert is_difference == [False, True, True, False, True, True, False]


def test_a_restore_reads_at_most_twice_the_original_size(series, bytes_read):
    """Each small tensor of the second checkpoint lies in another large block of the first."""
    large = {
        f"{kind}.{n}": weights(size, 2 * n + (size > 999))
        for n in range(8)
        for kind, size in [("a", 999), ("b", 1_048_000)]
    }
    series.add({"model.safetensors": large})
    small = {name: tensor for name, tensor in large.items() if name.startswith("a")} | {"c": weights(1_000_000, 77)}
    original, _ = series.add({"model.safetensors": small})
    bytes_read.clear()
    series.check(2)
    assert original["unchanged"] and 4_000_000 < sum(bytes_read) <= 2 * original.total()


def test_an_archive_borrows_no_optimizer_state_with_the_weights(series, tmp_path):
    masters = layers([2_200_000, 50_000])
    series.add(mixed_precision(masters, 1))
    series.add(mixed_precision({name: moved(tensor, 1e-4, 99) for name, tensor in masters.items()}, 2))
    copies = Catalog(DirectoryStore(series.store)).scan().copies.values()
    [part] = max(copies, key=lambda copy: copy.checkpoint.step).manifest.parts
    assert 0 < sum(run.bytes for run in part.runs if run.origin != part.origin) < 1.4 * 2_250_000


def test_a_few_tensors_do_not_keep_a_deleted_archives_pack(series, cli):
    buffer, kinds = {"rotary.inv_freq": weights(5000, 5)}, []
    for step in range(1, 6):
        original, _ = series.add({"model.safetensors": buffer | layers([1_500_000], seed=100 * step)})
        kinds.append(original["unchanged"] > 0)
        if step > 1:
            cli("delete", series.store, "--step", step - 1)
    assert kinds == [False, True, False, True, True]


@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.unlink()])
def test_a_damaged_base_is_not_used(series, cli, damage):
    series.add(files := {"model.safetensors": layers([200_000])})
    damage(*series.store.glob("shared/*/*/*.pack"))
    original, _ = series.add(files)
    assert not original["unchanged"]
    assert [row["damaged"] for row in sorted(cli("list", series.store), key=lambda row: row["step"])] == [True, False]


def test_only_archives_with_deltas_lend(series, cli):
    cli("archive", series.save(files := {"model.safetensors": layers([200_000])}), series.store)
    assert not series.add(files)[0]["unchanged"]
    assert series.add(files)[0]["unchanged"]


def test_some_tensors_are_restored_alone(series, cli, tmp_path):
    tensors = layers([2_200_000, 50_000])
    series.add(mixed_precision(tensors, 1))
    tensors = {name: moved(tensor, 1e-4, 99) for name, tensor in tensors.items()}
    series.add(mixed_precision(tensors, 2))
    cli("restore", series.store, tmp_path / "part", "--tensors", "master.layers.1.*")
    [found] = load_file(tmp_path / "part/step-2/model.safetensors").values()
    assert np.array_equal(found, tensors["layers.1.weight"])


@pytest.mark.parametrize("counts", [(3, 3), (2, 5)])
def test_many_workers_write_deltas(series, cli, tmp_path, counts):
    tensors, catalog = layers([2_200_000, 1_500_000, 50_000]), Catalog(DirectoryStore(series.store))
    catalog.initialise()
    for step, count in enumerate(counts, 1):
        tensors["layers.1.weight"] = moved(tensors["layers.1.weight"], 1e-4, 99)
        root = series.save(mixed_precision(tensors, step))
        cli("archive", root, plain := tmp_path / f"plain-{step}")
        [copy] = Catalog(DirectoryStore(plain)).scan().copies.values()
        for number in range(count):
            source = FileSource(scan(root))
            Transfer("cpu", 2).archive(
                catalog, copy.checkpoint, source, "auto", None, Share(number, count), deltas=True
            )
        series.check(step)
    methods = {row["method"]: row["originalBytes"] for row in cli("inspect", series.store)["methods"]}
    assert methods["unchanged"] >= 6 * 2_250_000 and methods["difference"] == 2 * 1_500_000


def test_the_format_page_is_enough_to_read_an_archive(series):
    tensors = layers([300_000, 50_000, 40_000])
    for step in range(3):
        tensors["layers.1.weight"] = moved(tensors["layers.1.weight"], 1e-4 * (step == 1), 99)
        full = {"full.safetensors": {"weight": moved(weights(70_001), 1e-5 * step, step)}}
        series.add(mixed_precision(tensors, step) | full, f"--algorithm={'zstd' if step else 'deflate'}")
    for manifest in series.store.glob("manifests/*.json"):
        name, files = documented_reader.read_archive(series.store, manifest)
        assert files == {path.name: path.read_bytes() for path in (series.directory / name).iterdir()}


EDITS = ["move", "poke", "replace", "shuffle", "rename", "drop", "copy", "master", "resize", "nothing"]
_DIRECTORIES = itertools.count()


@settings(
    max_examples=60 if os.environ.get("MILEPOST_LONG") else 4,
    deadline=None,
    derandomize=True,
    suppress_health_check=[*HealthCheck],
)
@given(st.integers(0, 2**32), st.lists(st.lists(st.sampled_from(EDITS), max_size=6), min_size=3, max_size=6))
@pytest.mark.slow
def test_any_series_of_edits_comes_back(cli, tmp_path, seed, saves):
    random, series = np.random.default_rng(seed), Series(cli, tmp_path / str(next(_DIRECTORIES)))
    tensors, with_masters = layers(random.choice([3, 40, 700, 9000, 70_001, 1_100_000], 12), seed), set()
    for edits in saves:
        for edit in edits:
            name, number = random.choice([*tensors]), int(random.integers(1 << 30))
            tensor = tensors[name]
            if edit == "move":
                tensors |= {
                    key: moved(tensors[key], 10.0 ** -(2 + number % 5), number) for key in [*tensors][:: 1 + number % 3]
                }
            elif edit == "poke":
                tensors[name] = np.where(np.arange(tensor.size) == number % tensor.size, np.float32(3), tensor)
            elif edit in ("replace", "resize"):
                tensors[name] = weights(tensor.size + (edit == "resize"), number)
            elif edit == "shuffle":
                tensors = {key: tensors[key] for key in random.permutation([*tensors])}
            elif edit in ("rename", "copy"):
                tensors[f"{number}.weight"] = tensors.pop(name) if edit == "rename" else tensor
            elif edit == "drop" and len(tensors) > 1:
                del tensors[name]
            elif edit == "master":
                with_masters ^= set([*tensors][number % 2 :: 2])
        masters = {f"master.{name}": tensor for name, tensor in tensors.items() if name in with_masters}
        series.add({"model.safetensors": in_bf16(tensors) | masters, "ema.safetensors": dict([*tensors.items()][:3])})
    series.check(1)
    shutil.rmtree(series.directory)
