"""Archives and restores checkpoints on node-local volumes. The nodes coordinate through the first tier."""
