"""This folder goes on a child's PYTHONPATH. It needs only the standard library of Python 3.7 or later."""
