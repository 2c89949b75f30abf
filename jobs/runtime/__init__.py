"""Running on the devices: meshes, compiled functions, several nodes, spilling to disk and checkpoints."""

from . import jax_setup as jax_setup
