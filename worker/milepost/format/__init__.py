"""The stored format, as docs/format.md specifies it: the manifest, the index, the small records and their keys."""
