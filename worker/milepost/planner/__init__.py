"""Pure decisions: (policy, inventory, now) -> actions, each with its reason. Nothing here reads storage or a clock."""
