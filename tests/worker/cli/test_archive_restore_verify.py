"""archive, restore, list, verify, pin and delete."""

import json
import os
import shutil
import subprocess
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from milepost.archive.chunking import blocks_of, segments_of
from milepost.archive.shares import Share
from milepost.archive.write import file_writer
from milepost.archive.write.block_source import FileSource
from milepost.cli.options import open_catalog
from milepost.codec import open_backend
from milepost.codec.block import BLOCK_BYTES, MAX_SEGMENTS
from milepost.format.file_tree import scan
from milepost.format.manifest import new_manifest
from milepost.inventory.source import describe
from milepost.layouts import NUMBERED
from milepost.repository.transaction import begin
from milepost.tensorfiles.base import Extent
from support import golden, rig
from support.files import flip_bit, packs, save_weights, snapshot, weights


@pytest.fixture
def checkpoint(tmp_path):
    root = tmp_path / "step-100"
    save_weights(root / "model.safetensors", 5_000_003)
    save_file(
        {f"t{n}": weights(1 + 91 * n, n, ["f2", "f4", "i4"][n % 3]) for n in range(300)}, root / "small.safetensors"
    )
    (root / "a b/[é]=1/empty").mkdir(parents=True)
    (root / "a b/noise").write_bytes(np.random.default_rng(0).bytes(300_001))
    (root / os.fsdecode(b"not utf-8 \xff\n")).write_text("{}")
    (root / "empty").touch(0o400)
    (root / "a b/noise").chmod(0o751)
    for name, to in {"link": "model.safetensors", "dangling": "/no/such", "loop": "loop", "up": ".."}.items():
        (root / name).symlink_to(to)
    (root / "a b").chmod(0o550)
    os.utime(root / "model.safetensors", ns=(0, 1_600_000_000_123_456_789))
    return root


def test_a_directory_comes_back_exactly(cli, checkpoint, store, tmp_path):
    archived = cli("archive", checkpoint, store)
    assert (archived["name"], archived["step"], archived["savedAt"]) == ("step-100", 100, "2020-09-13T12:26:40Z")
    assert archived["originalBytes"] / archived["storedBytes"] > 1.2
    assert cli("restore", store, tmp_path / "new/place")["path"] == str(tmp_path / "new/place/step-100")
    assert snapshot(tmp_path / "new/place/step-100") == snapshot(checkpoint)
    assert os.listdir(tmp_path / "new") == ["place"] and os.listdir(tmp_path / "new/place") == ["step-100"]
    assert [result["ok"] for result in cli("verify", store)] == [True]
    [listed] = cli("list", store)
    assert listed["verified"] and listed["id"] == archived["id"]


@pytest.mark.parametrize("algorithm", ["zstd", "deflate", "none"])
@pytest.mark.parametrize("threads", [1, 3])
def test_every_algorithm_and_thread_count(cli, checkpoint, tmp_path, algorithm, threads):
    assert (
        cli("archive", checkpoint, tmp_path / "s", "--algorithm", algorithm, "--threads", threads)["algorithm"]
        == algorithm
    )
    cli("restore", tmp_path / "s", tmp_path / "out", "--threads", 4 - threads)
    assert snapshot(tmp_path / "out/step-100") == snapshot(checkpoint)


@pytest.mark.parametrize("content", [b"", b"x", b"PK\x03\x04 cut short", os.urandom(70_000)], ids=len)
def test_any_single_file_comes_back_under_its_given_name(cli, tmp_path, content):
    (tmp_path / "model.pt").write_bytes(content)
    assert cli("archive", tmp_path / "model.pt", tmp_path / "s", "--name", "other")["step"] is None
    cli("restore", tmp_path / "s", tmp_path / "out")
    assert snapshot(tmp_path / "out/other") == snapshot(tmp_path / "model.pt")


