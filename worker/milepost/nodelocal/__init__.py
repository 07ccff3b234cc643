"""Checkpoints on node-local volumes. Each node has some of the files, and they agree through the first tier."""
