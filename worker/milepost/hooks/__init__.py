"""Runs `spec.onCheckpoint`: fetches a checkpoint for it, and runs its command where there is no cluster."""
