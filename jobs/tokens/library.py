"""Importing transformers, which takes about a second, only in the processes that need it."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def transformers() -> ModuleType:
    # It would otherwise tell every log that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return import_module("transformers")
