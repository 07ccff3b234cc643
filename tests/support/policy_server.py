"""Stands in for the API server, for a real watcher of real storage."""

from milepost_operator.api import ApiError
from milepost_operator.resources.status import PolicyStatus
from milepost_operator.watcher.loop import Watcher


class PolicyServer:
    def __init__(self, policy):
        metadata = {"name": "run", "namespace": "team", "uid": "abcdef", "generation": 1}
        self.policy, self.is_down = policy | {"metadata": metadata, "status": {}}, False
        self._watcher = Watcher(self, "team", "run")

    def scan(self):
        self._watcher.scan()
        return PolicyStatus.model_validate(self.policy["status"]).inventory

    def get(self, *_):
        return self.policy

    def list(self, *_, **__):
        return []

    def create(self, _):
        pass

    def set_status(self, _, fields):
        if self.is_down:
            raise ApiError(0, "the API server does not answer")
        self.policy["status"] |= fields
