"""The watcher: one small pod for each policy, which sees its storage and publishes what is there and to do."""
