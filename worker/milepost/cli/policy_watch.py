"""Follows the edits of a policy file, for `sync --watch`."""

import time

from milepost.cli.options import PolicyFile
from milepost.errors import Invalid
from milepost.policy.loading import load_policy
from milepost.policy.models import Policy

# How long an edit must rest before it is used. A half-written file may be a valid policy that lacks its last rules.
QUIET_SECONDS = 1


class WatchedPolicy:
    """A policy file that may be edited while `sync --watch` runs."""

    def __init__(self, file: PolicyFile) -> None:
        self._file, self._can_change = file, file.path.is_file()  # A pipe can be read only once.
        self._loaded: Policy | str = file.policy
        self.error: Invalid | None = None
        """Why the file cannot be used as it is now."""

    def has_changed(self) -> bool:
        return self._can_change and self._read() != self._loaded

    def load(self) -> PolicyFile:
        """Returns the edited policy. If that is invalid, returns the last valid one with pruning switched off."""
        while (found := self._read()) != self._loaded:
            self._loaded = found
            time.sleep(QUIET_SECONDS)
        try:
            if isinstance(found, str):
                raise Invalid(found)
            (edited := self._file._replace(policy=found)).runs()
            self._file, self.error = edited, None
            return edited
        except Invalid as error:
            self.error = Invalid(f"{error} (meanwhile saves are archived as before, and none is deleted)")
            # Stop pruning, since the invalid edit may have been meant to keep more.
            spec = self._file.policy.spec.model_copy(update={"prune": False})
            return self._file._replace(policy=self._file.policy.model_copy(update={"spec": spec}))

    def _read(self) -> Policy | str:
        """Returns the policy, or the reason why it is invalid."""
        try:
            return load_policy(self._file.path)
        except Invalid as error:
            return str(error)
