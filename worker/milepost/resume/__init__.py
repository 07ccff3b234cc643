"""Prepares a source before training starts: chooses the checkpoint, restores it, and makes all ranks agree on it."""
