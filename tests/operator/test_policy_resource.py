"""What pods are told of a policy. tests/cluster has what kubectl and the API server make of a manifest."""

import json

import pytest

from milepost.policy.loading import load_policy
from milepost_operator.builders.pods import policy_document as document_for_pods
from milepost_operator.resources.policy import parse_policy
from support.policies import policy_document


def spec(source, fast, weights):
    tiers = [
        {"name": "durable", "s3": {"bucket": "b"}, "keep": {"last": 1}, "keepWeights": {"last": 1} | weights},
        {"name": "fast", "claimName": "scratch", "path": "fast", "keep": {"last": 1} | fast},
    ]
    return {"source": {"claimName": "training", "keep": {"last": 1} | source}, "tiers": tiers}


def as_a_pod_reads_it(stored, last_applied, tmp_path):
    resource, annotations = policy_document(stored), {"kubectl.kubernetes.io/last-applied-configuration": last_applied}
    resource["metadata"] |= {"namespace": "team", "uid": "abcdef", "annotations": annotations}
    (tmp_path / "policy.json").write_text(document_for_pods(resource, parse_policy(resource).spec))
    return load_policy(tmp_path / "policy.json")


def test_empty_rules_that_kubectl_left_out_reach_the_pods_with_the_uid(tmp_path):
    applied = spec({"within": None}, {"everySteps": None, "daily": None, "typo": None}, {"best": None})
    applied["tiers"].reverse()  # A patch has since changed their order, and given one rule a value.
    policy = as_a_pod_reads_it(spec({}, {"daily": 7}, {}), json.dumps(policy_document(applied)), tmp_path)
    durable, fast = policy.spec.tiers
    empty = [keep.empty_rules for keep in (policy.spec.source.keep, fast.keep, durable.keep_weights)]
    assert empty == [["within"], ["everySteps"], ["best"]] and fast.keep.daily == 7
    assert policy.metadata.uid == "abcdef"


@pytest.mark.parametrize("text", ["", "[]", '{"spec": {"tiers": [1]}}', "[" * 100_000], ids=len)
def test_an_annotation_that_is_no_policy_changes_nothing(text, tmp_path):
    assert as_a_pod_reads_it(spec({"within": None}, {}, {}), text, tmp_path).spec.source.keep.empty_rules == ["within"]
