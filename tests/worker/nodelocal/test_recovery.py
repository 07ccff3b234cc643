"""A save that was not drained before a restart, and that the nodes' disks still have."""

import shutil

import pytest

from milepost.errors import Unavailable
from milepost.nodelocal import drain_round
from support.nodes import CUSTOM, eventually, files_of, save, shard

pytestmark = pytest.mark.slow


@pytest.fixture
def job(node_job):
    node_job.policy(CUSTOM)
    node_job.set_timing(gather=3600)  # No test but the one for it may depend on this running out.
    return node_job


@pytest.fixture
def killed(job):
    """The pods of a job that has drained step 1, and whose sidecars were then killed."""
    pods = job.start()
    save(pods, 1)
    eventually(lambda: all((piece := pod.node.volume.piece("step-1")) and piece.committed for pod in pods))
    for pod in pods:
        job.go_silent(pod)
    return pods


@pytest.mark.parametrize("disks", [("disk-0", "disk-1"), ("disk-1", "disk-0")], ids=["same ranks", "swapped"])
def test_the_newest_whole_save_is_resumed_from_and_no_other_is_waited_for(job, killed, disks):
    original = [save(killed, step) for step in (2, 3)][1]
    shard(killed[0], 4, 0)
    pods = job.start(*disks, step=3)
    assert [files_of(pod.directory / "step-3") for pod in pods] == [original] * 2 and job.steps() == [1, 3]
    assert [path.name for pod in pods for path in pod.result.moved_aside] == ["step-4"]
    save(pods, 4)
    job.wait_for(1, 3, 4)


def test_a_runs_only_save_keeps_it_from_starting_at_zero(job):
    pods = job.start()
    for pod in pods:
        job.go_silent(pod)
    save(pods, 1)
    job.start(step=1)


@pytest.mark.parametrize("has_ended", [False, True], ids=["open", "failed"])
def test_a_round_that_was_cut_short_is_finished(job, monkeypatch, has_ended):
    pods, deliver = job.start(), drain_round.DrainRound.deliver
    with monkeypatch.context() as patch:
        patch.setattr(drain_round.DrainRound, "deliver", lambda self, *a: self.rank == "r0" and deliver(self, *a))
        original = save(pods, 1)
        pods[0].says("drained")
        job.go_silent(pods[1])
        if has_ended:
            job.end(pods[0])
        else:
            job.go_silent(pods[0])
    assert job.steps() == []
    assert files_of(job.start(step=1)[1].directory / "step-1") == original


def test_a_save_that_lacks_a_ranks_files_is_refused(job, killed):
    save(killed, 2)
    shutil.rmtree(killed[1].directory / "step-2")
    first = job.pod(0)
    first.says("waiting for the other nodes")
    eventually(lambda: list(job.store.glob("gang/seats/*r0*.saved.json")))
    assert [job.pod(1).step, first.step] == [1, 1] and job.steps() == [1]
    assert first.says("r1 has nothing of it")


def test_a_pod_with_a_new_disk_ends_the_wait_at_once(job, killed):
    save(killed, 2)
    first = job.pod(0)
    first.says("waiting for the other nodes")
    assert [job.pod(1, "new").step, first.step] == [1, 1]


def test_pods_that_start_one_by_one_wait_once(job, killed):
    save(killed, 2)
    job.set_timing(gather=0.2)
    assert (first := job.pod(0)).step == 1 and first.says("only 1 of the 2 disks are back")
    job.set_timing(gather=3600)
    assert job.pod(1).step == 1


def test_the_files_of_two_starts_are_never_mixed(job, killed):
    save(killed, 2)
    pods = job.start("a", "b", step=1)
    for pod in pods:
        job.go_silent(pod)
    save(pods, 2, seed=1)
    job.start("a", "disk-1", step=1)
    assert job.steps() == [1]


def test_a_tier_that_takes_no_data_does_not_keep_the_job_from_starting(job, killed, monkeypatch):
    def full(*_):
        raise Unavailable("no space left")

    save(killed, 2)
    monkeypatch.setattr(drain_round.DrainRound, "write_portion", full)
    job.set_timing(patience=0.3)
    job.start(step=1)


def test_a_fast_save_that_one_rank_has_not_finished_is_refused(job, killed):
    save(killed, 2)
    (killed[1].directory / "step-2/rank-1.safetensors").rename(killed[1].directory / "step-2/.rank-1.0a1b2c3d.milepost")
    assert "a fast save has not finished" in str([pod.said for pod in job.start(step=1)])


def test_a_node_that_did_not_hear_of_the_last_commit_waits_for_nobody(job, killed):
    volume = killed[0].node.volume
    volume.record("step-1", volume.piece("step-1").replace(committed=None))
    assert job.pod(0).step == 1


@pytest.mark.parametrize(("has_raw_files", "step"), [(False, 2), (True, 1)])
def test_a_save_without_a_marker_counts_only_if_its_files_show_that_they_are_whole(job, has_raw_files, step):
    def write(number):
        for rank, pod in enumerate(pods):
            path = shard(pod, number, rank)
            if has_raw_files:
                path.with_suffix(".state").write_bytes(b"of no known format" * (100 // number))

    job.policy({"settle": "1s"})
    pods = job.start()
    write(1)
    eventually(lambda: all((piece := pod.node.volume.piece("step-1")) and piece.committed for pod in pods))
    for pod in pods:
        job.go_silent(pod)
    write(2)
    job.start(step=step)
    assert job.steps()[-1] == step
