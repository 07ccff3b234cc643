"""The reasons of events and conditions, which are public. Those of errors are declared in `milepost.errors`."""

from enum import StrEnum


class Reason(StrEnum):
    """The cause of a condition or an event, for programs."""

    # Conditions
    WATCHING = "Watching"
    SUSPENDED = "Suspended"
    PROGRESSING = "Progressing"
    WAITING_FOR_TRAINER = "WaitingForTrainer"
    UP_TO_DATE = "UpToDate"
    WORK_PENDING = "WorkPending"
    FINISHED = "Finished"
    SETTLING = "Settling"
    NO_CHECKPOINTS = "NoCheckpoints"
    NOT_PROTECTED = "NotProtected"
    OPERATOR_DOWN = "OperatorDown"
    # Problems, which show in conditions and events
    NEEDS_ATTENTION = "NeedsAttention"
    CLAIM_MISSING = "ClaimMissing"
    POLICY_NOT_READY = "PolicyNotReady"
    POLICY_REFUSED = "PolicyRefused"
    WATCHER_REFUSED = "WatcherRefused"
    WATCHER_NOT_RUNNING = "WatcherNotRunning"
    JOB_REFUSED = "JobRefused"
    WORKER_NOT_RUNNING = "WorkerNotRunning"
    WORKER_FAILED = "WorkerFailed"
    NO_PROGRESS = "NoProgress"
    DISRUPTED = "Disrupted"
    OOM_KILLED = "OOMKilled"
    # A run's health: the first two are reasons of the condition Unhealthy, and all are events
    DIVERGED = "Diverged"
    SUSPECT = "Suspect"
    HEALTHY_AGAIN = "HealthyAgain"
    # The event of a policy that has taken up a change to its class
    CLASS_CHANGED = "ClassChanged"
    # Events of worker Jobs
    JOB_STARTED = "JobStarted"
    JOB_STOPPED = "JobStopped"
    JOB_DISRUPTED = "JobDisrupted"
    JOB_FAILED = "JobFailed"
    GPU_WAIT_TIMED_OUT = "GpuWaitTimedOut"
    QUEUE_WAIT_TIMED_OUT = "QueueWaitTimedOut"
    WORKER_WARNING = "WorkerWarning"
    # Events of spec.onCheckpoint
    HOOK_STARTED = "HookStarted"
    HOOK_SUCCEEDED = "HookSucceeded"
    HOOK_FAILED = "HookFailed"
    # Events of checkpoints
    ARCHIVED = "Archived"
    COMPACTED = "Compacted"
    STRIPPED = "Stripped"
    COPIED = "Copied"
    VERIFIED = "Verified"
    PRUNED = "Pruned"
    RESTORED = "Restored"
    CHECKPOINT_MISSED = "CheckpointMissed"
    # Events of training pods, and the causes of their disruptions
    POD_WARNING = "PodWarning"
    TRAINING_DISRUPTED = "TrainingDisrupted"
    RECOVERED = "Recovered"
    FORKED = "Forked"
    ROLLED_BACK = "RolledBack"
    RESUME_WARNING = "ResumeWarning"
    RESUME_FAILED = "ResumeFailed"
    DELETED = "Deleted"
    JOB_DELETED = "JobDeleted"
    FAILED = "Failed"


ACTION_REASONS = {
    "archive": Reason.ARCHIVED,
    "compact": Reason.COMPACTED,
    "strip": Reason.STRIPPED,
    "copy": Reason.COPIED,
    "verify": Reason.VERIFIED,
    "prune": Reason.PRUNED,
    "deleteRaw": Reason.PRUNED,
}
"""The event for each kind of action that a worker can report as done."""
