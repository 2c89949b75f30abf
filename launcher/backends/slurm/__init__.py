"""A Slurm cluster."""

from .backend import SlurmBackend

__all__ = ["SlurmBackend"]
