"""The CheckpointPolicy: its models, how a file is read, and where its volumes and buckets are."""
