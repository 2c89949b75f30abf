"""Quantizing matrices: grids, rotation, rounding with error feedback, packing, and allotting bits to layers."""

from ..runtime import jax_setup as jax_setup
