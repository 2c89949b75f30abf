"""What the import hook and each library's patches share."""

from __future__ import annotations

import os
import sys

# Importing `typing` would slow the start of every Python process in a job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import NoReturn, TypeAlias

# By module name, what to do once that module is imported: the name of each rewrite, and the function that applies it.
Patches: TypeAlias = "dict[str, list[tuple[str, Callable[[ModuleType], None]]]]"  # noqa: UP040 (for Python 3.7)


def fail(message: str) -> NoReturn:
    """Ends the process at once. An exception could be swallowed by a thread, or by a `try` around an import."""
    try:
        sys.stdout.flush()
    finally:
        os.write(2, f"launch: error: {message}\n".encode())
        os._exit(1)
