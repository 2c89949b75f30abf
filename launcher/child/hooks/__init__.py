"""This folder goes on a child's PYTHONPATH. It needs the standard library alone, as the child may be any Python."""
