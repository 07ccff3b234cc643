"""source.fetch: Needed. tests/frameworks/test_on_nodes.py has it with the real loaders."""

import errno
import os
import pickle
import shutil

import pytest

from milepost.errors import Unavailable
from milepost.nodelocal.needed import cache, fetch
from milepost.nodelocal.needed.readers import readers_of_chunks, readers_of_files
from milepost.nodelocal.needed.resized import places_of_nodes, readers_after_resizing
from milepost.nodelocal.placeholders import PLACEHOLDER, can_omit_items
from milepost.stores.directory import DirectoryStore
from milepost.tensorfiles.dcp import Item
from milepost.tensorfiles.tensor_views import Chunk, ChunkedTensor
from support.files import flip_bit, packs, save_weights
from support.node_fetches import TIERS, counting_reads, leave_only_in_the_last_tier
from support.nodes import CUSTOM, files_of, save
from support.policies import place_of

NEEDED = CUSTOM | {"fetch": "Needed"}


def saved(job, tiers=TIERS, common=20_000, **spec):
    """Drains a file for each rank and one that all need, and returns them."""
    job.policy(NEEDED, tiers, **spec)
    pods = job.start()
    model = save_weights(pods[-1].directory / "step-1/model.safetensors", common, seed=99)
    original = {model.name: files_of(model.parent)[model.name]} | save(pods, 1)
    job.end(*pods)
    return original


def right_files(pod, original):
    """The names of the files that the pod has. Every other file must be a placeholder."""
    found = files_of(pod.directory / "step-1")
    right = {name for name in original if found[name] == original[name]}
    assert all((pod.directory / "step-1" / name).read_bytes() == PLACEHOLDER for name in found.keys() - right)
    return right


def needed_by(rank):
    return {"DONE", "model.safetensors", f"rank-{rank}.safetensors"}


def cached(job):
    return [path for path in job.store.glob("gang/fetch/*/*/*") if path.parent.name != "guessed"]


@pytest.mark.slow
def test_a_node_gets_what_it_needs_and_at_a_second_start_everything(node_job, store):
    node_job.store = store
    original = saved(node_job, [{"name": "fast", **place_of(store)}])
    pods = node_job.start("a", "b", step=1)
    assert [right_files(pod, original) for pod in pods] == [needed_by(0), needed_by(1)]
    node_job.end(*pods)
    pods = node_job.start("a", "c", step=1)
    assert [files_of(pod.directory / "step-1") for pod in pods] == [original] * 2
    assert all("gets all of it now" in pod.result.warnings[-1] and not pod.result.moved_aside for pod in pods)


@pytest.mark.slow
def test_the_next_checkpoint_is_guessed_again_and_the_records_of_the_last_go(node_job):
    saved(node_job, compression={"deltas": True})
    pods = node_job.start("a", "b", step=1)
    original = save(pods, 2)
    node_job.end(*pods)
    found = files_of(node_job.start("c", "d", step=2)[0].directory / "step-2")
    assert {name for name in original if found[name] == original[name]} == {"DONE", "rank-0.safetensors"}
    assert len([*node_job.store.glob("gang/fetch/*/*/*")]) == 2 and not cached(node_job)


def test_a_second_start_guesses_again_if_the_whole_does_not_fit(node_job, monkeypatch):
    original = saved(node_job)
    node_job.end(*node_job.start("a", "b", step=1))
    usage = shutil.disk_usage(node_job.root)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    pod = node_job.start("c", "d", step=1)[0]
    assert right_files(pod, original) == needed_by(0) and "no room" in pod.result.warnings[-1]


def test_what_the_trainer_left_on_a_volume_stays_unless_it_is_wrong(node_job):
    original = saved(node_job)
    inode = (node_job.root / "disk-1/run/step-1/rank-1.safetensors").stat().st_ino
    flip_bit(node_job.root / "disk-0/run/step-1/rank-0.safetensors", keep_times=True)
    pods = node_job.start("disk-1", "disk-0", step=1)
    assert [right_files(pod, original) for pod in pods] == [set(original)] * 2
    assert (pods[0].directory / "step-1/rank-1.safetensors").stat().st_ino == inode
    assert [len(pod.result.moved_aside) for pod in pods] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("count", [8, 5], ids=["the same nodes", "fewer nodes"])
