"""Turns files, or tensors in memory, into packs."""
