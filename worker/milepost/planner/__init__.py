"""Decides what sync should do, from a policy, an inventory and the time. Nothing here reads storage or a clock."""
