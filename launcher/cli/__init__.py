"""The `launch` command."""

from .app import launch, main, program

__all__ = ["launch", "main", "program"]
