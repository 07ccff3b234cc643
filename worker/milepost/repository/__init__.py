"""A store as a collection of archives: its catalog, transactions, leases, deletion and garbage collection."""
