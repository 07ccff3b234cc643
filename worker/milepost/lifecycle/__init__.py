"""Holds only an entry point that pods start by name, and that therefore cannot move."""
