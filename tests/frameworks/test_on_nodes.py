"""Each framework's save, spread over two nodes as its ranks would write it."""

import re
import sys
from subprocess import PIPE, Popen

import pytest

from milepost.nodelocal.placeholders import PLACEHOLDER
from support import rig
from support.node_fetches import TIERS, leave_only_in_the_last_tier, loaders
from support.saves import FRAMEWORKS, Link, write

pytestmark = pytest.mark.slow

OF_RANK_1 = re.compile(r"rank_0?1|_1\.p(th|kl)$|\.distcp$|mp_rank_01")


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name not in ("custom", "orbax", "numpy")])
def test_a_save_commits_once_it_has_ended_and_resumes_on_other_nodes(node_job, name):
    framework, job = FRAMEWORKS[name], node_job
    job.policy({"settle": "1h", "path": "run"})
    pods = job.start()
    for path, content in framework.save(100):
        is_rank_1 = OF_RANK_1.search(path) and not isinstance(content, Link)
        write(pods[bool(is_rank_1)].directory, path, content)
    job.end(*pods)
    archives = job.cli("list", job.store)
    assert archives and {(a["step"], a["layout"]) for a in archives} == {(100, framework.layout)}, [
        p.said for p in pods
    ]

    pods = job.start("a", "b", step=100)
    assert [framework.resumes_from(pod.directory) for pod in pods] == [100, 100]
    writes = list(framework.save(200))
    for path, content in writes:
        if not OF_RANK_1.search(path):
            write(pods[0].directory, path, content)
    job.end(*pods)
    is_whole = not any(OF_RANK_1.search(path) for path, _ in writes)
    assert (200 in job.steps()) == is_whole, [pod.said for pod in pods]


@pytest.mark.parametrize("fetch", ["Own", "Needed"])
def test_real_dcp_ranks_get_their_shards_and_the_replicated_tensors(node_job, tmp_path, fetch):
    node_job.policy({"fetch": fetch})
    pods, script = node_job.start(), rig.REPOSITORY / "tests/support/ranks_on_nodes.py"
    with Popen([sys.executable, "-P", script, tmp_path], stdin=PIPE, stdout=PIPE, text=True) as ranks:
        assert ranks.stdout.readline() == "save\n"
        node_job.end(*pods)
        for rank, pod in enumerate(node_job.start("new-0", "new-1", step=1)):
            other = pod.directory / f"step-1/__{1 - rank}_0.distcp"
            if fetch == "Own" or rank == 0:  # Rank 1 has written all the replicated tensors.
                assert other.stat().st_size > 12e6 and other.stat().st_blocks * 512 < 1e6
                assert PLACEHOLDER in other.read_bytes()
            else:
                assert not other.exists()
        assert ranks.communicate("\n")[0] == "load\n"


@pytest.fixture(scope="module")
def run():
    with loaders(width=128) as run:
        yield run


def saved_by(run, case, job):
    job.count = 4
    job.policy({"fetch": "Needed"}, TIERS)
    saved = run(case, "save", pods := job.start())
    job.end(*pods)
    return saved["digests"]


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["fsdp", "hsdp", "ddp", "fsdp-pipeline", "zero-2", "zero-3", "megatron", "megatron-pipeline"]
)
def test_real_frameworks_load_what_they_saved_from_what_is_needed(node_job, run, case):
    digests = saved_by(run, case, node_job)
    leave_only_in_the_last_tier(node_job)
    loaded = run(case, "load", node_job.start(*"abcd", step=1))
    assert loaded.get("digests") == digests, loaded


@pytest.mark.long
def test_other_parallelism_on_the_same_nodes_fails_clearly_and_loads_at_the_next_start(node_job, run):
    saved_by(run, "fsdp", node_job)
    pods = node_job.start(*"abcd", step=1)
    assert "milepost_did_not_fetch_this" in run("hsdp", "load", pods)["error"]
    node_job.end(*pods)
    assert "error" not in run("hsdp", "load", node_job.start(*"abcd", step=1))


@pytest.mark.long
@pytest.mark.parametrize("count", [3, 5])
def test_another_number_of_nodes_loads_at_once_from_a_part_of_the_shards(node_job, run, count):
    digests, node_job.count = saved_by(run, "fsdp-resized", node_job), count
    pods = node_job.start(*"abcde"[:count], step=1)
    assert set(run("fsdp-resized", "load", pods)["digests"]) == set(digests)
    assert all(any(PLACEHOLDER in shard.read_bytes() for shard in pod.directory.glob("*/*.distcp")) for pod in pods)