def test_the_last_tier_is_read_about_once_and_few_indexes_are(node_job, count):
    node_job.count = 8
    original = saved(node_job, common=1_000_000, compression={"algorithm": "none"})
    leave_only_in_the_last_tier(node_job)
    node_job.count = count
    with counting_reads() as counts:
        pods = node_job.start(*"abcdefgh"[:count], step=1)
    assert [right_files(pod, original) for pod in pods] == [
        needed_by(rank) if count == 8 else set(original) for rank in range(count)
    ]
    # The node that wrote the common file reads its own part in any case.
    assert counts["last"] < 2.1 * sum(pack.stat().st_size for pack in packs(node_job.root / "last"))
    assert counts["indexes"] <= 4 * 8 and not cached(node_job)


@pytest.mark.parametrize("fault", ["refuses", "is full", "garbles", "has a lost node's claims"])
def test_nodes_do_without_a_cache_that_fails(node_job, monkeypatch, fault):
    original, put, create = saved(node_job), DirectoryStore.put, DirectoryStore.create

    def faulty_put(store, key, data):
        if key.startswith("gang/fetch/") and "/data/" in key:
            assert fault in ("refuses", "garbles")
            if fault == "refuses":
                raise Unavailable("as the test asked")
            data = data[:-1] + bytes([data[-1] ^ 1])
        put(store, key, data)

    monkeypatch.setattr(DirectoryStore, "put", faulty_put)
    if fault == "is full":
        monkeypatch.setattr(DirectoryStore, "free_bytes", lambda _: 1000)
    elif "claims" in fault:
        monkeypatch.setattr(cache, "PATIENCE_SECONDS", 0.1)
        monkeypatch.setattr(
            DirectoryStore, "create", lambda s, key, d: not key.endswith(".claim") and create(s, key, d)
        )
    assert [right_files(pod, original) for pod in node_job.start("a", "b", step=1)] == [needed_by(0), needed_by(1)]


@pytest.mark.slow
def test_damage_in_one_part_is_recorded_for_the_copy_and_the_next_tier_is_read(node_job, cli):
    original = saved(node_job)
    cli("sync", "-f", node_job.file)
    for pack in packs(node_job.store):
        flip_bit(pack)
    pods = node_job.start("a", "b", step=1)
    assert [right_files(pod, original) for pod in pods] == [needed_by(0), needed_by(1)]
    assert [pod.result.origin.tier for pod in pods] == ["last"] * 2 and cli("list", node_job.store)[0]["damaged"]


def test_a_restore_that_was_interrupted_is_completed(node_job, monkeypatch):
    original = saved(node_job)

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patched:
        patched.setattr(fetch, "finish_ranges", fail)
        with pytest.raises(Unavailable):
            _ = node_job.pod(0, "a").step
    assert [*node_job.root.glob("a/.run.milepost/staging/*/rank-1.safetensors")]
    assert right_files(node_job.start("a", "b", step=1)[0], original) == needed_by(0)


def test_a_placeholder_names_the_cause():
    with pytest.raises(ModuleNotFoundError, match="milepost_did_not_fetch_this"):
        pickle.loads(PLACEHOLDER)


def test_a_shard_whose_tensors_follow_one_header_gets_no_holes():
    assert can_omit_items([Item(0, 10, "a"), Item(10, 90, "b")], 100)
    assert not can_omit_items([Item(0, 10, "a"), Item(10, 20, "b")], 100)


def test_files_by_rank_are_private_only_if_every_node_wrote_some():
    zero = {"zero_pp_rank_0_mp_rank_00_optim_states.pt": 1, "zero_pp_rank_0_mp_rank_01_optim_states.pt": 2}
    models = {"mp_rank_00_model_states.pt": 1, "mp_rank_01_model_states.pt": 2}
    layers = {"layer_01-model_states.pt": 1, "layer_02-model_states.pt": 2}
    assert readers_of_files(zero | models | layers, 0b11) == zero | models | {"mp_rank_00_model_states.pt": 0b11}
    assert readers_of_files(zero | models, 0b111) == {}


