"""Finding the cards that this process may use. Each vendor has a module with a `probe`."""

from .detect import probe

__all__ = ["probe"]
