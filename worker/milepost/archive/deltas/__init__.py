"""Writes a part whose blocks may be unchanged since an earlier archive, or differ little from it."""