def test_several_parts_make_one_archive(cli, checkpoint, store, tmp_path):
    catalog, tree, backend = open_catalog(store), scan(checkpoint), open_backend("cpu", 1)
    catalog.initialise()
    facts = describe("step-100", 100, NUMBERED, tree, NUMBERED.inspect(tree, 0))
    with begin(catalog, facts.id) as attempt:
        codings = [backend.coding(algorithm) for algorithm in ("zstd", "deflate", "none")]
        parts = [
            file_writer.write_part(attempt, FileSource(tree), backend, c, int, Share(n, 3))
            for n, c in enumerate(codings)
        ]
        assert cli("list", store) == [] and all(part.packs for part in parts)
        attempt.commit(new_manifest(facts, parts, "cpu"))
    cli("restore", store, tmp_path / "out")
    assert snapshot(tmp_path / "out/step-100") == snapshot(checkpoint)

    catalog.store.put(f"manifests/{facts.id}.json", new_manifest(facts, parts[:2], "cpu").sealed())
    cli.attempt("restore", store, tmp_path / "partial").fails_with("is damaged")


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1, 64, 513]),
            st.sampled_from([0, 4, 7, 1024, 70_000, 300_000, 5_000_000]),
            st.sampled_from(["float32", "bfloat16", "float64", "int8"]),
        ),
        max_size=150,
    )
)
def test_blocks_make_up_the_file_and_keep_large_tensors_aligned(layout):
    extents, size = [], 0
    for gap, length, dtype in layout:
        extents.append(Extent(size + gap, length, dtype))
        size += gap + length
    segments, position = [], 0
    for block in blocks_of(0, segments_of(size + 3, extents)):
        assert block.offset == position and block.length <= BLOCK_BYTES and len(block.segments) <= MAX_SEGMENTS
        for length, width, _ in block.segments:
            assert length > 0 and length % width == 0
            segments.append((position, length, width))
            position += length
    assert position == size + 3
    for extent in (e for e in extents if e.length >= 1024 and e.dtype != "int8"):
        start, _, width = next(s for s in segments if s[0] <= extent.offset < s[0] + s[1])
        assert (
            width == {"float32": 4, "bfloat16": 2, "float64": 8}[extent.dtype] and (extent.offset - start) % width == 0
        )


def test_archiving_twice_stores_once_and_new_bytes_are_never_mistaken_for_old(cli, tmp_path):
    path, store = save_weights(tmp_path / "step-1.safetensors"), tmp_path / "s"
    first = cli("archive", path, store)
    cli("restore", store, tmp_path / "out")
    for same in (path, tmp_path / "out" / path.name):
        assert cli("archive", same, store)["alreadyThere"]
    time.sleep(0.02)
    flip_bit(path, 1000, keep_times=True)
    second = cli("archive", path, store)
    assert second["id"] != first["id"] and len(cli("list", store)) == 2
    cli("restore", store, tmp_path / "new", "--id", second["id"])
    assert snapshot(tmp_path / "new" / path.name) == snapshot(path)


def test_archiving_again_replaces_a_damaged_copy(cli, tmp_path):
    path, store = save_weights(tmp_path / "step-1.safetensors"), tmp_path / "s"
    cli("archive", path, store)
    flip_bit(packs(store)[0])
    cli.attempt("verify", store).fails_with("is damaged")
    assert not cli("archive", path, store)["alreadyThere"]
    assert [result["ok"] for result in cli("verify", store)] == [True] and len(packs(store)) == 1


def test_archiving_again_finds_a_pinned_copy_that_a_killed_deletion_had_taken(cli, tmp_path):
    path, store = save_weights(tmp_path / "step-1.safetensors"), tmp_path / "s"
    cli("archive", path, store)
    cli("pin", store)
    next(store.glob("manifests/*")).unlink()
    assert cli("archive", path, store)["alreadyThere"]


def test_picking_a_checkpoint(cli, tmp_path):
    store = tmp_path / "s"
    for step, mtime in ((10000, 2000), (9900, 3000), (200, 1000)):
        cli("archive", save_weights(tmp_path / f"step-{step}.safetensors", seed=step, mtime=mtime), store)
    listed = cli("list", store)
    assert [archive["step"] for archive in listed] == [200, 9900, 10000]

    def picked(*options):
        return cli("restore", store, tmp_path / "out", *options)["step"]

    assert picked() == 10000
    assert picked("--step", 200) == picked("--as-of", listed[0]["savedAt"]) == 200
    assert picked("--name", "step-9900.safetensors") == picked("--id", listed[1]["id"][:8]) == 9900
    cli.attempt("restore", store, tmp_path, "--step", 5).fails_with("no checkpoint of step 5", "step-10000.safetensors")
    cli.attempt("restore", store, tmp_path, "--as-of", "yesterday").fails_with("write a time such as", code=2)


