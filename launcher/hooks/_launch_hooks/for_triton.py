"""Gives Triton an allocator for its kernels' scratch memory, which takes that memory from PyTorch."""

from __future__ import annotations

import importlib
from contextvars import ContextVar
from typing import Any

from .patching import Patches

TESTED_WITH = "3.6"


def _allocate(size: int, alignment: int, stream: object) -> object:
    # Imported only when a kernel asks for memory, since the hooks never load a library ahead of the program.
    torch = importlib.import_module("torch")
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _register(module: Any) -> None:
    if isinstance(module._allocator, ContextVar):
        # `set_allocator` would affect only this thread. A default affects all, and the program can still set its own.
        module._allocator = ContextVar("_allocator", default=_allocate)
    else:
        module.set_allocator(_allocate)


def patches(rewrites: dict[str, object], checks: dict[str, object]) -> Patches:
    return {"triton.runtime._allocation": [("triton.allocator", _register)]} if rewrites.get("triton.allocator") else {}
