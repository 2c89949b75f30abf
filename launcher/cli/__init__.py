"""The `launch` command."""

from .app import launch, main

__all__ = ["launch", "main"]
