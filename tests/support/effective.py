"""Policies as the control plane sees them."""

from milepost_operator.policy import ChartSettings, effective_policy
from support.policies import policy_document

CHART = ChartSettings(image="slim", gpu_image="gpu")
SPEC = {"source": {"claimName": "training"}, "tiers": [{"name": "s3", "s3": {"bucket": "b"}}]}


def policy_in_cluster(name="run", chart=CHART, **spec):
    resource = policy_document(SPEC | spec, name)
    resource["metadata"] |= {"namespace": "team", "uid": "abcdef", "generation": 1}
    return effective_policy(resource, chart)
