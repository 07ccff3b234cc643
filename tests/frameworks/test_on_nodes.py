"""Each framework's save, spread over two nodes as its ranks would write it."""

import re
import sys
from subprocess import PIPE, Popen

import pytest

from support import rig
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


def test_with_fetch_own_real_dcp_ranks_get_their_shards_and_the_replicated_tensors(node_job, tmp_path):
    node_job.policy({"fetch": "Own"})
    pods, script = node_job.start(), rig.REPOSITORY / "tests/support/ranks_on_nodes.py"
    with Popen([sys.executable, "-P", script, tmp_path], stdin=PIPE, stdout=PIPE, text=True) as ranks:
        assert ranks.stdout.readline() == "save\n"
        node_job.end(*pods)
        for rank, pod in enumerate(node_job.start("new-0", "new-1", step=1)):
            other = (pod.directory / f"step-1/__{1 - rank}_0.distcp").stat()
            assert other.st_size > 12e6 and other.st_blocks * 512 < 1e6
        assert ranks.communicate("\n")[0] == "load\n"
