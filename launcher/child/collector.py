"""Python's garbage collector, in a process that imports JAX."""

import atexit
import gc


def spare_old_objects() -> None:
    """Scanning the libraries' objects again and again is a third of their import. Young cycles are still found."""
    gc.set_threshold(2000, 20, 1000)
    atexit.register(gc.freeze)
