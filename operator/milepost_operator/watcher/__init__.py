"""The watcher: one small pod for each policy, which scans its storage and publishes the inventory and the plan."""
