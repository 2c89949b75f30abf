"""The cards: the catalog, the probes, and the target that a request for cards comes to."""
