"""Tunes Python's garbage collector for a process that imports JAX."""

import atexit
import gc


def spare_old_objects() -> None:
    """Makes full collections rare, and skips the one at exit. Cycles among young objects are still collected.

    Repeated scans of the libraries' long-lived objects otherwise take a third of the time that importing them does.
    """
    gc.set_threshold(2000, 20, 1000)
    atexit.register(gc.freeze)
