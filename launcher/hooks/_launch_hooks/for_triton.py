"""Scratch memory for Triton's kernels."""

from __future__ import annotations

import importlib
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import Patches

TESTED_WITH = "3.6"


def _allocate(size: int, alignment: int, stream: Any) -> Any:
    torch = importlib.import_module("torch")
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _register(module: Any) -> None:
    if isinstance(module._allocator, ContextVar):
        # `set_allocator` would reach this thread alone. A default reaches all, and the program's own call still wins.
        module._allocator = ContextVar("_allocator", default=_allocate)
    else:
        module.set_allocator(_allocate)


def patches(rewrites: dict[str, Any], checks: dict[str, Any]) -> Patches:
    return {"triton.runtime._allocation": [("triton.allocator", _register)]} if rewrites.get("triton.allocator") else {}
