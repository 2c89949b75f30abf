"""Python imports this at start-up. It installs the hooks, then runs any other sitecustomize that it shadows."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    importlib.import_module("_launch_hooks").install()
    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib would slow every start)
    entries = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
    # Search only later entries, or the hooks of two nested launches would call each other for ever.
    later = [entry for entry in entries[entries.index(here) :] if entry != here]
    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if shadowed is not None and shadowed.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(shadowed)
        shadowed.loader.exec_module(module)


_start()
