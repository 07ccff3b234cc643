"""Turns packs back into files, parts of files, or bytes in memory."""
