"""`spec.onCheckpoint` on a cluster: the Jobs of a policy's author, one for each checkpoint."""
