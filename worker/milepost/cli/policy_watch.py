"""Follows the edits of a policy file, for `sync --watch`."""

import time

from milepost.cli.options import PolicyFile
from milepost.errors import Invalid
from milepost.policy.loading import load_policy
from milepost.policy.models import Policy

# A file that is being written may be a valid policy that lacks its last rules.
_QUIET_SECONDS = 1


class WatchedPolicy:
    def __init__(self, file: PolicyFile) -> None:
        self._file, self._can_change = file, file.path.is_file()  # A pipe can be read only once.
        self._loaded: Policy | str = file.policy
        self.error: Invalid | None = None
        """Why the file cannot be used as it is now."""

    def has_changed(self) -> bool:
        return self._can_change and self._read() != self._loaded

    def load(self) -> PolicyFile:
        """If the file is not valid, the last policy that was, without pruning: the edit may be meant to keep more."""
        while (found := self._read()) != self._loaded:
            self._loaded = found
            time.sleep(_QUIET_SECONDS)
        try:
            if isinstance(found, str):
                raise Invalid(found)
            (edited := self._file._replace(policy=found)).runs()
            self._file, self.error = edited, None
            return edited
        except Invalid as error:
            self.error = Invalid(f"{error} (meanwhile saves are archived as before, and none is deleted)")
            spec = self._file.policy.spec.model_copy(update={"prune": False})
            return self._file._replace(policy=self._file.policy.model_copy(update={"spec": spec}))

    def _read(self) -> Policy | str:
        """The policy, or what is wrong with it."""
        try:
            return load_policy(self._file.path)
        except Invalid as error:
            return str(error)
