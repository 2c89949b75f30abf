"""The state folder: run records, snapshots, the cache and costs."""
