"""Importing transformers only in the processes that need it, and without PyTorch, which takes many seconds."""

import importlib.util
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType


@cache
def transformers() -> ModuleType:
    """If this is its first import, it cannot make PyTorch models in this process. See `would_hide_torch`."""
    # It would otherwise tell every log that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    find_spec = importlib.util.find_spec

    def find_all_but_torch(name: str, package: str | None = None) -> ModuleSpec | None:
        return None if name == "torch" else find_spec(name, package)

    if not would_hide_torch():
        return importlib.import_module("transformers")
    # transformers has no switch for this. It looks for PyTorch once, and keeps the answer.
    importlib.util.find_spec = find_all_but_torch
    try:
        module = importlib.import_module("transformers")
        module.is_torch_available()
    finally:
        importlib.util.find_spec = find_spec
    return module


def would_hide_torch() -> bool:
    """Planning may run inside a user's program. If this holds, it has to leave transformers to a child process."""
    return "transformers" not in sys.modules and importlib.util.find_spec("torch") is not None
