"""Modal."""

from .backend import ModalBackend

__all__ = ["ModalBackend"]
