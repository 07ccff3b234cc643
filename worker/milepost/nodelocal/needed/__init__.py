"""`source.fetch: Needed`: works out what each node's ranks will load, and fetches that."""
