"""Pure functions for `spec.onCheckpoint`: which checkpoints await the hook, and the records of how it ended."""