def test_restore_never_overwrites(cli, tmp_path):
    cli("archive", save_weights(tmp_path / "step-1.safetensors"), tmp_path / "s")
    assert cli("restore", tmp_path / "s", tmp_path)["alreadyThere"]
    flip_bit(tmp_path / "step-1.safetensors", keep_times=True)
    before = snapshot(tmp_path / "step-1.safetensors")
    cli.attempt("restore", tmp_path / "s", tmp_path).fails_with("exists and is not this checkpoint")
    assert snapshot(tmp_path / "step-1.safetensors") == before


@pytest.mark.slow
def test_restore_into_a_mount_point_stages_inside_it(cli, tmp_path, small_disk):
    cli("archive", save_weights(tmp_path / "step-1.safetensors"), tmp_path / "s")
    (tmp_path / "subpath").mkdir()
    bound = tmp_path / "bound"
    bound.mkdir()
    subprocess.run(["mount", "--bind", tmp_path / "subpath", bound], check=True)
    try:
        for mount in (small_disk("volume", "1m"), bound):
            cli("restore", tmp_path / "s", mount)
            assert os.listdir(mount) == ["step-1.safetensors"]
    finally:
        subprocess.run(["umount", bound], check=True)


def test_pin_unpin_and_delete(cli, store, tmp_path):
    for step in (1, 2):
        cli("archive", save_weights(tmp_path / f"step-{step}.safetensors", seed=step), store)
    assert cli("pin", store, "--step", 1)["pinned"]
    assert [archive["pinned"] for archive in cli("list", store)] == [True, False]
    cli.attempt("delete", store, "--step", 1).fails_with("is pinned")
    cli.attempt("delete", store).fails_with("say which checkpoint", code=2)
    cli("unpin", store, "--step", 1)
    catalog = open_catalog(store)
    manifest = catalog.manifest(cli("list", store)[0]["id"])
    with catalog.reading(manifest):
        cli.attempt("delete", store, "--step", 1).fails_with("is being read")
    cli("delete", store, "--step", 1)
    assert cli.names(store) == ["step-2.safetensors"]
    assert catalog.store.list(f"data/{manifest.checkpoint.id}") == catalog.store.list("leases") == []


def test_neither_the_source_nor_the_packs_stay_in_the_page_cache(cli, tmp_path):
    def cached(*paths):
        listing = json.loads(subprocess.check_output(["fincore", "--json", "--bytes", *paths]))
        return sum(int(file["res"]) for file in listing["fincore"])

    if not shutil.which("fincore") or subprocess.getoutput(f"stat -fc %T {tmp_path}") == "tmpfs":
        rig.unavailable("needs fincore, and a temporary directory on a disk")
    path = save_weights(tmp_path / "step-1.safetensors", 20_000_000)
    os.sync()
    assert cached(path) > 70e6
    cli("archive", path, tmp_path / "s", "--threads", 1)
    cli("verify", tmp_path / "s")
    assert cached(path, *packs(tmp_path / "s")) < 8e6


@pytest.mark.parametrize("archived", [s for s in golden.STORES if "ans" not in s.name], ids=golden.name)
def test_golden_archives_open_on_a_cpu(cli, archived, tmp_path):
    golden.check_restores(cli, archived, tmp_path, "cpu")


@pytest.mark.parametrize("archived", [s for s in golden.STORES if "ans" in s.name], ids=golden.name)
def test_golden_ans_archives_say_that_they_need_a_gpu(cli, archived, tmp_path):
    store = shutil.copytree(archived, tmp_path / "store")
    cli.attempt("restore", store, tmp_path / "out", "--device", "cpu").fails_with("only a GPU can read")
    assert not cli("list", store)[0]["damaged"]


def test_a_number_that_is_part_of_a_word_is_no_step(cli, tmp_path):
    names = {"model_fp16.safetensors": None, "resnet-50.safetensors": 50}
    assert {name: cli("archive", save_weights(tmp_path / name), tmp_path / "s")["step"] for name in names} == names
