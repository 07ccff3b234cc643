"""Models what checkpointing costs, with and without Milepost. It does no I/O; docs/cost.md has the assumptions."""
