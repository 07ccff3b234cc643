"""What a checkpoint holds twice is stored once, and everything comes back exactly."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from milepost.archive.dedup import search
from milepost.archive.dedup.similarity import KeyFilter, key_of
from milepost.archive.read.reader import Archive
from milepost.archive.write.block_source import FileCursor
from milepost.format.index import BLOCK, Kind, origins
from support import forged
from support.files import flip_bit, packs, rounded, second_moments, snapshot, weights
from support.mixed_precision import PARAMETERS, flat, masters, save_sharded, save_tensors, sliced


@pytest.fixture
def round_trip(cli, tmp_path):
    """Gives the original and the stored bytes of each way in which something was stored."""

    def archive_and_restore(checkpoint, *options):
        for directory in ("store", "out"):
            shutil.rmtree(tmp_path / directory, ignore_errors=True)
        cli("archive", checkpoint, tmp_path / "store", "--threads=1", *options)
        cli("restore", tmp_path / "store", tmp_path / "out", "--threads=1")
        assert snapshot(tmp_path / "out" / checkpoint.name) == snapshot(checkpoint)
        methods = cli("inspect", tmp_path / "store")["methods"]
        return {row["method"]: (row["originalBytes"], row["storedBytes"]) for row in methods}

    return archive_and_restore


@pytest.mark.parametrize("cut", [flat, sliced])
@pytest.mark.parametrize("ranks", [1, 3, 16])
def test_masters_are_found_in_flat_buffers_across_ranks(round_trip, tmp_path, cut, ranks):
    methods = round_trip(save_sharded(tmp_path / "step-1", cut, ranks))
    assert methods["residual"] == pytest.approx((4 * PARAMETERS, 2 * PARAMETERS), rel=0.02)
    assert methods["duplicate"] == (pytest.approx(2 * PARAMETERS, rel=0.01), 0)


@pytest.mark.parametrize("cut", [flat, sliced])
@pytest.mark.parametrize("first_copy", ["matrices", "flat"])
@pytest.mark.slow
def test_flat_second_moments_are_predicted_by_the_shapes_of_the_weights(round_trip, cli, tmp_path, cut, first_copy):
    def ratio():
        round_trip(checkpoint)
        [row] = (row for row in cli("inspect", tmp_path / "store")["components"] if row["component"] == "second moment")
        return row["originalBytes"] / row["storedBytes"]

    checkpoint = save_sharded(tmp_path / "step-1", cut)
    if first_copy == "flat":
        save_tensors(checkpoint / "model.safetensors", {"all": rounded(flat(masters(), 1, 0))})
    with_shapes = ratio()
    for name in ("model", "replica"):
        (checkpoint / f"{name}.safetensors").unlink()
    assert with_shapes > 1.12 * ratio()


def test_an_empty_tensor_at_the_offset_of_flat_second_moments(round_trip, tmp_path):
    full = weights(1000 * 512)
    state = {"master": full, "empty": full[:0], "exp_avg_sq": second_moments(1000, 512).ravel()}
    round_trip(save_tensors(tmp_path / "step-1.safetensors", {"weight": rounded(full).reshape(1000, 512), **state}))


def test_masters_that_were_not_all_rounded_as_expected(round_trip, tmp_path):
    full = weights(1_500_000)
    bits = full.view("<u4")
    bits[::1000] = bits[::1000] & 0xFFFF0000 | 0x8000
    half = (bits + np.random.default_rng(0).integers(1 << 16, size=len(bits), dtype="<u4") >> 16).astype("<u2")
    bits[5001::77_777], bits[7001::99_999] = 0xFFC01234, 0x7F800000
    half[400_001:400_500] = 0  # where the search does not look
    methods = round_trip(save_tensors(tmp_path / "step-1.safetensors", {"half": half, "full": full}))
    assert methods["residual"] == pytest.approx((full.nbytes, 0.53 * full.nbytes), rel=0.05)


def test_a_copy_that_differs_in_one_bit_keeps_that_bit(round_trip, tmp_path):
    full = weights(3 << 20)
    other = full.copy()
    other.view("<u4")[1_234_567] ^= 1
    tensors = {"half": rounded(full), "full": full, "other": other, "same": other}
    methods = round_trip(save_tensors(tmp_path / "step-1.safetensors", tensors))
    assert methods["duplicate"] == (2 * (8 << 20), 0), "all but the block with that bit"


def test_files_of_no_known_format_are_stored_once(round_trip, tmp_path):
    (root := tmp_path / "step-1").mkdir()
    for rank in range(20):
        (root / f"{rank}.bin").write_bytes(np.random.default_rng(0).bytes(500_001))
    assert round_trip(root)["duplicate"] == (19 * 500_001, 0)


@pytest.mark.parametrize(("count", "shape", "at_first"), [(800, (128, 128), None), (24, (512, 1024), 24)])
@pytest.mark.slow
def test_many_experts_of_one_size_even_if_few_are_compared_at_first(
    round_trip, tmp_path, monkeypatch, count, shape, at_first
):
    monkeypatch.setattr(search, "ALWAYS_COMPARED", at_first or search.ALWAYS_COMPARED)
    experts = dict(enumerate(weights(count * np.prod(shape)).reshape(count, *shape)))
    save_tensors(tmp_path / "step-1/model.safetensors", {f"{n}": rounded(full) for n, full in experts.items()})
    save_tensors(tmp_path / "step-1/optimizer.safetensors", {f"{n}.master": full for n, full in experts.items()})
    assert round_trip(tmp_path / "step-1")["residual"][0] == count * experts[0].nbytes


def test_pairs_that_were_easy_to_find_do_not_pay_for_searching_every_flat_tensor(round_trip, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "BASE_BUDGET_BYTES", 0)
    full = dict(enumerate(weights(12 << 19).reshape(12, -1)))
    save_tensors(tmp_path / "step-1/model.safetensors", {f"{n}": rounded(master) for n, master in full.items()})
    save_tensors(tmp_path / "step-1/optimizer.safetensors", {f"{n}.master": master for n, master in full.items()})
    with mock.patch.object(FileCursor, "peek", autospec=True, side_effect=FileCursor.peek) as peek:
        found = round_trip(tmp_path / "step-1")["residual"][0]
    assert found == 12 << 21 and 0 < sum(call.args[-1] for call in peek.call_args_list) < found / 64


@pytest.mark.parametrize("length", [64, 65, 71, 72, 203])
def test_a_key_is_found_at_every_position_of_a_window(length):
    window, known = weights(length).view("<u4"), KeyFilter()
    keys = [(start, key_of(window[start : start + 64])) for start in range(length - 63)]
    assert known.candidates(window) == []
    for _, key in keys:
        known.add(key)
    assert known.candidates(window) == keys


def test_idle_experts_and_unused_rows_cost_almost_nothing(round_trip, tmp_path):
    embedding = weights(4000 * 512).reshape(4000, 512)
    embedding[np.arange(4000) % 20 > 0] = 0
    tensors = {"embedding": embedding, "idle": np.zeros(3_000_000, "f4"), "norm": np.full(500_000, 0x3F80, "u2")}
    [(_, stored)] = round_trip(save_tensors(tmp_path / "step-1.safetensors", tensors)).values()
    assert stored < embedding.nbytes / 20


def test_algorithm_none_stores_everything_as_it_is(round_trip, tmp_path):
    [(original, stored)] = round_trip(save_sharded(tmp_path / "step-1"), "--algorithm=none").values()
    assert original < stored


_PIECE = st.tuples(st.integers(0, 2), st.sampled_from([0, 1, 9000]), st.sampled_from([70, 3000, 20_000, 60_000]))


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.lists(_PIECE, min_size=1, max_size=4)), min_size=2))
@pytest.mark.slow
def test_any_overlaps_between_tensors_come_back(round_trip, tmp_path, tensors):
    sources, files = [weights(60_000, 1), weights(60_000, 2), np.zeros(60_000, "f4")], {}
    for number, (file, is_half, pieces) in enumerate(tensors):
        values = np.concatenate([sources[source][start : start + length] for source, start, length in pieces])
        files.setdefault(file, {})[f"t{number}"] = rounded(values) if is_half else values
    shutil.rmtree(tmp_path / "step-1", ignore_errors=True)
    for file, of_file in files.items():
        save_tensors(tmp_path / f"step-1/{file}.safetensors", of_file)
    round_trip(tmp_path / "step-1")


@pytest.mark.slow
def test_a_partial_restore_fetches_the_blocks_that_its_files_depend_on(cli, tmp_path, store):
    checkpoint = save_sharded(tmp_path / "step-1")
    cli("archive", checkpoint, store)
    for name in ("optimizer-1.safetensors", "replica.safetensors"):
        cli("restore", store, tmp_path / name, f"--include={name}")
        assert [path.read_bytes() for path in (tmp_path / name / "step-1").iterdir()] == [
            (checkpoint / name).read_bytes()
        ]
    cli("restore", store, tmp_path / "tensors", "--tensors=master", "--include=optimizer-2*")
    assert (
        load_file(tmp_path / "tensors/step-1/model.safetensors")["master"].tobytes() == flat(masters(), 3, 2).tobytes()
    )


def test_a_partial_restore_goes_through_the_index_once_for_all_its_files(cli, tmp_path):
    checkpoint = save_sharded(tmp_path / "step-1", sliced, 16)
    cli("archive", checkpoint, tmp_path / "store")
    with mock.patch("milepost.archive.read.block_map.origins", wraps=origins) as passes:
        cli("restore", tmp_path / "store", tmp_path / "out", "--include=*")
    assert passes.call_count == 1 and snapshot(tmp_path / "out/step-1") == snapshot(checkpoint)


def test_a_restore_of_tensors_goes_through_the_index_no_more_often_for_more_files(cli, tmp_path):
    counts = []
    for files in (2, 16):
        (checkpoint := tmp_path / f"step-{files}").mkdir()
        for number in range(files):
            save_file({f"w{number}": np.full(100, number, np.float32)}, checkpoint / f"{number}.safetensors")
        cli("archive", checkpoint, tmp_path / "store")
        with mock.patch("milepost.archive.read.block_map.origins", wraps=origins) as passes:
            cli("restore", tmp_path / "store", tmp_path / "out", "--tensors=*")
        assert len(load_file(tmp_path / f"out/step-{files}/model.safetensors")) == files
        counts.append(passes.call_count)
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_shares_store_no_more_than_one_worker_and_restore_it(run, cli, tmp_path):
    run.policy(fast=None, far=None)
    checkpoint = save_sharded(run.source / "step-1", sliced)
    for stage, count in (("compress", 3), ("tier", 2)):
        for number in range(count):
            run("sync", f"--share={number}/{count}", f"--stage={stage}", "--threads=1")
    [copied], alone = cli("list", run.root / "far"), cli("archive", checkpoint, tmp_path / "alone")
    assert copied["storedBytes"] == pytest.approx(alone["storedBytes"], rel=0.001)
    for number in range(5):
        cli("restore", run.root / "far", tmp_path / "back", f"--share={number}/5", "--crew=a")
    assert snapshot(tmp_path / "back/step-1") == snapshot(checkpoint)


def test_an_interrupted_restore_continues_and_repairs_a_duplicate(cli, tmp_path, monkeypatch):
    checkpoint, decode, decoded = save_sharded(tmp_path / "step-1"), Archive.decode, []
    monkeypatch.setattr("milepost.archive.chunking.PACK_BYTES", 4 << 20)
    cli("archive", checkpoint, tmp_path / "store")
    count = len(packs(tmp_path / "store"))

    def interrupted_at_the_last(*arguments, **options):
        decoded.append(arguments)
        if len(decoded) == count:
            raise KeyboardInterrupt
        decode(*arguments, **options)

    monkeypatch.setattr(Archive, "decode", interrupted_at_the_last)
    cli.attempt("restore", tmp_path / "store", tmp_path / "out", "--threads=1").fails_with("interrupted")
    flip_bit(next(tmp_path.glob(".out*/**/replica.safetensors")), 1000)
    cli("restore", tmp_path / "store", tmp_path / "out", "--threads=1")
    assert len(decoded) == count + 2 and snapshot(tmp_path / "out/step-1") == snapshot(checkpoint)


def test_a_raw_duplicate_that_changed_is_not_taken_for_the_archived_one(cli, tmp_path):
    checkpoint = save_sharded(tmp_path / "step-1")
    cli("archive", checkpoint, tmp_path / "store")
    flip_bit(checkpoint / "replica.safetensors", 100_001, keep_times=True)
    assert not cli("archive", checkpoint, tmp_path / "store")["alreadyThere"]


def test_the_manifest_names_what_a_reader_needs(cli, tmp_path):
    cli("archive", save_sharded(tmp_path / "step-1"), tmp_path / "store")
    manifest = json.loads(next(tmp_path.glob("store/manifests/*")).read_text().splitlines()[0])
    assert "reductions" in manifest["features"]


@pytest.mark.parametrize(
    ("row", "field", "value"),
    [(0, "kind", Kind.DUPLICATE), (1, "crc", 1), (1, "stored_length", 1), (2, "kind", 3), (2, "kind", Kind.RESIDUAL)],
    ids=["first in its pack", "other bytes", "stored bytes", "unknown kind", "a residual of the wrong size"],
)
def test_an_impossible_block_group_is_damage(cli, tmp_path, row, field, value):
    entries = [forged.ROOT, *(forged.file(name, 4) for name in "abc")]
    description, rows, pack = forged.contents(entries, {"a": b"same", "c": b"else"})
    rows.insert(1, [0, 2, 0, 4, 0, rows[0][5], 0, 0, Kind.DUPLICATE])
    cli("restore", forged.write_store(tmp_path / "right", forged.index_of(description, rows), pack), tmp_path / "out")
    assert (tmp_path / "out/step-1/b").read_bytes() == b"same"

    rows[row][BLOCK.names.index(field)] = value
    store = forged.write_store(tmp_path / "wrong", forged.index_of(description, rows), pack)
    cli.attempt("restore", store, tmp_path / "never").fails_with("is damaged", "block group")
