"""Finds what a checkpoint holds twice, and plans blocks that store it once."""
