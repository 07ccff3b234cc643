"""The failures that Milepost expects. Each message is one line that names the cause and, where known, the fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class MilepostError(Exception):
    """The class's name is public: it is the `reason` in JSON output and in a resource's conditions."""

    exit_code = 1

    @property
    def reason(self) -> str:
        return type(self).__name__


class Invalid(MilepostError):
    """The call or the policy is wrong, so trying again cannot help."""

    exit_code = 2


class NotFound(MilepostError):
    """The storage answered, and the thing is not there."""


class Unavailable(MilepostError):
    """The storage or device did not answer or refused, so nothing is known about what it holds."""


class Full(Unavailable):
    """The storage has no room, or its quota is used up."""

    reason = "Unavailable"


class Corrupt(MilepostError):
    """Stored bytes fail their checks."""


class Unsupported(MilepostError):
    """This reader lacks something that the archive needs."""


class Conflict(MilepostError):
    """Going on would overwrite or remove something that is in use or belongs to someone else."""


class SourceChanged(MilepostError):
    """A checkpoint was changed or removed while it was being read."""


NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_HINTS = {
    errno.ENOSPC: "free some space or enlarge the volume",
    errno.EDQUOT: "free some space or raise the quota",
    errno.EROFS: "mount the volume for writing",
    errno.EIO: "check the disk or the file server",
    errno.EACCES: "run as the user that owns it (spec.worker.runAsUser in a policy)",
}


def describe_os_error(doing: str, error: OSError) -> Unavailable:
    hint = _HINTS.get(error.errno or 0)
    kind = Full if error.errno in NO_ROOM else Unavailable
    return kind(f"cannot {doing}: {error.strerror or error}" + (f"; {hint}" if hint else ""))


@contextmanager
def os_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise describe_os_error(doing, error) from error
