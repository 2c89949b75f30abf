"""Carries one task to its end on the node that it was given. The same code serves every backend."""
