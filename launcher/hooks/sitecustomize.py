"""Python imports this at start-up. It arms the hooks, then runs the sitecustomize that it hides, if there is one."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    importlib.import_module("_launch_hooks").install()
    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib would slow every start)
    entries = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
    # Only what comes later, so that the hooks of two nested launches do not call each other for ever.
    later = [entry for entry in entries[entries.index(here) :] if entry != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


_start()
