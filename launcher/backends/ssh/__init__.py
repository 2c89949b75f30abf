"""A machine that the system's `ssh` reaches. Its far side is `launcher.control.agent`."""

from .backend import SshBackend

__all__ = ["SshBackend"]
