"""Finds out what a policy's source and tiers hold. It only reads, and the planner decides from the result."""
