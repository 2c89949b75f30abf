"""The released home of the errors that a backend raises."""

from .base.errors import LaunchError, Refusal

__all__ = ["LaunchError", "Refusal"]
