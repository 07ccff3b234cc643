"""How the webhook counts the pods of a job."""

from types import SimpleNamespace

import pytest

from milepost.errors import Invalid
from milepost_operator.objects import INDEX
from milepost_operator.webhook.gangs import count_nodes


def test_the_number_of_nodes_comes_from_each_kind_of_workload():
    def count(labels, annotations=None, env=()):
        kube = SimpleNamespace(get=lambda *_: {"spec": {"completions": 4}})
        metadata = {"labels": labels, "annotations": annotations or {}}
        return count_nodes(kube, "team", {"metadata": metadata, "spec": {"containers": [{"env": env}]}})

    job = {"batch.kubernetes.io/job-name": "a", INDEX: "0"}
    jobset = {"jobset-name": "a", "replicatedjob-name": "b", "job-index": "0", "replicatedjob-replicas": "3"}
    pytorchjob = {f"training.kubeflow.org/{key}": "0" for key in ("job-name", "replica-type", "replica-index")}
    assert count(job) == 4 and count(job | {f"jobset.sigs.k8s.io/{k}": v for k, v in jobset.items()}) == 12
    assert count(pytorchjob, env=[{"name": "PET_NNODES", "value": "8"}]) == 8
    assert count({}, {"milepost.dev/nodes": "1"}) == 1
    for arguments, phrase in [
        ((pytorchjob, None, [{"name": "PET_NNODES", "value": "2:8"}]), "give their number"),
        (({"batch.kubernetes.io/job-name": "a"},), "needs a rank"),
        ((job, {"milepost.dev/nodes": "0"}), "a number of pods"),
    ]:
        with pytest.raises(Invalid, match=phrase):
            count(*arguments)
