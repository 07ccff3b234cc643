"""Level-triggered reconcilers: each reads the current state, acts on it, and says when to run again."""
