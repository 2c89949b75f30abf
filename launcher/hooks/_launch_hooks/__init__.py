"""Patches lalamo, JAX, PyTorch and Triton just after the program imports them, and never imports them itself.

LAUNCH_REWRITES holds the rewrites to apply and LAUNCH_CHECKS what to verify, both as JSON. Each library has a module
`for_LIBRARY` here, whose function `patches` turns those two into `Patches`.
"""

from .finder import install

__all__ = ["install"]
