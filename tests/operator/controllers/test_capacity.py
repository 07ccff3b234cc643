"""The chart's caps on workers and GPUs, in orders that a real cluster does not let a test choose."""

from milepost_operator.builders.jobs import JobBuilder, JobScope
from milepost_operator.controllers.capacity import Capacity
from milepost_operator.policy import ChartSettings
from support.effective import policy_in_cluster


class Cluster:
    def __init__(self, **caps):
        self.settings, self.jobs = ChartSettings(image="slim", gpu_image="gpu", **caps), {}
        self.capacity = Capacity(self, self.settings)

    def create(self, job):
        self.jobs[job["metadata"]["labels"]["milepost.dev/for-policy"]] = job

    def list(self, *_, **__):
        return list(self.jobs.values())

    def starts(self, name, stage="compress", gpus=0, shares=1):
        job = JobBuilder(policy_in_cluster(name, self.settings)).sync(stage, 1, gpus, JobScope(shares=shares))
        return self.capacity.create(("CheckpointPolicy", "team", name), job) is None

    def end(self, name):
        self.jobs[name]["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        self.capacity.recount()


def test_flushes_go_first_and_the_rest_in_the_order_of_their_asking_also_after_a_restart():
    cluster = Cluster(max_workers=2)
    assert cluster.starts("running", shares=5) and cluster.jobs["running"]["spec"]["parallelism"] == 2
    cluster.capacity = Capacity(cluster, cluster.settings)
    waiting = {"wide": {"shares": 2}, "narrow": {}, "urgent": {"stage": "flush"}}
    assert not any(cluster.starts(name, **options) for name, options in waiting.items())
    for ending, expected in (("running", "urgent"), ("urgent", "wide"), ("wide", "narrow")):
        cluster.end(ending)
        assert [name for name, options in waiting.items() if cluster.starts(name, **options)] == [expected]
        del waiting[expected]


def test_work_on_cpus_passes_those_that_wait_for_gpus():
    cluster = Cluster(max_workers=3, max_gpus=2)
    assert cluster.starts("running", gpus=8, shares=4)
    spec = cluster.jobs["running"]["spec"]
    assert (spec["parallelism"], spec["template"]["spec"]["containers"][0]["resources"]["limits"]) == (
        1,
        {"nvidia.com/gpu": 2},
    )
    assert not any(cluster.starts(f"gpu-{number}", gpus=1) for number in range(5))
    assert cluster.starts("cpu", stage="tier")
    cluster.end("running")
    assert [cluster.starts(f"gpu-{number}", gpus=1) for number in (2, 1, 0)] == [False, True, True]
