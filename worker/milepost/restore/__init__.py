"""Restores one archived checkpoint into a directory: staged out of sight, checked, and then renamed into place."""
