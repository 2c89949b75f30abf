"""Sketches: for each matrix, a Kronecker-factored estimate of its Fisher matrix, which guides rounding."""

from ..runtime import jax_setup as jax_setup
