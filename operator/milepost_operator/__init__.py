"""Milepost's control plane: the operator, and the watcher that it runs for each policy."""
