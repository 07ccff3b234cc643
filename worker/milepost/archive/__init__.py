"""Writes, reads and copies archives. `transfer.Transfer` is the way in for the packages above."""
