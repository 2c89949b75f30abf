"""Python imports this at start-up. It arms the rewrites, then runs the sitecustomize that it hides, if there is one."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    importlib.import_module("_launch_rewrites").install()
    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib would slow every start)
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]  # noqa: PTH100
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


_start()
