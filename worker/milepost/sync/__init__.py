"""Carries out the planner's actions for a policy: archive, copy, verify, compact, strip and delete."""