def readers_of(writers, nodes=4, is_megatron=False):
    """Given the rank that wrote each chunk of each tensor, returns the ranks that read it. Each is a node."""
    chunks = {
        name: [Chunk(f"__{rank}_0.distcp", 10 * number + row, 1, (row,)) for row, rank in enumerate(ranks)]
        for number, (name, ranks) in enumerate(writers.items())
    }
    shards = {f"__{rank}_0.distcp": 1 << rank for ranks in writers.values() for rank in ranks}
    tensors = {name: ChunkedTensor((len(found),), (), found) for name, found in chunks.items()}
    readers = readers_of_chunks(tensors, shards, (1 << nodes) - 1, is_megatron)
    return {
        name: ["".join(str(n) for n in range(nodes) if readers.get(chunk[:2], -1) >> n & 1) for chunk in found]
        for name, found in chunks.items()
    }


def test_a_replica_reads_the_chunks_at_its_position_and_all_where_that_is_in_doubt():
    expected = {"a": ["02", "13"], "b": ["02", "13"], "whole": ["0123"], "fsdp": [*"0123"]}
    assert readers_of({"a": [0, 1], "b": [2, 3], "whole": [2], "fsdp": [0, 1, 2, 3]}) == expected
    assert readers_of({"rank 3 wrote nothing": [0, 1], "b": [2, 1]})["b"] == ["023", "13"]
    assert readers_of({"a": [0, 1], "on another mesh": [1, 3], "c": [2, 3]})["a"] == ["0123"] * 2
    assert readers_of({"several each": [0, 0, 1, 2, 3]})["several each"] == ["0123"] * 5


def test_a_megatron_rank_reads_its_own_optimizer_state_and_its_groups_weights():
    first, last = (f"optimizer.distributed.dp_group_idx_{n}.gbuf_idx_0.bucket_idx_0.param" for n in range(2))
    weights = {"layers": [0, 1, 2, 3], "embedding": [0]}
    expected = {first: [*"01"], last: [*"23"], "layers": ["01", "01", "23", "23"], "embedding": ["0123"]}
    assert readers_of({first: [0, 1], last: [2, 3], **weights}, is_megatron=True) == expected
    assert readers_of(weights, is_megatron=True)["layers"] == ["0123"] * 4


def test_after_resizing_a_node_reads_the_chunks_that_its_rows_overlap():
    def tensor(offset, ranks):
        chunks = [Chunk(f"__{rank}_0.distcp", offset, 1, (3 * n, 0)) for n, rank in enumerate(ranks)]
        return ChunkedTensor((3 * len(ranks), 5), (), chunks)

    tensors = {"fsdp": tensor(0, [0, 1, 2, 3]), "strided": tensor(1, [0, 2, 1, 3]), "hsdp": tensor(2, [0, 1])}
    expected = {(f"__{rank}_0.distcp", 0): nodes for rank, nodes in enumerate([0b001, 0b011, 0b110, 0b100])}
    assert readers_after_resizing(tensors, ranks=4, each=1, count=3) == expected
    assert places_of_nodes({"__0_0.distcp": "b", "__1_0.distcp": "a"}) == {"b": 0, "a": 1}
    assert places_of_nodes({"__0_0.distcp": "b", "__2_0.distcp": "a"}) == {}


def test_a_node_gets_its_copy_of_a_file_that_was_drained_from_another(node_job):
    node_job.policy(NEEDED | {"settle": "1h"})
    pods = node_job.start()
    for pod in pods:
        save_weights(pod.directory / "step-1/rank-7.safetensors", seed=7)
    save(pods, 1)
    contents = (pods[0].directory / "step-1/rank-7.safetensors").read_bytes()
    node_job.end(*pods)
    for pod in node_job.start(step=1):
        assert (pod.directory / "step-1/rank-7.safetensors").read_bytes() == contents


@pytest.mark.slow
def test_a_copy_that_was_made_in_shares_is_read_although_its_parts_split_files(node_job, cli):
    original = saved(node_job, common=20_000_000, compression={"algorithm": "none"})
    [archive] = cli("list", node_job.store)
    for share in range(3):
        cli("sync", "-f", node_job.file, "--share", f"{share}/3", "--only", archive["id"])
    assert len({pack.parent for pack in packs(node_job.root / "last")}) > 2
    leave_only_in_the_last_tier(node_job)
    assert [right_files(pod, original) for pod in node_job.start("a", "b", step=1)] == [needed_by(0), needed_by(1)]
