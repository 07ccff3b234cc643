"""The stored format, which docs/format.md specifies, and the pipelines that write, read and copy it."""
